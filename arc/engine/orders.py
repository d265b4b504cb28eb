"""What the first rank tells the others: once how to start, and then each step."""

from typing import Literal

import msgspec
from msgspec import Struct

from arc.config.options import EngineOptions
from arc.config.resolve import EngineConfig
from arc.system.logs import logs_json
from arc.system.revision import revision
from arc.types.request import Request
from arc.types.step import Admission, PageWrite, Segment, Step
from flags import show


class Brief(Struct, frozen=True):
    revision: str
    options: EngineOptions
    # These two depend on the machine, so the first rank settles them.
    device: Literal["cpu", "cuda"]
    max_seqs: int
    flags: dict[str, str]  # every one, as requested; empty is unset
    json_logs: bool


class _Order(Struct, array_like=True):
    """A step without its requests. The others need only the tokens: they take the first rank's draws."""

    admissions: list[tuple[int, list[int], int]]
    page_writes: list[PageWrite]
    segments: list[tuple[int, int, int, bool, int, int, bool]]
    drafts: int
    ring_bounds: list[tuple[int, int]] | None


def brief(config: EngineConfig) -> bytes:
    flags = {
        state.name: "" if state.requested is None else show(state.requested) for state in config.flags.states
    }
    return msgspec.msgpack.encode(
        Brief(revision(), config.options, config.device, config.max_seqs, flags, logs_json())
    )


def encode_step(step: Step) -> bytes:
    admissions = [admission[1:] for admission in step.admissions]
    segments = [(*s[1:5], s.scored.start, s.scored.stop, s.decodes) for s in step.segments]
    return msgspec.msgpack.encode(
        _Order(admissions, step.page_writes, segments, step.drafts, step.ring_bounds)
    )


class StepDecoder:
    def __init__(self) -> None:
        self._decoder = msgspec.msgpack.Decoder(_Order)
        self._requests: dict[int, Request] = {}  # by row

    def decode(self, message: bytes) -> Step:
        order, requests = self._decoder.decode(message), self._requests
        step = Step(page_writes=order.page_writes, drafts=order.drafts, ring_bounds=order.ring_bounds)
        for row, tokens, cached in order.admissions:
            requests[row] = Request(id=str(row), prompt=tokens, max_tokens=1)
            step.admissions.append(Admission(requests[row], row, tokens, cached))
        for row, start, size, samples, first, end, decodes in order.segments:
            step.segments.append(
                Segment(requests[row], row, start, size, samples, range(first, end), decodes)
            )
        return step
