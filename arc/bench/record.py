"""The record of a benchmark run, as it is stored."""

from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from arc.bench.cells import Cell
from arc.engine.status import CacheStatus
from arc.system.textfile import replace_file
from arc.types.errors import ArcError
from flags import FlagValue

FORMAT = "arc-bench/1"

Verdict = Literal["pass", "fail", "cannot-answer"]
T = TypeVar("T")


class Percentiles(Struct, frozen=True):
    p50: float
    p90: float
    p99: float


class Result(Cell, frozen=True, kw_only=True):
    """One cell of one arm. A VOID cell keeps its counters, and has no rate, time or ratio."""

    arm: str
    verdict: Verdict = "pass"
    reason: str | None = None
    unchecked: tuple[str, ...] = ()  # the guards that had no evidence, on a server that is not an Arc

    tok_s: float | None = None  # all sequences together
    ms_per_step: float | None = None  # the median step
    tok_per_step: float | None = None  # per sequence
    prefill_tok_s: float | None = None
    requests_per_s: float | None = None
    ttft_ms: Percentiles | None = None
    itl_ms: Percentiles | None = None
    seconds: float | None = None  # the timed window
    bytes_per_step: float | None = None  # arithmetic: the weights, and every sequence's pages and state
    bandwidth_share: float | None = None
    experts_per_layer: float | None = None  # distinct ones that a step read
    uniform_experts_per_layer: float | None = None  # arithmetic: those of tokens that choose at random
    client_cpu_share: float | None = None  # of one core, taken by an HTTP load generator

    ratio: float | None = None  # this arm's tok_s over the control's
    unresolved: bool = False
    interval: tuple[float, float] | None = None  # of the ratio, at 95%
    repeats_tok_s: tuple[float, ...] = ()  # of an isolated cell

    offered_per_step: float | None = None
    running_bucket_size: float | None = None
    buckets_per_step: float | None = None
    drafts_per_step: float | None = None
    acceptance: float | None = None
    per_seq_steps: int | None = None
    peak_pages: int | None = None
    peak_tokens: int | None = None  # held by a decode cell's sequences at the end of its window
    engaged: tuple[str, ...] = ()  # the mechanisms that the counters show
    counters: dict[str, int] = msgspec.field(default_factory=dict)  # those that moved within the timed window
    tokens_digest: str | None = None  # of every generated token, if every request finished

    @property
    def cell(self) -> Cell:
        return Cell(**{field: getattr(self, field) for field in Cell.__struct_fields__})

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"


class ArmRecord(Struct, frozen=True, kw_only=True):
    """What an arm's engine said of itself. An arm whose engine never started has no entry."""

    name: str
    declared: str
    same_as_control: bool  # a declared A/A run
    revision: str
    model: str
    device: str
    dummy_weights: bool
    simulated_acceptance: float | None = None
    startup_seconds: float | None  # from the start of its process to ready; None for --url
    cache: CacheStatus | None  # None for a server that is not an Arc
    flags: dict[str, FlagValue]  # effective
    settings: dict[str, str]  # all that can set two arms apart, other than what counters show

    @property
    def foreign(self) -> bool:
        return self.cache is None


class Bandwidth(Struct, frozen=True):
    bytes_per_second: float
    source: str


class FlipOutcome(Struct, frozen=True, kw_only=True):
    flag: str
    passed: bool
    reason: str


class Record(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    model: str
    gpu: str | None
    revision: str
    command: str
    date: str
    cpu: str
    dummy_weights: bool
    complete: bool  # False if the run was interrupted
    foreign_processes: str
    bandwidth: Bandwidth | None = None
    control: str
    flip: FlipOutcome | None = None
    arms: list[ArmRecord]
    cells: list[Result]

    @property
    def hardware(self) -> str:
        return self.gpu or self.cpu


class _Header(Struct):
    format: str | int | None = None


def encode(record: Record) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n"


def save(record: Record, path: Path) -> None:
    """Writes the record atomically: a kill at any moment leaves either the previous one or this."""
    replace_file(path, encode(record))


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError) as error:
        raise ArcError(f"cannot read {path}: {error}") from None


def format_of(path: Path) -> str | int | None:
    return read_json(path, _Header).format


def load(path: Path) -> Record:
    if (found := format_of(path)) != FORMAT:
        raise ArcError(f"{path} has the format {found!r}; this Arc reads benchmark records of {FORMAT!r}")
    return read_json(path, Record)
