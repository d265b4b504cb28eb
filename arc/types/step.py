"""One step of the engine: what the scheduler asks of the device, and what comes back."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from arc.types.request import Logprob, Request

NOT_FINITE = 1 << 30  # is drawn in place of a token from logits that are not finite


class Admission(NamedTuple):
    """A request takes a row. Its first `cached` tokens are already in the pages that it was given."""

    request: Request
    row: int
    tokens: list[int]
    cached: int
    prefill_end: int  # the tokens from here on count as generated
    adapter_slot: int = 0


class AdapterLoad(NamedTuple):
    slot: int
    name: str


class PageWrite(NamedTuple):
    group: int
    row: int
    column: int
    page: int


class TokenWrite(NamedTuple):
    """Generated tokens that the host has, and their row lacks."""

    row: int
    position: int
    tokens: list[int]


class Snapshot(NamedTuple):
    """A row's state after so many tokens, and its slot in the pool of snapshots."""

    row: int
    position: int
    slot: int


class Copy(NamedTuple):
    """A page on the device, and its slot in host memory."""

    kind: int  # a cache group; after the last come the snapshots, and then the rows
    page: int
    slot: int


@dataclass
class Transfer:
    """The copies that follow one step: first to host memory, then from it."""

    number: int
    stores: list[Copy] = field(default_factory=list)
    loads: list[Copy] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.stores or self.loads)


class Segment(NamedTuple):
    """A row's share of a step."""

    request: Request
    row: int
    start: int  # while decoding with drafts, only a lower bound
    size: int
    samples: bool  # it ends at the sequence's last token, so the next one is drawn
    scored: range = range(0)  # the positions whose logits score the prompt's next token
    # A chunk of the prompt; the next token and the step's drafts, at the length that the device knows; or
    # generated tokens that a preemption lost or a grammar forced, which get the arithmetic of decoding.
    kind: Literal["prefill", "decode", "replay"] = "prefill"

    @property
    def end(self) -> int:
        return self.start + self.size

    @property
    def needs_mask(self) -> bool:
        return self.samples and self.request.grammar is not None


@dataclass
class Step:
    admissions: list[Admission] = field(default_factory=list)
    page_writes: list[PageWrite] = field(default_factory=list)
    token_writes: list[TokenWrite] = field(default_factory=list)  # ahead of the admissions
    adapter_loads: list[AdapterLoad] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    restores: list[Snapshot] = field(default_factory=list)  # for admitted rows, before anything is saved
    saves: list[Snapshot] = field(default_factory=list)  # taken as the step's chunks pass their positions
    transfer: Transfer | None = None
    transfers_done: int = 0  # the step may use the pages of the transfers up to this number
    drafts: int = 0  # for each segment that decodes
    forced: dict[str, list[int]] = field(default_factory=dict)  # by request: tokens that follow its draw
    # If a store needs them: the least and the most that each row's length may be before and after the step.
    length_bounds: list[tuple[int, int]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # added to the engine's counters when it is read


class StepResult(NamedTuple):
    """By request id."""

    tokens: dict[str, list[int]]
    logprobs: dict[str, list[Logprob]]  # may go on past the tokens, for rejected drafts
    prompt_logprobs: dict[str, list[Logprob]]
    expert_reads: int = 0  # distinct experts, summed over the layers
    # If the drafter has a confidence: the decoding rows, and then how many it expected to keep each draft.
    survivors: tuple[float, ...] = ()
