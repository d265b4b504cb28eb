"""From a configuration to a runner and a scheduler that are ready to serve."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import structlog
import torch
from msgspec.structs import replace

from arc.cache.host import HostMemory
from arc.cache.manager import Cache
from arc.config.budget import page_bytes
from arc.config.host_tier import HostSizes, size_host_tier
from arc.config.resolve import EngineConfig
from arc.distributed.world import World
from arc.engine.build import load_model
from arc.engine.drafter_weights import load_drafter
from arc.engine.status import CacheStatus
from arc.kernels.compiling import compiling_after, hashing_compiler
from arc.models.adapters import check_applied
from arc.models.causal_lm import CausalLM
from arc.plugins.discovery import all_drafters
from arc.runner.graphs import buckets, mixed_shapes
from arc.runner.inputs import SIZE_STEP, Shape, padded_sizes
from arc.runner.passes import Depths, Passes
from arc.runner.rows import Rows
from arc.runner.runner import Runner
from arc.runner.warmup import compare_with_cublas, dry_run, heaviest, time_steps, warm_up
from arc.scheduler.depth import Depth
from arc.scheduler.group import CacheGroup
from arc.scheduler.host_tier import HostTier
from arc.scheduler.pages import ContiguousPool, PagePool
from arc.scheduler.policy import Policy
from arc.scheduler.scheduler import Scheduler
from arc.scheduler.snapshots import Snapshots
from arc.speculative.drafter import Drafter, DraftPlan
from arc.speculative.verifier import Verifier, simulated_agreement
from arc.types.errors import ArcError
from arc.types.request import Limits
from flags import CUDA_GRAPHS, PER_SEQ_ADVANCE, RAGGED_ADMISSION

log = structlog.get_logger()


@torch.inference_mode()
def start(
    config: EngineConfig, model: CausalLM | None, world: World | None
) -> tuple[Runner, Scheduler, CacheStatus]:
    """Loads, warms up, sizes the cache and captures graphs. Every rank does, so their collectives match."""
    drafting, budget, policy = config.drafting, config.budget, _policy(config)
    depth = Depth(drafting.depth, one_pass=bool(drafting.plan.block)) if drafting else Depth()
    depths = _depths(config, depth)
    shapes = _graph_shapes(config, policy, depths)
    graph_tokens = shapes[-1].bounds.tokens if shapes else 0
    with _phase("weights"), hashing_compiler() if config.gpu else nullcontext():
        model, drafter = model or load_model(config), None
        if drafting:
            drafter = all_drafters()[drafting.drafter](drafting.plan, model, partial(load_drafter, config))
        if world:
            world.all_reduce_min()
    with _phase("warm-up"):
        runner = _runner(config, model, drafter, depth.overshoot)
        room = _measure_room(config, runner, depths, graph_tokens) if config.gpu else budget.cache_room()
    with _phase("cache"):
        if world:
            room = world.all_reduce_min(room)  # one set of block tables serves all the ranks
        pages, max_seq_len = budget.size_cache(room, depth.overshoot)
        totals = [budget.group_pages(pages, window) for window in runner.cache.windows]
        runner.cache.allocate(totals, snapshots := budget.snapshots(pages))
    if model.adapter_pool:
        runner.passes.rehearse(0)
        check_applied(model)
    host = None
    if host_sizes := size_host_tier(budget, pages):
        with _phase("host tier"):
            runner.host = _host_memory(runner, host_sizes, depth.most)
            host = HostTier([*totals, snapshots, config.max_seqs], host_sizes.slots)
    pool = PagePool if config.paged else ContiguousPool
    pools = host.pools if host else [*map(pool, totals), PagePool(snapshots)]
    groups = [
        CacheGroup(pools[number], config.page_size, window, budget.head_pages)
        for number, window in enumerate(runner.cache.windows)
    ]
    if config.flags[CUDA_GRAPHS]:
        with _phase("graphs"):
            runner.passes.capture(depths, shapes)
            torch.cuda.empty_cache()  # of the rehearsals
        log.info("steps with chunks that are replayed", most_tokens=graph_tokens)
    if drafting and drafting.adaptive:
        with _phase("timing each depth"):
            depth.step_seconds = time_steps(runner, depths)
            depth.context_seconds = _context_seconds(config, depth.step_seconds[1][0])
    if config.gpu:
        gc.freeze()  # a full collection over torch's own objects would stall many steps
    if max_seq_len < config.max_seq_len:
        log.warning("the context limit is lowered to what the cache holds", max_seq_len=max_seq_len)
    limits = replace(runner.limits, max_seq_len=max_seq_len)
    saved = Snapshots(pools[len(groups)]) if snapshots else None
    status = _capacity(config, runner.cache, groups, snapshots)
    if host_sizes and runner.host:
        status = _with_host_tier(status, host_sizes, runner.host)
    return runner, Scheduler(policy, limits, groups, depth, saved, host), status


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


def _runner(config: EngineConfig, model: CausalLM, drafter: Drafter | None, overshoot: int) -> Runner:
    device, dtype, streams = torch.device(config.device), getattr(torch, config.dtype), config.spec.streams
    own = sum(not stream.drafter for stream in streams)

    def key_balance(layer: int) -> torch.Tensor:
        return drafter.key_balance(layer, own) if drafter and layer >= own else model.key_balance(layer)

    width, settings = config.max_seq_len + overshoot, config.budget.settings
    cache = Cache(
        streams, key_balance, settings, config.max_seqs, width, config.budget.scratch_tokens, dtype, device
    )
    rows, verifier = Rows(config.max_seqs, width, device, config.ranks), None
    if drafter and config.drafting:
        drafter.attach(rows, cache)
        rate = config.options.simulated_acceptance
        agrees = torch.eq if rate is None else simulated_agreement(rate)
        verifier = Verifier(drafter, config.drafting.depth, config.flags[PER_SEQ_ADVANCE], agrees)
    limits = Limits(
        vocab_size=config.spec.vocab_size,
        max_seq_len=config.max_seq_len,
        eos_token_ids=config.checkpoint.eos_token_ids,
        adapters={adapter.name: adapter.digest for adapter in config.checkpoint.adapters},
    )
    return Runner(Passes(model, cache, rows, verifier), limits)


def _host_memory(runner: Runner, sizes: HostSizes, depth: int) -> HostMemory:
    if not sizes.tokens:
        raise ArcError("--pa-host-memory-mb is too small to hold a page of this model's cache")
    views = runner.cache.views()
    if runner.verifier:
        # A drafter may size what it keeps by its first pass.
        runner.passes.rehearse(depth)
        views[-1] += runner.verifier.drafter.row_views()
    return HostMemory(views, sizes.slots, runner.device)


def _policy(config: EngineConfig) -> Policy:
    stores, drafts = config.budget.stores, config.drafting.plan if config.drafting else DraftPlan()
    ring_readers = config.spec.shares_streams and any(store.exact_window for store in stores)
    return Policy(
        max_seqs=config.max_seqs,
        step_tokens=config.max_step_tokens,
        mixed_tokens=config.max_mixed_tokens,
        padded_to=SIZE_STEP if config.gpu else 1,
        scratch_tokens=config.budget.context_tokens,
        adapter_slots=config.max_loras,
        ragged=config.flags[RAGGED_ADMISSION],
        eager=not config.paged,
        prefix_cache=config.prefix_cache,
        resume_multiple=math.lcm(*(store.resume_multiple for store in stores)),
        chunk_multiple=config.budget.chunk_multiple,
        length_bounds=any(store.needs_length_bounds for store in stores),
        score_span=config.page_size if ring_readers else None,
        lookback=drafts.lookback,
        lookahead=drafts.lookahead,
    )


def _depths(config: EngineConfig, depth: Depth) -> Depths:
    """The numbers of drafts that steps of each size may have."""
    sizes = buckets(config.max_seqs)
    if config.drafting and config.drafting.adaptive:
        return {size: depth.choices(size) for size in sizes}
    return dict.fromkeys(sizes, sorted({0, depth.most}))


def _graph_shapes(config: EngineConfig, policy: Policy, depths: Depths) -> list[Shape]:
    """The shapes of steps with chunks to capture as CUDA graphs."""
    if not config.flags[CUDA_GRAPHS]:
        return []
    weight_bytes = config.spec.weight_bytes_per_step(config.budget.settings.itemsize)
    rows, drafts = heaviest(depths)
    generated = rows * (1 + drafts) + config.page_size  # and one row's replay
    return mixed_shapes(
        weight_bytes, policy.step_tokens, generated, policy.scratch_tokens, config.spec.shares_streams
    )


def _measure_room(config: EngineConfig, runner: Runner, depths: Depths, graph_tokens: int) -> int:
    """The bytes that the cache may take, if the GPU is to stay within its share during the heaviest step."""
    decoding = [size * (1 + drafts) for size, choices in depths.items() for drafts in choices]
    sizes = sorted({*decoding, *padded_sizes(config.max_step_tokens + max(decoding))})
    drafter_networks = runner.verifier.drafter.networks() if runner.verifier else []
    with compiling_after(partial(dry_run, runner, config.max_step_tokens, depths)):
        for network in (runner.model, *drafter_networks):
            compare_with_cublas(network, sizes, getattr(torch, config.dtype))
        working = warm_up(runner, config.max_step_tokens, depths, graph_tokens)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    log.info("measured working memory", megabytes=working // 2**20)
    return config.budget.cache_room(total - free - runner.cache.bytes + working, total)


def _context_seconds(config: EngineConfig, step_seconds: float) -> tuple[float, float]:
    """Estimates `Depth.context_seconds`: the cache is read as fast as a lone sequence reads the weights."""
    per_byte = step_seconds / config.spec.weight_bytes_per_step(config.budget.settings.itemsize)
    seconds = [0.0, 0.0]
    for store in config.budget.stores:
        if store.stream.window is None:
            seconds[store.stream.drafter] += per_byte * page_bytes([store]) / config.page_size
    return seconds[0], seconds[1]


def _capacity(config: EngineConfig, cache: Cache, groups: list[CacheGroup], snapshots: int) -> CacheStatus:
    """Logs and returns what the cache really holds."""
    largest = max(groups, key=lambda group: group.pool.total)
    tokens = (largest.pool.total - largest.head_pages) * largest.page_size
    streams = config.spec.streams
    lasting = [stream for stream in streams if stream.window is None]  # a window does not grow
    ring = next((stream.ring for stream in streams if stream.ring), None)
    size = cache.bytes + config.budget.scratch_bytes
    status = CacheStatus(
        type=config.cache_type.name,
        paged=config.paged,
        page_size=config.page_size,
        pages_total=sum(group.pool.total for group in groups),
        pages_used=0,
        tokens=tokens,
        bytes=size,
        bytes_per_token=size / tokens,
        page_bytes_per_token=config.budget.page_bytes / config.page_size,
        bf16_bytes_per_token=2 * sum(stream.values_per_token for stream in lasting or streams),
        rings=("PINNED" if ring.pinned else "RESIZING") if ring else None,
        state_bytes=config.budget.state_bytes,
        snapshots=snapshots,
    )
    log.info(
        "cache capacity",
        type=status.type,
        tokens=tokens,
        megabytes=round(status.bytes / 2**20),
        bytes_per_token=round(status.bytes_per_token),
        ratio_to_bf16=round(status.bf16_bytes_per_token / status.bytes_per_token, 2),
        **{"rings": status.rings} if status.rings else {},
        **{"snapshots": snapshots} if status.state_bytes else {},
    )
    return status


def _with_host_tier(status: CacheStatus, sizes: HostSizes, memory: HostMemory) -> CacheStatus:
    """Logs and adds what the host tier holds."""
    size = memory.memory.nbytes
    log.info("host tier", tokens=sizes.tokens, megabytes=round(size / 2**20), swapped_rows=sizes.slots[-1])
    if sizes.tokens <= status.tokens:
        log.warning("the host tier keeps copies of the cache's pages, so one that is no larger adds few hits")
    return replace(status, host_tokens=sizes.tokens, host_bytes=size, host_pages_total=sum(sizes.slots[:-2]))
