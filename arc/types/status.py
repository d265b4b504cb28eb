"""What an engine says about itself."""

from typing import Literal

from msgspec import Struct

from arc.models.spec import Routing
from flags import FlagState


class Counters(Struct, kw_only=True):
    """Cumulative counts. A step's share is added when its result is read, so all stand on one fence."""

    steps: int = 0
    generated_tokens: int = 0
    prompt_tokens: int = 0  # of admitted requests, each counted once
    prefill_tokens: int = 0  # computed rather than found in the prefix cache, recomputation included
    partial_chunks: int = 0  # prefill chunks that stopped short of their prompt's end
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    cancellations: int = 0

    decode_steps: int = 0  # steps in which any sequence decoded
    mixed_steps: int = 0  # those of them that also held a prefill chunk
    # Sums over decode steps: divide their differences by that of `decode_steps`.
    offered_sequences: int = 0  # ready to decode
    decoded_sequences: int = 0  # really in the step
    length_buckets: int = 0  # sets of sequences that had to take turns; 1 under ragged admission
    context_tokens: int = 0  # the lengths of the decoded sequences
    expert_reads: int = 0  # distinct experts, summed over the layers, of the decode steps that are not mixed

    draft_tokens: int = 0
    accepted_tokens: int = 0
    per_seq_steps: int = 0

    # Each shows that a mechanism ran.
    ragged_steps: int = 0  # decode steps that were planned without regard to lengths
    graph_steps: int = 0  # decode steps that were replayed
    graph_chunks: int = 0  # prefill chunks that were
    overlapped_steps: int = 0  # launched before the step ahead of them was read
    turboquant_steps: int = 0  # on TurboQuant storage, paged or eager
    eager_turboquant_steps: int = 0
    parallel_steps: int = 0  # shared by a group of ranks
    pinned_steps: int = 0  # on rings of a constant width
    ring_resizes: int = 0  # times that an unpinned ring took another width


class CacheStatus(Struct, frozen=True, kw_only=True):
    """Sizes are those of the tensors really allocated."""

    type: str
    paged: bool
    page_size: int
    pages_total: int
    pages_used: int  # held by live requests
    tokens: int  # how many the cache holds
    bytes: int  # pages with their side data, and every row's exact window
    bytes_per_token: float  # bytes / tokens
    page_bytes_per_token: float  # the pages' share, which is what a long context reads
    bf16_bytes_per_token: int
    rings: Literal["PINNED", "RESIZING"] | None = None  # None if no stream of the model is a ring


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
    weight_bytes_per_step: int  # with one token's experts
    routing: Routing | None = None
    flags: list[FlagState]
    unused_flags: tuple[str, ...] = ()  # those that have no bearing on this model
    cache: CacheStatus
    counters: Counters
    running: int
    waiting: int
    idle: bool  # no request is known and no step is in flight
