"""What start-up says of its choices."""

from typing import TYPE_CHECKING

from arc.config.budget import DEFAULT_CPU_CACHE_MB, DEFAULT_GPU_MEMORY_FRACTION, DEFAULT_MAX_SEQS, gigabytes
from arc.config.describe import rounds_inputs
from arc.config.options import CACHE_SIZES, option_name
from arc.config.resolve import EngineConfig
from arc.system.lazy import import_on_use
from arc.system.revision import revision
from flags import show

if TYPE_CHECKING:
    import structlog

import_on_use(__name__)


def announce(config: EngineConfig) -> None:
    """Logs each flag and each setting, with whether it was requested or is a default, and why."""
    log = structlog.get_logger()
    options, budget = config.options, config.budget
    weights = "dummy" if options.dummy_weights else "real"
    log.info("arc", revision=revision(), model=options.model_id, family=config.family.name, weights=weights)
    _announce_checkpoint(config)
    if any(part.packing for part in config.spec.weights):
        log.info("weight formats", **{name: gigabytes(size) for name, size in config.weight_formats.items()})
    for warning in filter(
        None, [*config.warnings, *config.spec.notices, budget.shortfall(), budget.crowding()]
    ):
        log.warning(warning)
    if config.expert_bits:
        log.warning(f"the experts are requantised to {config.expert_bits} bits, which loses accuracy")
    if config.quantize:
        log.warning(f"the weights are rounded to {config.quantize}, which loses accuracy")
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
    for field, value, reason in settings(config):
        source = "default" if getattr(options, field) in (None, "auto") else "requested"
        why = {"reason": reason} if reason else {}
        log.info("setting", option=option_name(field), value=value, source=source, **why)


def _announce_checkpoint(config: EngineConfig) -> None:
    log, checkpoint, options = structlog.get_logger(), config.checkpoint, config.options
    draft = config.drafting.plan.checkpoint if config.drafting else None
    adapters = [adapter.repository for adapter in checkpoint.adapters if adapter.repository]
    for each in dict.fromkeys(
        [checkpoint.model, checkpoint.tokenizer, (draft or checkpoint).model, *adapters]
    ):
        if each.offline:
            log.warning("using the cache alone", name=each.name, commit=each.commit, reason=each.offline)
        elif each.commit:
            log.info("from the hub", name=each.name, revision=each.revision, commit=each.commit)
    for adapter in checkpoint.adapters:
        log.info(
            "adapter",
            name=adapter.name or options.model_id,
            source=adapter.source,
            base=checkpoint.model_id,
            tokenizer=checkpoint.tokenizer.name,
            max_rank=adapter.max_rank,
        )
    for field in ("tokenizer", "chat_template", "default_chat_template_kwargs", "hf_overrides"):
        if value := getattr(options, field):
            log.info("setting", option=option_name(field), value=value, source="requested")


def _fp8_reason(config: EngineConfig) -> str:
    if config.options.fp8_activations != "auto":
        return ""
    if config.fp8_activations:
        return "the weights are FP8, and the GPU has FP8 arithmetic; it loses a little accuracy"
    if not rounds_inputs(config.spec, "auto"):
        return "no weights ask for them"
    return "the GPU has no FP8 arithmetic" if config.gpu else "auto means off on the CPU"


def settings(config: EngineConfig) -> list[tuple[str, object, str]]:
    """Each setting's field of `EngineOptions`, its value in effect, and the reason."""
    options, drafting = config.options, config.drafting
    if size := next((field for field in CACHE_SIZES if getattr(options, field) is not None), None):
        cache_size = (size, getattr(options, size), "")
    elif config.gpu:
        reason = "the cache fills the GPU to this share"
        cache_size = ("pa_memory_fraction", DEFAULT_GPU_MEMORY_FRACTION, reason)
    else:
        cache_size = ("pa_memory_mb", DEFAULT_CPU_CACHE_MB, "or less, if --max-seqs full contexts need less")
    if config.prefix_cache and config.budget.state_bytes:
        size = gigabytes(config.budget.snapshot_bytes)
        prefix_reason = f"a hit needs a snapshot of the recurrent state, of {size}; N keeps that many"
    elif config.prefix_cache:
        prefix_reason = "free pages are its only bound"
    else:
        prefix_reason = "" if config.paged else "the eager cache has no prefix cache"
    lowered = options.max_seqs is None and config.max_seqs < DEFAULT_MAX_SEQS[config.device]
    held = "state and windows" if config.budget.state_bytes else "windows"
    seqs_reason = f"lowered, since each sequence's {held} take {gigabytes(config.budget.window_bytes)}"
    saved = config.expert_bits and not options.expert_bits
    stored_so = options.quantize and not config.quantize
    whole_step = config.max_mixed_tokens == config.max_step_tokens
    depth_reason = "at most: it adapts" if drafting and drafting.adaptive else ""
    waiting = len(config.checkpoint.adapters) - config.max_loras
    loras_reason = f"{waiting} more wait in host memory" if waiting > 0 else "at most the number of adapters"
    seed_reason = "requests without a seed differ from run to run" if options.seed is None else ""
    return [
        ("device", config.device, config.device_reason),
        ("dtype", config.dtype, config.dtype_reason),
        ("tp", config.ranks.count, "the ranks that torchrun started" if config.launch else ""),
        ("expert_bits", config.expert_bits or "as stored", "the checkpoint's own" if saved else ""),
        ("expert_code", config.expert_code or "as stored", "the checkpoint's own" if saved else ""),
        ("quantize", config.quantize or "as stored", "the checkpoint is FP8 already" if stored_so else ""),
        ("fp8_activations", show(config.fp8_activations), _fp8_reason(config)),
        ("paged_attn", show(config.paged), ""),
        ("pa_block_size", config.page_size, config.page_size_reason),
        cache_size,
        ("pa_host_memory_mb", options.pa_host_memory_mb or "none", ""),
        ("prefix_cache_n", show(config.prefix_cache), prefix_reason),
        ("max_seqs", config.max_seqs, seqs_reason if lowered else ""),
        ("max_loras", config.max_loras, loras_reason),
        ("max_seq_len", config.max_seq_len, "" if options.max_seq_len else "the model's own limit"),
        ("max_step_tokens", config.max_step_tokens, ""),
        ("max_mixed_tokens", config.max_mixed_tokens, "a step holds no more" if whole_step else ""),
        ("draft", (options.draft or drafting.drafter) if drafting else "none", ""),
        ("mtp_depth", drafting.depth if drafting else 0, depth_reason),
        ("seed", show(options.seed), seed_reason),
    ]
