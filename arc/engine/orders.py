"""What the first rank tells the others: once how to start, and then each step."""

from typing import Literal

from msgspec import Struct

from arc.config.resolve import EngineConfig
from arc.types.request import Request
from arc.types.step import AdapterLoad, Admission, PageWrite, Segment, Snapshot, Step, TokenWrite, Transfer


class Brief(Struct, frozen=True):
    revision: str
    config: EngineConfig
    json_logs: bool


class _Admission(Struct, array_like=True):
    row: int
    tokens: list[int]
    cached: int
    prefill_end: int
    adapter_slot: int


class _Segment(Struct, array_like=True):
    row: int
    start: int
    size: int
    samples: bool
    scored: tuple[int, int]
    kind: Literal["prefill", "decode", "replay"]


class Order(Struct, array_like=True):
    """A step without its requests. The others need only the tokens: they take the first rank's draws."""

    admissions: list[_Admission]
    page_writes: list[PageWrite]
    segments: list[_Segment]
    drafts: int
    length_bounds: list[tuple[int, int]]
    restores: list[Snapshot]
    saves: list[Snapshot]
    transfer: Transfer | None
    transfers_done: int
    token_writes: list[TokenWrite]
    adapter_loads: list[AdapterLoad]

    @classmethod
    def of(cls, step: Step) -> "Order":
        admissions = [
            _Admission(a.row, a.tokens, a.cached, a.prefill_end, a.adapter_slot) for a in step.admissions
        ]
        segments = [
            _Segment(s.row, s.start, s.size, s.samples, (s.scored.start, s.scored.stop), s.kind)
            for s in step.segments
        ]
        return cls(
            admissions,
            step.page_writes,
            segments,
            step.drafts,
            step.length_bounds,
            step.restores,
            step.saves,
            step.transfer,
            step.transfers_done,
            step.token_writes,
            step.adapter_loads,
        )

    def step(self, requests: dict[int, Request]) -> Step:
        """Rebuilds the step. `requests` stand in for each row's own, and are kept from order to order."""
        step = Step(page_writes=self.page_writes, drafts=self.drafts, length_bounds=self.length_bounds)
        step.restores, step.saves, step.token_writes = self.restores, self.saves, self.token_writes
        step.transfer, step.transfers_done = self.transfer, self.transfers_done
        step.adapter_loads = self.adapter_loads
        for new in self.admissions:
            request = requests[new.row] = Request(id=str(new.row), prompt=new.tokens, max_tokens=1)
            step.admissions.append(
                Admission(request, new.row, new.tokens, new.cached, new.prefill_end, new.adapter_slot)
            )
        for each in self.segments:
            request, scored = requests[each.row], range(*each.scored)
            segment = Segment(request, each.row, each.start, each.size, each.samples, scored, each.kind)
            step.segments.append(segment)
        return step
