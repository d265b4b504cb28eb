"""One task on one engine per cache type, with the weights loaded once."""

from collections.abc import Iterator, Sequence

import structlog
from msgspec.structs import replace

from arc.cache.stores import CACHE_TYPES
from arc.config.announce import announce
from arc.config.machine import resolve_machine
from arc.config.options import CACHE_SIZES, EngineOptions
from arc.config.resolve import EngineConfig, resolve_model
from arc.engine.engine import Engine
from arc.eval.gsm8k import Gsm8kTask
from arc.eval.record import Result
from arc.eval.repeatability import RepeatabilityTask
from arc.eval.text import TextTask
from arc.system.progress import progress_bar
from arc.types.errors import UsageError

Task = TextTask | Gsm8kTask  # prepared once; the first engine that it measures is its reference

REFERENCE = "auto"
# Enough to keep a GPU busy with scoring, and small enough to fit beside a model that nearly fills it.
SCORING_CACHE_TOKENS = 16384

log = structlog.get_logger()


def plan(base: EngineConfig, task: Task, cache_types: Sequence[str] | None) -> list[EngineConfig]:
    """Resolves the reference, then each cache type; with none named, every type that can hold this model."""
    options = _sized(base, task)
    configs = []
    for name in dict.fromkeys([REFERENCE, *(cache_types or CACHE_TYPES)]):
        try:
            machine = resolve_machine(replace(options, pa_cache_type=name))
            configs.append(resolve_model(machine, base.checkpoint))
        except UsageError as error:
            if cache_types or name == REFERENCE:
                raise
            log.warning(f"leaving out {name}", reason=str(error))
    return configs


def _sized(base: EngineConfig, task: Task) -> EngineOptions:
    """The user's options, with a cache no larger than the task needs unless they gave its size."""
    options = replace(base.options, max_seq_len=task.longest, max_seqs=min(base.max_seqs, task.requests))
    if task.generates or any(getattr(options, size) is not None for size in CACHE_SIZES):
        return options
    sequences = base.options.max_seqs or min(max(1, SCORING_CACHE_TOKENS // task.longest), base.max_seqs)
    sequences = min(sequences, task.requests)
    return replace(
        options, max_seqs=sequences, pa_context_len=sequences * (task.longest + 2 * base.page_size)
    )


def evaluate(configs: Sequence[EngineConfig], task: Task) -> Iterator[Result]:
    """Measures the task on an engine for each configuration in turn."""
    announce(configs[0])
    model = None
    for config in configs:
        result = Result(cache_type=config.cache_type.name)
        log.info("evaluating", cache_type=result.cache_type, reference=config is configs[0])
        engine = Engine(config, model=model)
        model = engine.model
        try:
            with progress_bar(result.cache_type, task.requests) as progress:
                task.measure(engine, result, progress)
            result.turboquant_steps = engine.status().counters.turboquant_steps
        finally:
            engine.close()
        yield result


def repeat(configs: Sequence[EngineConfig], task: RepeatabilityTask) -> Iterator[Result]:
    """Measures the repeatability of each configuration in turn."""
    announce(configs[0])
    for config in configs:
        yield Result(cache_type=config.cache_type.name, repeatability=list(task.measure(config)))
