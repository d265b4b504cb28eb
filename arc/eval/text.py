"""The text task: divergence on windows of a text, the repeat test and the pass-key test."""

import random
from functools import partial
from pathlib import Path

import structlog
from torch import Tensor

from arc.config.resolve import EngineConfig
from arc.engine.engine import Engine
from arc.eval import retrieval, saved
from arc.eval.corpus import DEFAULT_WINDOWS, Corpus
from arc.eval.divergence import compare, distributions
from arc.eval.forcing import Progress
from arc.eval.record import Method, Result
from arc.types.errors import UsageError

log = structlog.get_logger()


class TextTask:
    generates = False

    def __init__(
        self,
        config: EngineConfig,
        *,
        text: Path | None,
        window_tokens: int,
        windows: int | None,
        repeat_trials: int,
        pass_key_trials: int,
        save_logprobs: Path | None,
        against: Path | None,
    ) -> None:
        window = window_tokens
        if window > config.max_seq_len:
            raise UsageError(f"--window-tokens is {window}, past the context limit of {config.max_seq_len}")
        longest = config.max_seq_len - 1
        if window > longest:
            log.info(f"windows hold {longest} tokens: the context must have room for one more")
            window = longest
        seed = config.options.seed or 0
        corpus = Corpus.load(config, text, window * (windows or DEFAULT_WINDOWS), random.Random(seed))
        self._windows = corpus.windows(window, windows)
        # A generator for each test, so that skipping one does not change the trials of another.
        random_rng, text_rng, key_rng = (random.Random(seed + offset) for offset in (1, 2, 3))
        repeats = partial(retrieval.repeat_trials, corpus, repeat_trials, window, longest)
        self._trials = {"repeat_random": repeats(random_rng, random_tokens=True)}
        if corpus.tokenizer:
            self._trials["repeat_text"] = repeats(text_rng, random_tokens=False)
            self._trials["pass_key"] = retrieval.pass_key_trials(corpus, pass_key_trials, window, key_rng)
        self._reference: Tensor | None = None
        self._save_to = save_logprobs

        prompts = self._windows + [trial.prompt for trials in self._trials.values() for trial in trials]
        self.requests = len(prompts)
        self.longest = max(map(len, prompts)) + 1
        self.method: Method = {
            "text": corpus.name,
            "text_tokens": len(corpus.tokens),
            "windows": len(self._windows),
            "window_tokens": window,
            "scored_tokens": len(self._windows) * (window - window // 2),
            "repeat_trials": repeat_trials,
            "pass_key_trials": len(self._trials.get("pass_key", ())),
            "seed": seed,
        }
        if against:
            self._reference, self.method["against"] = saved.load_logprobs(
                against, self._windows, config.spec.vocab_size
            )

    def measure(self, engine: Engine, result: Result, progress: Progress) -> None:
        logprobs = distributions(engine, self._windows, progress)
        if self._save_to:  # only the first engine's, whose cache is unquantised
            saved.save_logprobs(self._save_to, logprobs, self._windows, engine.config)
            self._save_to = None
        if self._reference is None:
            self._reference = logprobs
        result.divergence = compare(self._reference, logprobs, self._windows)
        for name, trials in self._trials.items():
            if trials:
                setattr(result, name, retrieval.recall(engine, trials, progress))
