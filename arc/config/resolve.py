"""From options, flags and a config.json to everything that an engine needs."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from msgspec import structs

from arc.cache.stores.base import CacheSettings
from arc.config.budget import Budget, gigabytes
from arc.config.cache import CacheChoice, choose_cache, choose_page_size
from arc.config.describe import (
    count_slots,
    describe,
    describe_share,
    expert_method,
    family_of,
    open_checkpoint,
    rounds_inputs,
    target_context,
)
from arc.config.drafting import Drafting, choose_drafting, with_drafter
from arc.config.host_tier import host_tier_obstacle
from arc.config.machine import MachineConfig, resolve_machine
from arc.config.options import DTYPE_BYTES, EngineOptions
from arc.models.spec import ModelSpec
from arc.plugins.discovery import all_flags, foreign_flags
from arc.plugins.family import Family
from arc.quant import QUANTIZE
from arc.quant.rotated import EXPERT_BITS, Rotated
from arc.types.errors import ArcError, UsageError
from arc.types.ranks import Ranks
from arc.types.stream import CacheType
from arc.weights import hub
from arc.weights.adapter import MERGE
from arc.weights.checkpoint import Checkpoint
from flags import CUDA_GRAPHS

DEFAULT_MAX_MIXED_TOKENS = 2048


@dataclass(frozen=True, kw_only=True)
class EngineConfig(MachineConfig):
    """Every choice for one engine. It is plain data, so that other processes get it rather than resolve."""

    checkpoint: Checkpoint
    whole: ModelSpec  # the model as it is stored
    spec: ModelSpec  # what this process holds, the drafter included
    dtype: str
    dtype_reason: str
    page_size: int
    page_size_reason: str
    cache: CacheChoice
    drafting: Drafting | None
    unused_flags: tuple[str, ...]  # those that have no bearing on this model
    prefix_cache: bool
    max_seqs: int
    max_seq_len: int
    max_step_tokens: int
    max_mixed_tokens: int

    @property
    def family(self) -> Family:
        return family_of(self.checkpoint)

    @property
    def cache_type(self) -> CacheType:
        return self.cache.type

    @property
    def max_loras(self) -> int:
        """How many adapters the device holds at once."""
        return count_slots(self.options, self.checkpoint)

    @property
    def experts(self) -> Rotated | None:
        """The format of the routed experts, if they are requantised."""
        return expert_method(self.options, self.checkpoint)

    @property
    def expert_bits(self) -> int | None:
        return self.experts.bits if self.experts else None

    @property
    def expert_code(self) -> str | None:
        return self.experts.code if self.experts else None

    @property
    def quantize(self) -> str | None:
        """The value of --quantize, unless the checkpoint is in that format already."""
        rounded = QUANTIZE.get(self.options.quantize or "")
        return self.options.quantize if any(part.packing == rounded for part in self.spec.weights) else None

    @property
    def weight_formats(self) -> dict[str, int]:
        """The bytes that this rank holds in each weight format."""
        return self.spec.bytes_by_format(self.dtype, DTYPE_BYTES[self.dtype])

    @cached_property
    def fp8_activations(self) -> bool:
        return rounds_inputs(self.spec, target_context(self, self.checkpoint).fp8_activations)

    @cached_property
    def budget(self) -> Budget:
        rollback = self.drafting.rollback if self.drafting else 0
        settings = CacheSettings(self.cache_type, self.page_size, DTYPE_BYTES[self.dtype], rollback)
        return Budget(self, self.spec, settings)

    def for_rank(self, index: int) -> "EngineConfig":
        """The same choices for another rank, with its share of the model and its machine's copy of it."""
        drafting, ranks = self.drafting, structs.replace(self.ranks, index=index)
        config = replace(self, ranks=ranks, checkpoint=self.checkpoint.reopen())
        if drafting and drafting.plan.checkpoint:
            plan = replace(drafting.plan, checkpoint=drafting.plan.checkpoint.reopen())
            drafting = replace(drafting, plan=plan)
        spec = with_drafter(describe_share(config, config.checkpoint, self.whole), drafting)
        return replace(config, spec=spec, drafting=drafting)

    def obstacle(self) -> str | None:
        """Why the model is certain not to fit, in memory or on the disk that it would be downloaded to."""
        return self.memory_obstacle() or host_tier_obstacle(self.budget) or self.download_obstacle()

    def memory_obstacle(self) -> str | None:
        if obstacle := self.budget.obstacle():
            ways = ", or ".join(self._ways_to_fit())
            advice = f". It would fit with {ways}" if ways else ""
            return f"{self.options.model_id} does not fit: {obstacle}{advice}"
        return None

    def download_obstacle(self) -> str | None:
        if self.checkpoint.commit is None or self.options.dummy_weights:
            return None
        # No supported checkpoint stores a plain parameter in under two bytes.
        missing = self.whole.weight_bytes(2) - hub.cached_bytes(self.checkpoint.model_id)
        folder, free = hub.cache_space()
        if missing > free:
            return (
                f"{self.checkpoint.model_id} needs {gigabytes(missing)} more in {folder}, "
                f"where {gigabytes(free)} is free: make room, or set HF_HOME to a folder on a larger disk"
            )
        return None

    def _ways_to_fit(self) -> list[str]:
        """Advice for each format of the experts: the fewest GPUs like this one that it needs."""
        ways, ranks = [], self.ranks.count
        counts = [count for count in self.whole.rank_counts if count >= ranks] if self.gpu else [ranks]
        for bits in (self.options.expert_bits, *(n for n in EXPERT_BITS if n < (self.expert_bits or 16))):
            for count in counts:
                if size := self._weights_if_fitting(count, bits):
                    options = f"--tp {count} " if count != ranks else ""
                    options += f"--expert-bits {bits} " if bits != self.options.expert_bits else ""
                    each = f" on each of {count} such GPUs" if count > 1 else ""
                    loss = ", losing accuracy" if bits else ""
                    ways.append(f"{options}({gigabytes(size)} of weights{each}{loss})")
                    break
        return ways

    def _weights_if_fitting(self, count: int, bits: int | None) -> int | None:
        options = structs.replace(self.options, expert_bits=bits)
        gpu = structs.replace(self.gpu, visible=count) if self.gpu else None
        with suppress(ArcError):
            machine = replace(self, options=options, ranks=Ranks(0, count), gpu=gpu)
            budget = resolve_model(machine, self.checkpoint).budget
            if not (budget.obstacle() or budget.shortfall()):
                return budget.weight_bytes
        return None


