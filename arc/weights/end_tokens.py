"""The end tokens that a checkpoint's files name."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from arc.system.textfile import read_text
from arc.types.errors import ArcError
from arc.weights.repository import Repository

TokenId = Annotated[int, msgspec.Meta(ge=0)]


class _AddedToken(msgspec.Struct):
    id: TokenId
    content: str


class _Model(msgspec.Struct):
    vocab: msgspec.Raw = msgspec.Raw(b"{}")  # large, and seldom needed


class _TokenizerFile(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []


def config_end_tokens(file: str, config: Mapping[str, Any]) -> list[int]:
    try:
        value = msgspec.convert(config.get("eos_token_id"), int | list[int] | None)
    except msgspec.ValidationError as error:
        raise ArcError(f"{file}: eos_token_id must be a token id, or a list of them: {error}") from None
    # Old converters write -1 for a token that the model does not have.
    return [each for each in ([value] if isinstance(value, int) else value or []) if each >= 0]


def tokenizer_end_tokens(repository: Repository) -> list[int]:
    """The ids of the `eos_token` of tokenizer_config.json, and of special_tokens_map.json."""
    named = [
        repository.read(name).get("eos_token")
        for name in ("tokenizer_config.json", "special_tokens_map.json")
    ]
    texts = [str(token.get("content") if isinstance(token, dict) else token) for token in named if token]
    if not texts or (path := repository.file("tokenizer.json")) is None:
        return []
    try:
        tokenizer = msgspec.json.decode(read_text(path), type=_TokenizerFile)
        ids = {token.content: token.id for token in tokenizer.added_tokens}
        if not ids.keys() >= set(texts):
            vocab = msgspec.json.decode(
                tokenizer.model.vocab, type=dict[str, TokenId] | list[tuple[str, float]]
            )
            ids = (vocab if isinstance(vocab, dict) else {text: i for i, (text, _) in enumerate(vocab)}) | ids
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ArcError(f"cannot read {path}: {error}") from None
    return [ids[text] for text in texts if text in ids]
