"""From options, flags and a config.json to everything that an engine needs. Nothing here imports torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from arc.engine.drafting import Drafting, choose_drafting
from arc.engine.fit import DEFAULT_CPU_CACHE_MB, DEFAULT_GPU_MEMORY_FRACTION, DEFAULT_MAX_SEQS, Fit, gigabytes
from arc.engine.options import CACHE_SIZES, EngineOptions, option_name
from arc.engine.revision import revision
from arc.engine.setup import CacheChoice, Setup, choose_cache, resolve_setup, suit_model
from arc.plugins.discovery import find_family
from arc.plugins.family import Family
from arc.types.errors import ArcError, UsageError
from arc.types.model import ModelSpec
from arc.types.stream import CacheType
from arc.weights import hub
from arc.weights.checkpoint import Checkpoint
from flags import show

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Setup):
    checkpoint: Checkpoint
    family: Family
    spec: ModelSpec
    dtype: str
    dtype_reason: str
    cache: CacheChoice
    drafting: Drafting | None
    fit: Fit
    prefix_cache: bool
    max_seqs: int
    max_seq_len: int
    max_step_tokens: int

    @property
    def cache_type(self) -> CacheType:
        return self.cache.type

    def obstacle(self) -> str | None:
        """Why the model is certain not to fit, in memory or on the disk that it would be downloaded to."""
        if obstacle := self.fit.obstacle():
            return f"{self.options.model_id} does not fit: {obstacle}"
        if self.checkpoint.commit is None or self.options.dummy_weights:
            return None
        # No supported checkpoint stores a plain parameter in under two bytes.
        missing = self.spec.weight_bytes(2) - hub.cached_bytes(self.options.model_id)
        folder, free = hub.cache_space()
        if missing > free:
            return (
                f"{self.options.model_id} needs {gigabytes(missing)} more in {folder}, "
                f"where {gigabytes(free)} is free: make room, or set HF_HOME to a folder on a larger disk"
            )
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
    family, spec = _describe(checkpoint)
    if (options.max_seq_len or 0) > spec.max_positions:
        raise UsageError(
            f"--max-seq-len is {options.max_seq_len}, "
            f"but {options.model_id} has only {spec.max_positions} positions"
        )
    dtype, dtype_reason = _choose_dtype(setup, checkpoint)
    if drafting := choose_drafting(options, checkpoint, spec, _describe):
        spec = drafting.joined_to(spec)
    setup = suit_model(setup, family, spec)
    cache = choose_cache(setup, spec)
    fit = Fit(setup, spec, cache.type, DTYPE_BYTES[dtype], drafting.rollback if drafting else 0)
    if drafting and fit.max_step_tokens <= drafting.depth:
        raise UsageError(f"--max-step-tokens must be above {drafting.depth}, to hold a token and its drafts")
    return EngineConfig(
        **vars(setup),
        checkpoint=checkpoint,
        family=family,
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
    )


def _describe(checkpoint: Checkpoint) -> tuple[Family, ModelSpec]:
    config = checkpoint.config
    if not isinstance(model_type := config.get("model_type"), str):
        raise ArcError(f"the config.json of {checkpoint.model_id} has no model_type")
    family = find_family(model_type)
    if quantization := config.get("quantization_config"):
        method = (
            quantization.get("quant_method", "unnamed") if isinstance(quantization, dict) else quantization
        )
        if method not in family.quantisations or not isinstance(quantization, dict):
            raise ArcError(
                f"{checkpoint.model_id} has quantised weights (quantization_config: {method}); "
                f"supported: {', '.join([*DTYPE_BYTES, *family.quantisations])}"
            )
    return family, family.describe(config)


def _choose_dtype(setup: Setup, checkpoint: Checkpoint) -> tuple[str, str]:
    if setup.options.dtype != "auto":
        return setup.options.dtype, ""
    if setup.device == "cpu":
        return "float32", "auto means float32 on the CPU"
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if stored in DTYPE_BYTES:
        return stored, "the checkpoint's own"
    return "bfloat16", "config.json names no type that Arc computes in"


def announce(config: EngineConfig) -> None:
    """Logs each flag and each setting, with whether it was requested or is a default, and why."""
    import structlog  # slow to import, and `arc flags` shares this module

    log = structlog.get_logger()
    options = config.options
    weights = "dummy" if options.dummy_weights else "real"
    log.info("arc", revision=revision(), model=options.model_id, family=config.family.name, weights=weights)
    for warning in filter(None, [*config.warnings, *config.spec.notices, config.fit.crowding()]):
        log.warning(warning)
    for state in config.flags.states:
        log.info(
            "flag",
            name=state.name,
            default=show(state.default),
            requested=show(state.requested),
            effective=show(state.effective),
            source=state.source,
            reason=state.reason,
        )
    log.info(
        "cache type",
        type=config.cache_type.name,
        source=config.cache.source,
        cache="paged" if config.paged else "eager",
        holds=config.cache_type.summary,
        reason=config.cache.reason,
    )
    for field, value, reason in _settings(config):
        source = "default" if getattr(options, field) in (None, "auto") else "requested"
        why = {"reason": reason} if reason else {}
        log.info("setting", option=option_name(field), value=value, source=source, **why)


def _settings(config: EngineConfig) -> list[tuple[str, object, str]]:
    """(field of `EngineOptions`, value in effect, reason)."""
    options, drafting = config.options, config.drafting
    if size := next((field for field in CACHE_SIZES if getattr(options, field) is not None), None):
        cache_size = (size, getattr(options, size), "")
    elif config.gpu:
        cache_size = (
            "pa_memory_fraction",
            DEFAULT_GPU_MEMORY_FRACTION,
            "the cache fills the GPU to this share",
        )
    else:
        cache_size = ("pa_memory_mb", DEFAULT_CPU_CACHE_MB, "or less, if --max-seqs full contexts need less")
    if config.prefix_cache:
        prefix_reason = "free pages are its only bound"
    else:
        prefix_reason = "" if config.paged else "the eager cache has no prefix cache"
    lowered = options.max_seqs is None and config.max_seqs < DEFAULT_MAX_SEQS[config.device]
    seqs_reason = f"lowered, since each sequence's exact window takes {gigabytes(config.fit.ring_bytes)}"
    length_reason = config.spec.default_seq_len[1] if config.spec.default_seq_len else "the model's own limit"
    seed_reason = "requests without a seed differ from run to run" if options.seed is None else ""
    return [
        ("device", config.device, config.device_reason),
        ("dtype", config.dtype, config.dtype_reason),
        ("paged_attn", show(config.paged), ""),
        ("pa_block_size", config.page_size, config.page_size_reason),
        cache_size,
        ("prefix_cache_n", show(config.prefix_cache), prefix_reason),
        ("max_seqs", config.max_seqs, seqs_reason if lowered else ""),
        ("max_seq_len", config.max_seq_len, "" if options.max_seq_len else length_reason),
        ("max_step_tokens", config.max_step_tokens, ""),
        ("draft", (options.draft or "mtp") if drafting else "none", ""),
        (
            "mtp_depth",
            drafting.depth if drafting else 0,
            "at most: it adapts" if drafting and drafting.adaptive else "",
        ),
        ("seed", show(options.seed), seed_reason),
    ]
