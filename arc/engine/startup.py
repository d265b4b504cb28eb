"""From a configuration to a runner and a scheduler that are ready to serve."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

import structlog
import torch
from msgspec.structs import replace

from arc.cache.manager import Cache
from arc.config.budget import DEFAULT_GPU_MEMORY_FRACTION
from arc.config.resolve import EngineConfig
from arc.distributed.world import World
from arc.engine.sizing import size_groups
from arc.models.causal_lm import CausalLM
from arc.models.loading import load_model
from arc.runner.chunk_graphs import chunk_sizes
from arc.runner.rows import Rows
from arc.runner.runner import Runner
from arc.runner.warmup import time_steps, warm_up
from arc.scheduler.depth import Depth
from arc.scheduler.group import Group
from arc.scheduler.policy import Policy
from arc.scheduler.scheduler import Scheduler
from arc.speculative.drafter import Drafter, DraftModel, MtpBlock, PromptLookup
from arc.speculative.verifier import Verifier
from arc.types.errors import ArcError
from arc.types.request import Limits
from arc.types.status import CacheStatus
from flags import CUDA_GRAPHS, PER_SEQ_ADVANCE, RAGGED_ADMISSION

log = structlog.get_logger()


@torch.inference_mode()
def start(
    config: EngineConfig, model: CausalLM | None, world: World | None
) -> tuple[Runner, Scheduler, CacheStatus]:
    """Every rank runs all of this, so that their collectives match."""
    drafting, policy = config.drafting, _policy(config)
    depth = Depth(drafting.depth if drafting else 0)
    depths = list(range(depth.most + 1)) if drafting and drafting.adaptive else sorted({0, depth.most})
    with _phase("weights"):
        with_mtp = drafting is not None and drafting.kind == "mtp"
        model = model or load_model(config, config.family, config.own_checkpoint, with_mtp)
        draft_model = load_model(config, *drafting.source) if drafting and drafting.source else None
        if world:
            world.all_reduce_min()
    with _phase("warm-up"):
        runner = _runner(config, model, draft_model, policy.scratch_tokens, depth.overshoot)
        gpu_bytes = _measure_room(config, runner, depths) if config.gpu else None
    with _phase("cache"):
        if world and gpu_bytes is not None:
            gpu_bytes = world.all_reduce_min(gpu_bytes)  # one page table serves all the ranks
        groups, max_seq_len = size_groups(config, runner.cache.windows, gpu_bytes, depth.overshoot)
        runner.cache.allocate([group.pool.total for group in groups])
    if config.flags[CUDA_GRAPHS]:
        with _phase("graphs"):
            runner.capture(depths, _chunk_sizes(config), config.page_size)
            torch.cuda.empty_cache()  # of the rehearsals
        log.info("prefill chunks that are replayed", most_tokens=max(_chunk_sizes(config), default=0))
    if drafting and drafting.adaptive:
        with _phase("timing each depth"):
            depth.step_seconds = time_steps(runner, depths)
            depth.context_seconds = _context_seconds(config, depth.step_seconds[1][0])
    if config.gpu:
        gc.freeze()  # a full collection over torch's own objects would stall many steps
    if max_seq_len < config.max_seq_len:
        log.warning("the context limit is lowered to what the cache holds", max_seq_len=max_seq_len)
    scheduler = Scheduler(policy, replace(runner.limits, max_seq_len=max_seq_len), groups, depth)
    return runner, scheduler, _capacity(config, runner.cache, groups)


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


def _runner(
    config: EngineConfig, model: CausalLM, draft_model: CausalLM | None, scratch_tokens: int, overshoot: int
) -> Runner:
    device, dtype, streams = torch.device(config.device), getattr(torch, config.dtype), config.spec.streams
    own = sum(not stream.drafter for stream in streams)

    def key_balance(layer: int) -> torch.Tensor:
        return (
            draft_model.key_balance(layer - own) if draft_model and layer >= own else model.key_balance(layer)
        )

    width = config.max_seq_len + overshoot
    cache = Cache(
        streams, key_balance, config.fit.footprint, config.max_seqs, width, scratch_tokens, dtype, device
    )
    rows, verifier = Rows(config.max_seqs, width, device, config.ranks), None
    if drafting := config.drafting:
        drafter: Drafter = PromptLookup(rows)
        if draft_model:
            drafter = DraftModel(rows, cache, drafting.lookback, draft_model)
        elif drafting.kind == "mtp":
            drafter = MtpBlock(rows, cache, drafting.lookback, model.get_submodule("mtp"))
        simulated = config.options.simulated_acceptance
        verifier = Verifier(drafter, cache, drafting.depth, config.flags[PER_SEQ_ADVANCE], simulated)
    limits = Limits(
        vocab_size=config.spec.vocab_size,
        max_seq_len=config.max_seq_len,
        eos_token_ids=config.checkpoint.eos_token_ids,
    )
    return Runner(model, cache, rows, limits, verifier)


def _policy(config: EngineConfig) -> Policy:
    packed, drafting = config.fit.footprint.packs_pages, config.drafting
    # Past the end of its first page, a chunk's queries would see a page exactly that decoding sees packed.
    page_span = config.page_size if packed else None
    return Policy(
        max_seqs=config.max_seqs,
        step_tokens=config.max_step_tokens,
        mixed_tokens=config.max_mixed_tokens,
        scratch_tokens=config.max_seq_len + config.max_step_tokens + config.max_seqs,
        ragged=config.flags[RAGGED_ADMISSION],
        eager=not config.paged,
        prefix_cache=config.prefix_cache,
        replayed_pages=int(packed),
        score_span=page_span if config.spec.shares_streams else None,  # such layers read the exact ring
        decoding_score_span=1 if config.gpu else page_span,  # only single tokens reach the decode kernels
        lookback=drafting.lookback if drafting else 0,
        lookahead=MtpBlock.lead if drafting and drafting.kind == "mtp" else 0,
    )


def _chunk_sizes(config: EngineConfig) -> list[int]:
    """Those that get graphs. Which tokens reach layers that share streams is decided on the host."""
    if not config.flags[CUDA_GRAPHS] or config.spec.shares_streams:
        return []
    weight_bytes = config.spec.weight_bytes_per_step(config.fit.itemsize)
    return chunk_sizes(weight_bytes, min(config.max_step_tokens, config.max_seq_len - 1))


def _measure_room(config: EngineConfig, runner: Runner, depths: list[int]) -> int:
    """The bytes that the cache may take, if the GPU is to stay within its share during the heaviest step."""
    working = warm_up(runner, config.max_step_tokens, config.page_size, depths, _chunk_sizes(config))
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    share = config.options.pa_memory_fraction or DEFAULT_GPU_MEMORY_FRACTION
    log.info("measured working memory", megabytes=working // 2**20)
    return int(share * total) - (total - free) - working + runner.cache.bytes


def _context_seconds(config: EngineConfig, step_seconds: float) -> tuple[float, float]:
    """An estimate: the cache is read at the rate at which a lone sequence's step reads the weights."""
    per_byte = step_seconds / config.spec.weight_bytes_per_step(config.fit.itemsize)
    seconds = [0.0, 0.0]
    for stream in config.spec.streams:
        if stream.window is None:
            seconds[stream.drafter] += per_byte * config.fit.footprint.page_bytes(stream) / config.page_size
    return seconds[0], seconds[1]


def _capacity(config: EngineConfig, cache: Cache, groups: list[Group]) -> CacheStatus:
    largest = max(groups, key=lambda group: group.pool.total)
    tokens = (largest.pool.total - largest.head_pages) * largest.page_size
    streams = config.spec.streams
    lasting = [
        stream for stream in streams if stream.window is None
    ]  # a window does not grow with the context
    status = CacheStatus(
        type=config.cache_type.name,
        paged=config.paged,
        page_size=config.page_size,
        pages_total=sum(group.pool.total for group in groups),
        pages_used=0,
        tokens=tokens,
        bytes=cache.bytes,
        bytes_per_token=cache.bytes / tokens,
        page_bytes_per_token=config.fit.page_bytes / config.page_size,
        bf16_bytes_per_token=2 * sum(stream.values_per_token for stream in lasting or streams),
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
