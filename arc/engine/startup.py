"""From a configuration to a runner and a scheduler that are ready to serve."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

import structlog
import torch
from msgspec.structs import replace

from arc.cache.cache import Cache
from arc.engine.config import DEFAULT_GPU_MEMORY_FRACTION, EngineConfig
from arc.engine.sizing import size_groups
from arc.layers.model import CausalLM
from arc.runner.graphs import Graphs
from arc.runner.rows import Rows
from arc.runner.runner import Runner
from arc.runner.warmup import warm_up
from arc.scheduler.group import Group
from arc.scheduler.scheduler import Policy, Scheduler
from arc.types.errors import ArcError
from arc.types.footprint import Footprint
from arc.types.request import Limits
from arc.types.status import CacheStatus
from arc.weights.load import fill_dummy, load_weights
from flags import CUDA_GRAPHS, RAGGED_ADMISSION

log = structlog.get_logger()


@torch.inference_mode()
def start(config: EngineConfig, model: CausalLM | None) -> tuple[Runner, Scheduler, CacheStatus]:
    device, dtype = torch.device(config.device), getattr(torch, config.dtype)
    footprint = config.fit.footprint
    policy = _policy(config, footprint)
    limits = Limits(
        vocab_size=config.spec.vocab_size,
        max_seq_len=config.max_seq_len,
        eos_token_ids=config.checkpoint.eos_token_ids,
    )
    with _phase("weights"):
        model = model or _load_model(config)
    with _phase("warm-up"):
        cache = Cache(
            config.spec.streams, model.key_balance, footprint, config.max_seqs,
            config.max_seq_len, policy.scratch_tokens, dtype, device,
        )  # fmt: skip
        runner = Runner(model, cache, Rows(config.max_seqs, config.max_seq_len, device), limits)
        gpu_bytes = _measure_room(config, runner) if config.gpu else None
    with _phase("cache"):
        groups, max_seq_len = size_groups(config, cache.windows, gpu_bytes)
        cache.allocate([group.pool.total for group in groups])
    if config.flags[CUDA_GRAPHS]:
        with _phase("graphs"):
            runner.graphs = Graphs(runner.forward, config.max_seqs, runner.rows.padding, device)
    if config.gpu:
        gc.freeze()  # a full collection over torch's own objects would stall many steps
    if max_seq_len < config.max_seq_len:
        log.warning("the context limit is lowered to what the cache holds", max_seq_len=max_seq_len)
    scheduler = Scheduler(policy, replace(limits, max_seq_len=max_seq_len), groups)
    return runner, scheduler, _capacity(config, cache, groups)


@contextmanager
def _phase(name: str) -> Iterator[None]:
    began = time.monotonic()
    try:
        yield
    except torch.OutOfMemoryError:
        raise ArcError(
            f"the GPU ran out of memory during start-up ({name}): ask for a smaller cache, "
            "lower --max-seqs, --max-step-tokens or --max-seq-len, or free the GPU"
        ) from None
    log.info("start-up", phase=name, seconds=round(time.monotonic() - began, 2))


def _load_model(config: EngineConfig) -> CausalLM:
    # As a default, not a cast, so that a parameter that names its own type keeps it.
    usual = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, config.dtype))
    try:
        with torch.device("meta"):
            model = config.family.build(config.checkpoint.config)
    finally:
        torch.set_default_dtype(usual)
    model.to_empty(device=config.device).requires_grad_(False)
    if config.options.dummy_weights:
        fill_dummy(model.checkpoint_tensors(), config.options.seed or 0)
        model.finish_dummy()
    else:
        load_weights(config.checkpoint, model.checkpoint_tensors(), model.ignores, model.conversions)
    return model


def _policy(config: EngineConfig, footprint: Footprint) -> Policy:
    packed = footprint.packs_pages
    # On a GPU only single tokens reach the decode kernels. The references agree with each other, as long
    # as a chunk does not cross into a page whose queries would see one more page packed.
    score_span = 1 if config.gpu else footprint.page_size if packed else None
    return Policy(
        max_seqs=config.max_seqs,
        step_tokens=config.max_step_tokens,
        scratch_tokens=config.max_seq_len + config.max_step_tokens + config.max_seqs,
        prefix_cache=config.prefix_cache,
        replayed_pages=int(packed),
        score_span=score_span,
        ragged=config.flags[RAGGED_ADMISSION],
        eager=not config.paged,
    )


def _measure_room(config: EngineConfig, runner: Runner) -> int:
    """The bytes that the cache may take, if the GPU is to stay within its share during the heaviest step."""
    working = warm_up(runner, config.max_seqs, config.max_step_tokens, config.page_size)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    share = config.options.pa_memory_fraction or DEFAULT_GPU_MEMORY_FRACTION
    log.info("measured working memory", megabytes=working // 2**20)
    return int(share * total) - (total - free) - working + runner.cache.bytes


def _capacity(config: EngineConfig, cache: Cache, groups: list[Group]) -> CacheStatus:
    largest = max(groups, key=lambda group: group.pool.total)
    slots = largest.pool.total * largest.page_size
    tokens = slots - largest.head_pages * largest.page_size
    status = CacheStatus(
        type=config.cache_type.name,
        paged=config.paged,
        page_size=config.page_size,
        pages_total=sum(group.pool.total for group in groups),
        pages_used=0,
        tokens=tokens,
        bytes=cache.bytes,
        bytes_per_token=cache.bytes / tokens,
        page_bytes_per_token=cache.page_bytes / slots,
        bf16_bytes_per_token=2 * sum(stream.values_per_token for stream in config.spec.streams),
        rings=("PINNED" if config.pinned else "RESIZING") if cache.rings else None,
    )
    log.info(
        "cache capacity",
        type=status.type,
        tokens=tokens,
        megabytes=round(status.bytes / 2**20),
        bytes_per_token=round(status.bytes_per_token),
        ratio_to_bf16=round(status.bf16_bytes_per_token / status.bytes_per_token, 2),
        **{"rings": status.rings} if status.rings else {},
    )
    return status
