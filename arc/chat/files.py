"""Reads a tokenizer from all of its files, by the rules of transformers."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from arc.system.lazy import import_on_use
from arc.types.errors import ArcError
from arc.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    import tokenizers

import_on_use(__name__)

CONFIG = "tokenizer_config.json"
_USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LISTS = ("extra_special_tokens", "additional_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Json = dict[str, Any]


@dataclass(frozen=True)
class TokenizerFiles:
    source: str  # a tokenizer.json that holds what the other files add to it
    config: Json  # tokenizer_config.json, with the special tokens and templates of the other files

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "TokenizerFiles | None":
        """None if the checkpoint has no tokenizer.json."""
        try:
            if (source := _text(checkpoint, "tokenizer.json")) is None:
                return None
            config, definition = _json(checkpoint, CONFIG), json.loads(source)
            if "added_tokens_decoder" not in config:  # which took the place of this file
                config |= _json(checkpoint, "special_tokens_map.json")
            config["chat_template"] = _templates(checkpoint, config)
            if _split_as_llama(definition, config):
                source = json.dumps(definition)
            return cls(_with_added_tokens(source, definition, config, checkpoint), config)
        except ArcError:
            raise
        except Exception as error:  # the library raises plain Exceptions
            raise ArcError(f"the tokenizer files of {checkpoint.model_id} cannot be read: {error}") from error


def named_tokens(config: Json) -> dict[str, str]:
    """The special tokens that have a name, such as `bos_token`, by which a template can write them."""
    return {name: token["content"] for name, token in _special_tokens(config) if name not in _LISTS}


def _text(checkpoint: Checkpoint, name: str) -> str | None:
    path = checkpoint.file(name)
    return path.read_text(encoding="utf-8-sig") if path else None


def _json(checkpoint: Checkpoint, name: str) -> Json:
    try:
        return dict(json.loads(_text(checkpoint, name) or "{}"))
    except (ValueError, TypeError) as error:
        raise ArcError(f"{name} of {checkpoint.model_id} cannot be read: {error}") from error


def _templates(checkpoint: Checkpoint, config: Json) -> Any:
    """The chat templates. Those in files of their own take the place of all that the config has."""
    paths = {
        path.stem: path for path in checkpoint.files("additional_chat_templates") if path.suffix == ".jinja"
    }
    if default := checkpoint.file("chat_template.jinja"):
        paths.setdefault("default", default)
    sources = {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}
    return (
        sources or config.get("chat_template") or _json(checkpoint, "chat_template.json").get("chat_template")
    )


def _split_as_llama(definition: Json, config: Json) -> bool:
    """Lets the config say where SentencePiece's first space goes. Returns whether that applies."""
    if not str(config.get("tokenizer_class")).startswith("LlamaTokenizer"):
        return False
    if not definition["model"].get("byte_fallback"):  # a byte-level tokenizer that borrows the name
        return False
    scheme = (
        "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    )
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(scheme != "never"), "stop": 0},
    ]
    definition["normalizer"] = None
    definition["pre_tokenizer"] = {
        "type": "Metaspace",
        "replacement": "▁",
        "prepend_scheme": scheme,
        "split": False,
    }
    definition["decoder"] = {"type": "Sequence", "decoders": decoders}
    return True


def _special_tokens(config: Json) -> Iterator[tuple[str, Json]]:
    """Each special token with the key that declares it, in the order in which new ones get their ids."""
    declared = dict.fromkeys(_USUAL_NAMES) | {
        key: value for key, value in config.items() if key.endswith("_token")
    }
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        declared |= extra
    listed = [(key, token) for key in _LISTS if isinstance(config.get(key), list) for token in config[key]]
    for key, token in [*declared.items(), *listed]:
        if token and isinstance(token, str | dict):  # and not a switch, such as `add_bos_token`
            yield key, {"content": token} if isinstance(token, str) else token


def _with_added_tokens(source: str, definition: Json, config: Json, checkpoint: Checkpoint) -> str:
    """The tokenizer.json with the tokens that only the other files add, or that they describe otherwise."""
    present = {token["content"]: token for token in definition.get("added_tokens") or []}
    if "added_tokens_decoder" in config:
        origin = f"{CONFIG}: added_tokens_decoder"
        numbered = [token | {"id": int(number)} for number, token in config["added_tokens_decoder"].items()]
    else:
        origin, listed = "added_tokens.json", _json(checkpoint, "added_tokens.json")
        special = {token["content"] for _, token in _special_tokens(config)}
        numbered = [
            {"content": spelling, "id": number, "special": spelling in special}
            for spelling, number in listed.items()
            if spelling not in present
        ]
    wanted = present | {token["content"]: token for token in sorted(numbered, key=lambda token: token["id"])}
    for key, token in _special_tokens(config):
        if (spelling := token["content"]) not in wanted or key not in _LISTS:
            wanted[spelling] = wanted.get(spelling, token) | {"special": True}
    changed = [token for spelling, token in wanted.items() if token != present.get(spelling)]
    if not changed:
        return source
    backend = tokenizers.Tokenizer.from_str(source)
    for token in changed:
        spelling = token["content"]
        backend.add_tokens(
            [tokenizers.AddedToken(spelling, **{key: token[key] for key in _FLAGS if key in token})]
        )
        if "id" in token and (found := backend.token_to_id(spelling)) != token["id"]:
            raise ArcError(
                f"{origin} gives {spelling!r} the id {token['id']}, but by tokenizer.json it is {found}"
            )
    return str(backend.to_str())
