"""A checkpoint's tokenizer: text to ids, ids to bytes, and a guard that keeps a user's text as text."""

import json
import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any

import llguidance
import tokenizers

from arc.types.errors import ArcError

# Set inside a control token's spelling, this keeps the tokenizer from recognising it. The normaliser,
# which runs after control tokens are matched, takes it out again, so it never reaches the model.
_BREAK = secrets.token_hex(8)
_SLICE = 1 << 16


class Tokenizer:
    def __init__(
        self, source: str, vocab_size: int, eos_token_ids: Sequence[int], control_tokens: Collection[str] = ()
    ) -> None:
        """`source` is a tokenizer.json. `control_tokens` shape a chat without being flagged as special."""
        try:
            definition = json.loads(source)
            added = definition.get("added_tokens") or []
            control = [token for token in added if token["special"] or token["content"] in control_tokens]
            for token in control:
                token["normalized"] = False
            unbreak = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
            steps = [unbreak, *filter(None, [definition.get("normalizer")])]
            definition.update(normalizer={"type": "Sequence", "normalizers": steps})
            definition.update(truncation=None, padding=None)
            self._backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
        except Exception as error:  # the library raises plain Exceptions
            raise ArcError(f"tokenizer.json cannot be read: {error}") from error
        self.source = source
        self.added_ids = {token["content"]: token["id"] for token in added}
        self._control = _spellings_pattern([*(token["content"] for token in control), *control_tokens])

        size = max(vocab_size, self._backend.get_vocab_size())
        self.guidance: llguidance.LLTokenizer | None
        try:
            self.guidance = llguidance.LLTokenizer(source, size, list(eos_token_ids) or None)
        except ValueError:  # neither byte-level nor byte-fallback, so every token is whole characters
            self.guidance = None
        # Each id's bytes. An id that the model has and the tokenizer lacks has none.
        self.pieces = [self._piece(token) for token in range(size)]
        # The spellings of the tokens that a reply's text leaves out.
        self.hidden = {
            each["id"]: each["content"] for each in control if each["content"] not in control_tokens
        }
        self.visible_pieces = [
            b"" if token in self.hidden else piece for token, piece in enumerate(self.pieces)
        ]
        # Whether decoding drops the space before a text's first word, as SentencePiece does.
        words = (
            token for token, piece in enumerate(self.pieces) if piece[:1] == b" " and piece[1:].isalpha()
        )
        self.strips_space = any(not self.decode([word]).startswith(" ") for word in islice(words, 1))

    def _piece(self, token: int) -> bytes:
        if self._backend.id_to_token(token) is None:
            return b""
        if self.guidance is not None:
            # llguidance marks special tokens with the byte FF and strips it, even from that byte's own token.
            return self.guidance.decode_bytes([token]) or b"\xff"
        # A second copy shows the token as it reads in mid-text, with any space before it.
        return self.decode([token, token])[len(self.decode([token])) :].encode()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenises text, all at once. `arc.frontend.slices` bounds the memory that a long one takes."""
        # Only the batch calls let other threads run meanwhile.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode_batch([tokens], skip_special_tokens=False)[0]

    def guard(self, value: Any) -> Any:
        """A copy of JSON data in whose strings `encode` will find no control token."""
        if isinstance(value, str):
            # In slices, since no other thread runs during one search.
            slices = (value[start : start + _SLICE] for start in range(0, len(value), _SLICE))
            return "".join(self._control.sub(rf"\g<0>{_BREAK}", text) for text in slices)
        if isinstance(value, list):
            return [self.guard(item) for item in value]
        if isinstance(value, dict):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        return value

    def grammar_literal(self, text: str) -> str:
        """Fixed text in llguidance's Lark syntax, where tags that are tokens must be named by id."""
        tags = {
            spelling: f"<[{token}]>"
            for spelling, token in self.added_ids.items()
            if spelling in text and self.guidance is not None and self.guidance.is_special_token(token)
        }
        parts = re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]
        return " ".join(tags.get(part) or json.dumps(part, ensure_ascii=False) for part in parts if part)


def _spellings_pattern(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, and of one that the next string could complete.

    The alternatives form a trie, so the cost does not grow with the thousands that some models reserve.
    """

    def by_first(words: Iterable[str]) -> list[tuple[str, list[str]]]:
        groups: dict[str, list[str]] = {}
        for word in words:
            groups.setdefault(re.escape(word[0]), []).append(word[1:])
        return list(groups.items())

    def rest(words: list[str]) -> str:
        if "" in words:
            return ""
        return "(?:" + "".join(f"{first}{rest(tails)}|" for first, tails in by_first(words)) + r"\s*\Z)"

    branches = [f"{first}(?={rest(tails)})" for first, tails in by_first(filter(None, spellings))]
    return re.compile("|".join(branches) or "(?!)")
