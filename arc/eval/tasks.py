"""The two tasks of `arc eval`. Each is prepared once, then measures the reference and every other engine."""

import random
from pathlib import Path
from typing import TYPE_CHECKING

import structlog
from torch import Tensor

from arc.chat.codec import Codec
from arc.config.resolve import EngineConfig
from arc.eval import gsm8k
from arc.eval.corpus import DEFAULT_TEXT, DEFAULT_WINDOWS, Corpus
from arc.eval.divergence import compare, distributions
from arc.eval.forcing import Progress
from arc.eval.record import Result
from arc.eval.retrieval import Trial, pass_key_trials, recall, repeat_trials
from arc.eval.saved import load_logprobs, save_logprobs
from arc.types.errors import UsageError

if TYPE_CHECKING:
    from arc.engine.engine import Engine

log = structlog.get_logger()


class TextTask:
    """Divergence on windows of a text, the repeat test and the pass-key test."""

    generates = False

    def __init__(
        self,
        config: EngineConfig,
        *,
        text: Path | None,
        window: int,
        windows: int | None,
        repeats: int,
        pass_keys: int,
        against: Path | None = None,
        save_to: Path | None = None,
    ) -> None:
        if window > config.max_seq_len:
            raise UsageError(f"--window-tokens is {window}, past the context limit of {config.max_seq_len}")
        longest = config.max_seq_len - 1
        if window > longest:
            log.info(f"windows hold {longest} tokens: the context must have room for one more")
            window = longest
        seed = config.options.seed or 0
        corpus = _corpus(config, text, window * (windows or DEFAULT_WINDOWS), random.Random(seed))
        self._windows = corpus.windows(window, windows)
        # A generator for each test, so that skipping one does not change the trials of another.
        self._trials: dict[str, list[Trial]] = {
            "repeat_random": repeat_trials(
                corpus, repeats, window, longest, random.Random(seed + 1), random_tokens=True
            )
        }
        if corpus.tokenizer:
            self._trials["repeat_text"] = repeat_trials(
                corpus, repeats, window, longest, random.Random(seed + 2), random_tokens=False
            )
            self._trials["pass_key"] = pass_key_trials(corpus, pass_keys, window, random.Random(seed + 3))
        self._reference: Tensor | None = None
        self._save_to = save_to

        prompts = self._windows + [trial.prompt for trials in self._trials.values() for trial in trials]
        self.requests = len(prompts)
        self.longest = max(map(len, prompts)) + 1
        self.method: dict[str, int | str] = {
            "text": corpus.name,
            "text_tokens": len(corpus.tokens),
            "windows": len(self._windows),
            "window_tokens": window,
            "scored_tokens": len(self._windows) * (window - window // 2),
            "repeat_trials": repeats,
            "pass_key_trials": len(self._trials.get("pass_key", ())),
            "seed": seed,
        }
        if against:
            self._reference, self.method["against"] = load_logprobs(
                against, self._windows, config.spec.vocab_size
            )

    def measure(self, engine: "Engine", result: Result, progress: Progress) -> None:
        logprobs = distributions(engine, self._windows, progress)
        if self._save_to:  # only the first engine's, whose cache is unquantised
            save_logprobs(self._save_to, logprobs, self._windows, engine.config)
            self._save_to = None
        if self._reference is None:
            self._reference = logprobs
        result.divergence = compare(self._reference, logprobs, self._windows)
        for name, trials in self._trials.items():
            if trials:
                setattr(result, name, recall(engine, trials, progress))


class Gsm8kTask:
    generates = True

    def __init__(self, config: EngineConfig, *, data: Path, limit: int | None, max_tokens: int) -> None:
        self._codec = _codec(config, "--task gsm8k")
        self._problems = gsm8k.read_problems(data, self._codec, limit)
        self._max_tokens = max_tokens
        self._reference: gsm8k.Accuracy | None = None

        self.requests = len(self._problems)
        self.longest = max(len(problem.prompt) for problem in self._problems) + max_tokens
        if self.longest > config.max_seq_len:
            raise UsageError(
                f"the longest problem and --max-tokens come to {self.longest} tokens, "
                f"past the context limit of {config.max_seq_len}"
            )
        self.method: dict[str, int | str] = {
            "data": data.name,
            "problems": self.requests,
            "max_tokens": max_tokens,
        }

    def measure(self, engine: "Engine", result: Result, progress: Progress) -> None:
        result.gsm8k = gsm8k.solve(
            engine, self._codec, self._problems, self._max_tokens, self._reference, progress
        )
        self._reference = self._reference or result.gsm8k


def _codec(config: EngineConfig, purpose: str) -> Codec:
    codec = Codec.load(config.checkpoint, config.family.chat, config.spec.vocab_size)
    if codec is None:
        raise UsageError(f"{purpose} needs a tokenizer, and {config.options.model_id} has no tokenizer.json")
    return codec


def _corpus(config: EngineConfig, text: Path | None, tokens: int, rng: random.Random) -> Corpus:
    dummy = config.options.dummy_weights
    if text is None and (dummy or config.checkpoint.file("tokenizer.json") is None):
        log.warning(
            "reading random token ids, without the text repeat and pass-key tests: "
            "the figures compare the caches, and say nothing of quality on real text",
            reason="dummy weights" if dummy else "no tokenizer.json",
        )
        return Corpus.of_random_ids(tokens, config.spec.vocab_size, rng)
    return Corpus.from_file(text or DEFAULT_TEXT, _codec(config, "--text").tokenizer, config.spec.vocab_size)
