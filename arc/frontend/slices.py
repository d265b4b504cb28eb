"""Tokenises long text a slice at a time, since a tokenizer takes some 300 bytes for each character."""

import re
from collections.abc import Iterator
from functools import partial

from arc.chat.tokenizer import Tokenizer
from arc.types.errors import ContextLimitError, RequestError

SLICE = 1 << 16  # characters
MAX_UNBROKEN_TOKENS = 1 << 18  # in text that has no place to cut it, where the context sets no limit
_CONTEXT = 256  # characters that the tokenizer is shown on either side of a cut
_WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool, limit: int | None = None) -> list[int]:
    """The text's token ids. Stops with an error as soon as there are clearly more than `limit`."""
    if len(text) <= SLICE:
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
    bare = partial(tokenizer.encode, add_special_tokens=False)
    too_long = ContextLimitError.of(f"the tokens of {len(text)} characters", limit or MAX_UNBROKEN_TOKENS)
    tokens: list[int] = []
    shared: dict[int, int] = {}  # one object for each id
    start = 0
    for end in _cuts(tokenizer, text):
        if limit is not None and len(tokens) > limit:
            raise too_long
        if end - start > 2 * SLICE and _has_more_tokens(
            tokenizer, text[start:end], limit or MAX_UNBROKEN_TOKENS
        ):
            unbroken = f"the prompt has a word of more than {MAX_UNBROKEN_TOKENS} tokens"
            raise RequestError(unbroken, "prompt") if limit is None else too_long
        before = text[max(start - _CONTEXT, 0) : start]
        ids = bare(before + text[start:end])[len(bare(before)) :]
        tokens += map(shared.setdefault, ids, ids)
        start = end
    # The special tokens are those that the tokenizer puts around any text.
    sample, framed = bare("a"), tokenizer.encode("a", add_special_tokens=add_special_tokens)
    at = framed.index(sample[0])
    tokens[:0] = framed[:at]
    tokens += framed[at + len(sample) :]
    return tokens


def _cuts(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """Where each slice ends: after a word whose tokens do not depend on what follows it."""
    bare = partial(tokenizer.encode, add_special_tokens=False)
    earliest = SLICE
    while match := _WORD_END.search(text, earliest):
        cut = match.start()
        start = max(cut - _CONTEXT, 0)
        before = bare(text[start:cut])
        if bare(text[start : cut + _CONTEXT])[: len(before)] == before:
            yield cut
            earliest = cut + SLICE
        else:
            earliest = cut + _CONTEXT
    yield len(text)


def _has_more_tokens(tokenizer: Tokenizer, text: str, most: int) -> bool:
    """Counts with cuts anywhere, which can add a few tokens each."""
    count = 0
    for start in range(0, len(text), SLICE):
        count += len(tokenizer.encode(text[start : start + SLICE], add_special_tokens=False)) - 16
        if count > most:
            return True
    return False
