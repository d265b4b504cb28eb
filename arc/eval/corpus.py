"""The tokens that an evaluation reads, and the windows cut from them."""

import random
from dataclasses import dataclass
from pathlib import Path

from arc.chat.tokenizer import Tokenizer
from arc.system.textfile import read_text
from arc.types.errors import UsageError

DEFAULT_TEXT = Path(__file__).with_name("default_text.txt")
DEFAULT_WINDOWS = 8


@dataclass(frozen=True, kw_only=True)
class Corpus:
    name: str
    tokens: list[int]
    start: list[int]  # what the tokenizer puts before any text, such as BOS
    vocab_size: int
    tokenizer: Tokenizer | None  # None for random ids

    @classmethod
    def from_file(cls, path: Path, tokenizer: Tokenizer, vocab_size: int) -> "Corpus":
        return cls(
            name="Arc's default text" if path == DEFAULT_TEXT else path.name,
            tokens=tokenizer.encode(read_text(path), add_special_tokens=False),
            start=tokenizer.encode("", add_special_tokens=True),
            vocab_size=vocab_size,
            tokenizer=tokenizer,
        )

    @classmethod
    def of_random_ids(cls, count: int, vocab_size: int, rng: random.Random) -> "Corpus":
        tokens = random_ids(count, vocab_size, rng)
        return cls(name="random token ids", tokens=tokens, start=[], vocab_size=vocab_size, tokenizer=None)

    def windows(self, length: int, count: int | None) -> list[list[int]]:
        """Evenly spaced. Where the text is short they overlap, but their scored halves never do."""
        body, scored = length - len(self.start), length - length // 2
        slack = len(self.tokens) - body
        most = max(0, slack // scored + 1)
        if most < (count or 1):
            raise UsageError(
                f"{self.name} has {len(self.tokens)} tokens, enough for {most} windows of {length}: "
                "give a longer --text, or lower --windows or --window-tokens"
            )
        count = count or min(most, DEFAULT_WINDOWS)
        stride = slack // max(1, count - 1)
        return [self.start + self.tokens[i * stride : i * stride + body] for i in range(count)]

    def passage(self, length: int, rng: random.Random) -> list[int]:
        """From a random place, going round to the beginning if the text ends."""
        first = rng.randrange(len(self.tokens))
        return [self.tokens[(first + i) % len(self.tokens)] for i in range(length)]


def random_ids(count: int, vocab_size: int, rng: random.Random) -> list[int]:
    """Both ends of a vocabulary hold control tokens, bytes and untrained ids, so draw from between them."""
    return [rng.randrange(vocab_size // 50, vocab_size * 3 // 5) for _ in range(count)]
