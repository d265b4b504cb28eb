"""From options, flags and a config.json to everything that an engine needs. Nothing here imports torch."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from msgspec import structs

from arc.config.budget import Fit, gigabytes
from arc.config.describe import describe, describe_share, saved_expert_bits, tailored
from arc.config.drafting import Drafting, choose_drafting
from arc.config.machine import CacheChoice, Setup, choose_cache, resolve_setup, suit_model
from arc.config.options import DTYPE_BYTES, EngineOptions
from arc.models.spec import ModelSpec
from arc.plugins.family import Family
from arc.types.errors import ArcError, UsageError
from arc.types.packing import ROTATED
from arc.types.ranks import Ranks
from arc.types.stream import CacheType
from arc.weights import hub
from arc.weights.checkpoint import Checkpoint

DEFAULT_MAX_MIXED_TOKENS = 2048


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Setup):
    checkpoint: Checkpoint
    family: Family
    whole: ModelSpec  # the model as it is stored
    spec: ModelSpec  # what this process holds, the drafter included
    dtype: str
    dtype_reason: str
    cache: CacheChoice
    drafting: Drafting | None
    fit: Fit
    prefix_cache: bool
    max_seqs: int
    max_seq_len: int
    max_step_tokens: int
    max_mixed_tokens: int

    @property
    def cache_type(self) -> CacheType:
        return self.cache.type

    @property
    def expert_bits(self) -> int | None:
        return self.options.expert_bits or saved_expert_bits(self.checkpoint)

    @property
    def own_checkpoint(self) -> Checkpoint:
        """The one from which this process builds its share of the model."""
        return tailored(self.checkpoint, self.ranks, self.options.expert_bits)

    def obstacle(self) -> str | None:
        """Why the model is certain not to fit, in memory or on the disk that it would be downloaded to."""
        if obstacle := self.fit.obstacle():
            ways = ", or ".join(self._ways_to_fit())
            advice = f". It would fit with {ways}" if ways else ""
            return f"{self.options.model_id} does not fit: {obstacle}{advice}"
        return self.download_obstacle()

    def download_obstacle(self) -> str | None:
        if self.checkpoint.commit is None or self.options.dummy_weights:
            return None
        # No supported checkpoint stores a plain parameter in under two bytes.
        missing = self.whole.weight_bytes(2) - hub.cached_bytes(self.options.model_id)
        folder, free = hub.cache_space()
        if missing > free:
            return (
                f"{self.options.model_id} needs {gigabytes(missing)} more in {folder}, "
                f"where {gigabytes(free)} is free: make room, or set HF_HOME to a folder on a larger disk"
            )
        return None

    def _ways_to_fit(self) -> list[str]:
        """Each format of the experts, on the fewest GPUs like this one that it needs."""
        ways = []
        counts = (
            [n for n in self.whole.rank_counts if n >= self.ranks.count] if self.gpu else [self.ranks.count]
        )
        for bits in (self.options.expert_bits, *(n for n in ROTATED if n < (self.expert_bits or 16))):
            fitting = ((n, size) for n in counts if (size := self._weights_if_fitting(n, bits)))
            if found := next(fitting, None):
                count, size = found
                words = [f"--tp {count}"] * (count != self.ranks.count)
                words += [f"--expert-bits {bits}"] * (bits != self.options.expert_bits)
                each, loss = f" on each of {count} such GPUs" * (count > 1), ", losing accuracy" * bool(bits)
                ways.append(f"{' '.join(words)} ({gigabytes(size)} of weights{each}{loss})")
        return ways

    def _weights_if_fitting(self, count: int, bits: int | None) -> int | None:
        setup = replace(
            Setup(**{name: getattr(self, name) for name in Setup.__dataclass_fields__}),
            options=structs.replace(self.options, expert_bits=bits),
            ranks=Ranks(0, count),
            gpu=self.gpu and structs.replace(self.gpu, visible=count),
        )
        with suppress(ArcError):
            if (fit := resolve_model(setup, self.checkpoint).fit).tokens and not fit.obstacle():
                return fit.weight_bytes
        return None


def resolve(options: EngineOptions, environ: Mapping[str, str] = os.environ) -> EngineConfig:
    """Makes every choice, or refuses with a reason, before any weights are downloaded."""
    setup = resolve_setup(options, environ)
    config = resolve_model(setup, Checkpoint.open(options.model_id))
    if obstacle := config.obstacle():
        raise ArcError(obstacle)
    return config


def resolve_model(setup: Setup, checkpoint: Checkpoint) -> EngineConfig:
    options = setup.options
    family, whole = describe(checkpoint)
    spec = describe_share(setup, checkpoint, family, whole)
    if (options.max_seq_len or 0) > spec.max_positions:
        raise UsageError(
            f"--max-seq-len is {options.max_seq_len}, "
            f"but {options.model_id} has only {spec.max_positions} positions"
        )
    dtype, dtype_reason = _choose_dtype(setup, checkpoint)
    if drafting := choose_drafting(options, checkpoint, spec):
        spec = drafting.joined_to(spec)
    setup = suit_model(setup, family, spec)
    cache = choose_cache(setup, spec)
    fit = Fit(setup, spec, cache.type, DTYPE_BYTES[dtype], drafting.rollback if drafting else 0)
    if drafting and fit.max_step_tokens <= drafting.depth:
        raise UsageError(f"--max-step-tokens must be above {drafting.depth}, to hold a token and its drafts")
    if (options.max_mixed_tokens or 0) > fit.max_step_tokens:
        raise UsageError(
            f"--max-mixed-tokens cannot exceed --max-step-tokens, which is {fit.max_step_tokens}"
        )
    return EngineConfig(
        **vars(setup),
        checkpoint=checkpoint,
        family=family,
        whole=whole,
        spec=spec,
        dtype=dtype,
        dtype_reason=dtype_reason,
        cache=cache,
        drafting=drafting,
        fit=fit,
        prefix_cache=setup.paged and options.prefix_cache_n != 0,
        max_seqs=fit.max_seqs,
        max_seq_len=fit.max_seq_len,
        max_step_tokens=fit.max_step_tokens,
        max_mixed_tokens=options.max_mixed_tokens or min(DEFAULT_MAX_MIXED_TOKENS, fit.max_step_tokens),
    )


def _choose_dtype(setup: Setup, checkpoint: Checkpoint) -> tuple[str, str]:
    if setup.options.dtype != "auto":
        return setup.options.dtype, ""
    if setup.device == "cpu":
        return "float32", "auto means float32 on the CPU"
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if stored in DTYPE_BYTES:
        return stored, "the checkpoint's own"
    return "bfloat16", "config.json names no type that Arc computes in"
