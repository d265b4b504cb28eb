"""What an engine says about itself."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from arc.models.spec import Routing
from arc.system.revision import revision
from flags import FlagState

if TYPE_CHECKING:
    from arc.config.resolve import EngineConfig


class Counters(dict[str, int]):
    """Cumulative counts by name, which are attributes too. Plugins add theirs to the engine's, listed here.

    A step's share is added when its result is read, so all describe the same moment.
    """

    __slots__ = ()

    steps: int
    generated_tokens: int
    prompt_tokens: int  # of admitted requests, each counted once
    prefill_tokens: int  # computed rather than found in the prefix cache, recomputation included
    partial_chunks: int  # prefill chunks that stopped short of their prompt's end
    prefix_query_tokens: int
    prefix_hit_tokens: int  # from either tier
    host_hit_tokens: int  # those of them that only the host tier could give
    host_stored_tokens: int  # copied to the host tier, in whole pages
    saved_snapshots: int  # of recurrent state, for prefix hits
    preemptions: int
    swaps: int  # those of them that kept their work in the host tier
    cancellations: int
    nonfinite_logits: int  # requests that failed for them

    decode_steps: int  # steps in which any sequence decoded
    mixed_steps: int  # those of them that also held a prefill chunk
    # Sums over decode steps: divide their differences by that of `decode_steps`.
    offered_sequences: int  # ready to decode
    decoded_sequences: int  # really in the step
    length_buckets: int  # sets of sequences that had to take turns; 1 under ragged admission
    context_tokens: int  # the lengths of the decoded sequences
    expert_reads: int  # distinct experts, summed over the layers, of the decode steps that are not mixed

    draft_tokens: int
    accepted_tokens: int
    per_seq_steps: int
    forced_tokens: int  # the only ones that a grammar allowed, and so added without a draw
    late_masks: int  # draws that were put off, since their grammar's mask had not come

    lora_tokens: int  # fed with an adapter
    lora_loads: int  # copies of an adapter into a slot

    # Each shows that a mechanism ran.
    ragged_steps: int  # decode steps that were planned without regard to lengths
    graph_steps: int  # decode steps that were replayed
    graph_chunks: int  # prefill chunks that were
    overlapped_steps: int  # launched before the step ahead of them was read
    turboquant_steps: int  # on TurboQuant storage, paged or eager
    eager_turboquant_steps: int
    parallel_steps: int  # shared by a group of ranks
    ring_resizes: int  # times that an unpinned ring took another width

    def __init__(self, counts: Mapping[str, int] = {}) -> None:
        super().__init__(dict.fromkeys(Counters.__annotations__, 0), **counts)

    def __getattr__(self, name: str) -> int:
        if name not in self:
            raise AttributeError(f"there is no counter {name}")
        return self[name]

    def since(self, before: "Counters") -> "Counters":
        return Counters({name: count - before.get(name, 0) for name, count in self.items()})


class CacheStatus(Struct, frozen=True, kw_only=True):
    """The cache in use. Sizes are those of the tensors really allocated."""

    type: str
    paged: bool
    page_size: int
    pages_total: int
    pages_used: int  # held by live requests
    tokens: int  # how many the cache holds
    bytes: int  # pages with their side data, the rows' windows and states, snapshots, and prefill's scratch
    bytes_per_token: float  # bytes / tokens
    page_bytes_per_token: float  # the pages' share, which is what a long context reads
    bf16_bytes_per_token: int
    rings: Literal["PINNED", "RESIZING"] | None = None  # None if no stream of the model is a ring
    state_bytes: int = 0  # one sequence's recurrent state, which each step reads and writes
    snapshots: int = 0  # how many copies of it the prefix cache can keep
    host_tokens: int = 0  # how many the host tier holds
    host_bytes: int = 0
    host_pages_total: int = 0
    host_pages_used: int = 0  # by indexed pages, and by swapped-out sequences


class Status(Struct, frozen=True, kw_only=True):
    """The body of `GET /v1/arc/status`, read between two steps."""

    revision: str
    model: str
    dummy_weights: bool
    simulated_acceptance: float | None = None
    device: str  # "cpu", or the GPU's name
    dtype: str
    max_seqs: int
    tp: int = 1  # the weights, the routing and the cache are those of the first rank
    expert_bits: int | None = None
    expert_code: str | None = None
    quantize: str | None = None
    fp8_activations: bool = False
    weight_bytes_per_step: int  # with one token's experts
    routing: Routing | None = None
    flags: list[FlagState]
    unused_flags: tuple[str, ...] = ()  # those that have no bearing on this model
    cache: CacheStatus
    counters: Counters
    running: int
    waiting: int
    idle: bool  # no request is known, and no step or copy is in flight


def first_status(config: "EngineConfig", cache: CacheStatus) -> Status:
    """The status of an engine that has served nothing."""
    return Status(
        revision=revision(),
        model=config.options.model_id,
        dummy_weights=config.options.dummy_weights,
        simulated_acceptance=config.options.simulated_acceptance if config.drafting else None,
        device=config.gpu.name if config.gpu else "cpu",
        dtype=config.dtype,
        max_seqs=config.max_seqs,
        tp=config.ranks.count,
        expert_bits=config.expert_bits,
        expert_code=config.expert_code,
        quantize=config.quantize,
        fp8_activations=config.fp8_activations,
        routing=config.spec.routing,
        weight_bytes_per_step=config.spec.weight_bytes_per_step(config.budget.settings.itemsize),
        flags=list(config.flags.states),
        unused_flags=config.unused_flags,
        cache=cache,
        counters=Counters(),
        running=0,
        waiting=0,
        idle=True,
    )