def resolve(options: EngineOptions, environ: Mapping[str, str] = os.environ) -> EngineConfig:
    """Makes every choice, or refuses with a reason, before any weights are downloaded."""
    config = resolve_model(resolve_machine(options, environ), open_checkpoint(options))
    if obstacle := config.obstacle():
        raise ArcError(obstacle)
    return config


def resolve_model(machine: MachineConfig, checkpoint: Checkpoint) -> EngineConfig:
    """Makes the choices that depend on the model."""
    options, flags = machine.options, machine.flags
    whole = describe(checkpoint, flags)
    spec = describe_share(machine, checkpoint, whole)
    if (options.max_seq_len or 0) > spec.max_positions:
        raise UsageError(
            f"--max-seq-len is {options.max_seq_len}, "
            f"but {options.model_id} has only {spec.max_positions} positions"
        )
    dtype, dtype_reason = _choose_dtype(machine, checkpoint)
    drafting = choose_drafting(machine, checkpoint, spec)
    if drafting and (draft := drafting.plan.checkpoint) and draft.adapters:
        raise UsageError(f"--draft {options.draft} has an adapter, and a drafter takes none: {MERGE}")
    spec = with_drafter(spec, drafting)
    page_size, page_size_reason = choose_page_size(machine, spec)
    cache = choose_cache(machine, spec, page_size)
    rollback = drafting.rollback if drafting else 0
    budget = Budget(machine, spec, CacheSettings(cache.type, page_size, DTYPE_BYTES[dtype], rollback))
    step_tokens = budget.max_step_tokens
    if flags[CUDA_GRAPHS] and any(store.needs_length_bounds for store in budget.stores):
        raise UsageError(f"this model's cache is resized between steps, which needs {CUDA_GRAPHS.name}=0")
    if options.pa_host_memory_mb and any(store.needs_length_bounds for store in budget.stores):
        raise UsageError("this model's cache is resized between steps, which rules out --pa-host-memory-mb")
    if drafting and step_tokens <= drafting.depth:
        raise UsageError(f"--max-step-tokens must be above {drafting.depth}, to hold a token and its drafts")
    for option, tokens in (
        ("--max-step-tokens", step_tokens),
        ("--max-mixed-tokens", options.max_mixed_tokens),
    ):
        if tokens and tokens < budget.chunk_multiple:
            raise UsageError(
                f"{option} is {tokens}, but this model prefills in blocks of {budget.chunk_multiple} tokens"
            )
    if (options.max_mixed_tokens or 0) > step_tokens:
        raise UsageError(f"--max-mixed-tokens cannot exceed --max-step-tokens, which is {step_tokens}")

    unused = foreign_flags(family_of(checkpoint)) + [f for f in all_flags() if f.name in spec.unused_flags]
    for flag in unused:
        flags = flags.override(flag, flags[flag], f"{flags.state(flag).reason}; no effect on this model")
    return EngineConfig(
        **{name: getattr(machine, name) for name in MachineConfig.__dataclass_fields__ if name != "flags"},
        flags=flags,
        checkpoint=checkpoint,
        whole=whole,
        spec=spec,
        dtype=dtype,
        dtype_reason=dtype_reason,
        page_size=page_size,
        page_size_reason=page_size_reason,
        cache=cache,
        drafting=drafting,
        unused_flags=tuple(flag.name for flag in unused),
        prefix_cache=machine.paged and options.prefix_cache_n != 0,
        max_seqs=budget.max_seqs,
        max_seq_len=budget.max_seq_len,
        max_step_tokens=step_tokens,
        max_mixed_tokens=options.max_mixed_tokens or min(DEFAULT_MAX_MIXED_TOKENS, step_tokens),
    )


def _choose_dtype(machine: MachineConfig, checkpoint: Checkpoint) -> tuple[str, str]:
    if machine.options.dtype != "auto":
        return machine.options.dtype, ""
    if machine.device == "cpu":
        return "float32", "auto means float32 on the CPU"
    named = (
        each.get(key)
        for each in (checkpoint.config, checkpoint.text_config)
        for key in ("dtype", "torch_dtype")
    )
    if (stored := str(next(filter(None, named), None)).removeprefix("torch.")) in DTYPE_BYTES:
        return stored, "the checkpoint's own"
    return "bfloat16", "config.json names no type that Arc computes in"
