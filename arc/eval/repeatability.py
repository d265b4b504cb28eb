"""The repeatability task: the same requests, run in every way that must not change an answer."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from arc.config.options import CACHE_SIZES
from arc.config.resolve import EngineConfig, resolve_model
from arc.engine.engine import Engine
from arc.eval.corpus import Corpus
from arc.eval.record import Method, Repetition
from arc.types.errors import ArcError, UsageError
from arc.types.request import Output, Request, Sampling
from flags import CUDA_GRAPHS, OVERLAP, FlagSet

ALONE = 3  # requests that are also run one at a time
CROWD = 200
CPU_TOLERANCE = 1e-3  # of a logprob, with the unquantised cache


class RepeatabilityTask:
    def __init__(
        self,
        config: EngineConfig,
        *,
        text: Path | None,
        window_tokens: int,
        prompts: int,
        max_tokens: int | None,
    ) -> None:
        self.new_tokens = max_tokens or 128
        self.longest = window_tokens + self.new_tokens
        if self.longest > config.max_seq_len:
            raise UsageError(
                f"--window-tokens and --max-tokens come to {self.longest}, "
                f"past the context limit of {config.max_seq_len}"
            )
        rng = random.Random(config.options.seed or 0)
        corpus = Corpus.load(config, text, 4 * window_tokens, rng)
        # Lengths fall evenly on a log scale, from the window's to one token.
        lengths = [round(window_tokens ** (1 - i / max(1, prompts - 1))) for i in range(prompts)]
        self._adapters = ["", *config.options.lora_paths]
        self.requests = [self._request(i, corpus.passage(n, rng)) for i, n in enumerate(lengths)]
        self._others = [
            Request(
                id=f"other {i}", prompt=corpus.passage(9, rng), max_tokens=rng.randint(1, self.new_tokens)
            )
            for i in range(CROWD - prompts)
        ]
        self.method: Method = {
            "text": corpus.name,
            "prompts": prompts,
            "longest_prompt": window_tokens,
            "max_tokens": self.new_tokens,
            "compared": "bits" if config.gpu else "tokens, and under auto, logprobs within 1e-3",
        }

    def _request(self, index: int, prompt: list[int]) -> Request:
        samplings = (
            Sampling(),
            Sampling(seed=index, temperature=1, top_p=0.9),
            Sampling(repetition_penalty=1.3),
            # Only two tokens can be drawn, so that drafts are often right.
            Sampling(seed=index, temperature=5, logit_bias={5: 100, 6: 100}),
        )
        sampling = samplings[index % len(samplings)]
        return Request(
            id=str(index),
            prompt=prompt,
            max_tokens=self.new_tokens,
            sampling=sampling,
            adapter=self._adapters[index % len(self._adapters)],
            ignore_eos=True,
            logprobs=3,
        )

    def measure(self, base: EngineConfig) -> Iterator[Repetition]:
        """Runs the requests as one batch, and then compares each other way with that."""
        requests, page = self.requests, base.page_size
        needed = sum(len(each.prompt) + self.new_tokens + 2 * page for each in requests)
        roomy = {"max_seqs": min(CROWD, base.max_seqs), "pa_context_len": 2 * needed}
        with closing(Engine(self._varied(base, base.flags, **roomy))) as engine:
            model, first = engine.model, {output.id: output for output in _run(engine, requests, "first")}
            if base.prefix_cache:
                yield _compare(
                    engine, first, "from the prefix cache", "prefix_hit_tokens", [requests], "first"
                )
            few = [[request] for request in requests[:: max(1, len(requests) // ALONE)][:ALONE]]
            yield _compare(engine, first, "alone", "decode_steps", few, "alone")
            crowd = [*reversed(requests), *self._others]
            yield _compare(engine, first, "arriving in a crowd", "mixed_steps", [crowd], "crowd", per_step=3)

        small_steps = min(base.max_step_tokens, max(37, self.longest // 9 | 1))
        tight = {"pa_context_len": max(self.longest + 2 * page, needed // 3), "max_step_tokens": small_steps}
        plain = base.flags.override(CUDA_GRAPHS, False, "compared").override(OVERLAP, False, "compared")
        ways: list[tuple[str, str, FlagSet, dict[str, Any]]] = [
            ("in small chunks, and preempted", "preemptions", base.flags, tight | {"max_mixed_tokens": None}),
            ("without graphs or overlap", "decode_steps", plain, {}),
        ]
        if base.drafting:
            ways.append(("without drafts", "decode_steps", base.flags, {"mtp_depth": 0}))
        else:
            ways.append(("with drafts", "accepted_tokens", base.flags, {"draft": "ngram", "mtp_depth": 3}))
        for way, counter, flags, options in ways:
            with closing(Engine(self._varied(base, flags, **roomy | options), model)) as engine:
                yield _compare(engine, first, way, counter, [requests])

    def _varied(self, base: EngineConfig, flags: FlagSet, **changes: Any) -> EngineConfig:
        changes = dict.fromkeys(CACHE_SIZES) | {"max_seq_len": self.longest} | changes
        machine = replace(base, options=structs.replace(base.options, **changes), flags=flags)
        return resolve_model(machine, base.checkpoint)


def _compare(
    engine: Engine, first: Mapping[str, Output], way: str, counter: str, batches: list[list[Request]],
    salt: str = "", per_step: int | None = None,
) -> Repetition:  # fmt: skip
    """Runs one batch after another, and counts the answers that are not as they `first` were."""
    before = engine.status().counters
    outputs = [output for batch in batches for output in _run(engine, batch, salt, per_step)]
    pairs = [(first[output.id], output) for output in outputs if output.id in first]
    differing = sum(not _same(engine.config, *pair) for pair in pairs)
    gap, count = max(_largest_gap(*pair) for pair in pairs), engine.status().counters.since(before)[counter]
    return Repetition(way, len(pairs), differing, gap, counter, count)


def _run(engine: Engine, requests: Sequence[Request], salt: str, per_step: int | None = None) -> list[Output]:
    """Runs the requests, which arrive all at once, or so many at each step."""
    arriving = [structs.replace(request, cache_salt=salt) for request in requests]
    merged = {request.id: Output(id=request.id) for request in requests}
    while arriving or not engine.idle:
        for request in arriving[:per_step]:
            engine.submit(request)
        del arriving[:per_step]
        for output in engine.step():
            if output.error:
                raise ArcError(output.error)
            merged[output.id].extend(output)
    return list(merged.values())


def _largest_gap(first: Output, second: Output) -> float:
    """The most that a chosen token's logprob differs, up to where the tokens part."""
    gap = 0.0
    for ours, theirs in zip(first.logprobs, second.logprobs, strict=True):
        if ours.token != theirs.token:
            break
        gap = max(gap, abs(ours.logprob - theirs.logprob))
    return gap


def _same(config: EngineConfig, first: Output, second: Output) -> bool:
    if config.gpu:
        return first.logprobs == second.logprobs
    # The CPU's library sums in a varying order, and a lossy cache may then round a value the other way.
    near = config.cache_type.name != "auto" or _largest_gap(first, second) <= CPU_TOLERANCE
    return near and first.tokens == second.tokens
