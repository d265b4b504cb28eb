"""The tokens that an evaluation reads, and the windows cut from them."""

import random
from dataclasses import dataclass
from pathlib import Path

import structlog

from arc.chat.codec import Codec
from arc.chat.tokenizer import Tokenizer
from arc.config.resolve import EngineConfig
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
    def load(cls, config: EngineConfig, text: Path | None, count: int, rng: random.Random) -> "Corpus":
        """Tokenises `text`, or the default text; or draws `count` random ids, if the model can read none."""
        dummy, vocab_size = config.options.dummy_weights, config.spec.vocab_size
        if text is None and (dummy or config.checkpoint.file("tokenizer.json") is None):
            structlog.get_logger().warning(
                "reading random token ids, without the text repeat and pass-key tests: "
                "the figures compare the caches, and say nothing of quality on real text",
                reason="dummy weights" if dummy else "no tokenizer.json",
            )
            ids = random_ids(count, vocab_size, rng)
            return cls(name="random token ids", tokens=ids, start=[], vocab_size=vocab_size, tokenizer=None)
        path, tokenizer = text or DEFAULT_TEXT, load_codec(config, "--text").tokenizer
        return cls(
            name="Arc's default text" if path == DEFAULT_TEXT else path.name,
            tokens=tokenizer.encode(read_text(path), add_special_tokens=False),
            start=tokenizer.encode("", add_special_tokens=True),
            vocab_size=vocab_size,
            tokenizer=tokenizer,
        )

    def windows(self, length: int, count: int | None) -> list[list[int]]:
        """Cuts evenly spaced windows. In a short text they overlap, but their scored halves never do."""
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
        """Cuts `length` tokens from a random place, going round to the beginning if the text ends."""
        first = rng.randrange(len(self.tokens))
        return [self.tokens[(first + i) % len(self.tokens)] for i in range(length)]


def random_ids(count: int, vocab_size: int, rng: random.Random) -> list[int]:
    """Draws ids from the middle of a vocabulary: its ends hold control tokens, bytes and untrained ids."""
    return [rng.randrange(vocab_size // 50, vocab_size * 3 // 5) for _ in range(count)]


def load_codec(config: EngineConfig, purpose: str) -> Codec:
    template, keywords = config.options.chat_template, config.options.default_chat_template_kwargs
    codec = Codec.load(config.checkpoint, config.family.chat, config.spec.vocab_size, template, keywords)
    if codec is None:
        raise UsageError(f"{purpose} needs a tokenizer, and {config.options.model_id} has no tokenizer.json")
    return codec
