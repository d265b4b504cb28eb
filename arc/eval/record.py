"""What `arc eval --json` writes, and the table that it prints."""

import math
import statistics
from collections.abc import Iterable

from msgspec import Struct

from arc.config.resolve import EngineConfig
from arc.system.cpu import cpu_name
from arc.system.revision import revision
from flags import FlagState

FORMAT = "arc-eval/1"
Method = dict[str, int | str]  # what a task read, and how much of it


class Estimate(Struct, frozen=True):
    """A mean with its standard error."""

    mean: float
    error: float | None  # None for a single sample

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Estimate":
        """Averages independent samples: whole windows or trials, never the tokens within one."""
        values = [float(sample) for sample in samples]
        error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        return cls(statistics.fmean(values), error)

    def show(self, digits: int, scale: float = 1, sign: str = "") -> str:
        error = "" if self.error is None else f" +- {self.error * scale:.{digits}f}"
        return f"{self.mean * scale:{sign}.{digits}f}{error}"


class Divergence(Struct, frozen=True, kw_only=True):
    kl: Estimate  # KL(reference || candidate), in nats per token
    top1: Estimate  # the share of positions at which both favour the same token
    perplexity: float
    perplexity_change: Estimate  # as a fraction of the reference's
    kl_per_window: list[float]


class Recall(Struct, frozen=True, kw_only=True):
    loss: Estimate  # nats per scored token
    exact: Estimate  # the share of trials in which greedy decoding gives every scored token
    loss_per_trial: list[float]


class Accuracy(Struct, frozen=True, kw_only=True):
    accuracy: Estimate
    change: Estimate  # against the reference, problem by problem
    cut_short: int  # answers that reached the token limit
    correct: str  # a 1 or a 0 for each problem


class Repetition(Struct, frozen=True):
    """One way of running the requests again."""

    way: str
    answers: int
    differing: int
    largest_gap: float  # of a logprob, before the tokens part
    counter: str  # which shows that this way really was another
    count: int


class Result(Struct, kw_only=True):
    """One cache type. A test that was not run is null."""

    cache_type: str
    turboquant_steps: int = 0  # shows that the type was really in use
    divergence: Divergence | None = None
    repeat_text: Recall | None = None
    repeat_random: Recall | None = None
    pass_key: Recall | None = None
    gsm8k: Accuracy | None = None
    repeatability: list[Repetition] | None = None


class Record(Struct, kw_only=True):
    format: str = FORMAT
    model: str
    model_commit: str | None
    dummy_weights: bool
    expert_bits: int | None = None
    expert_code: str | None = None
    quantize: str | None = None
    fp8_activations: bool = False
    hardware: str
    dtype: str
    page_size: int
    revision: str
    command: str
    flags: list[FlagState]
    task: str
    method: Method
    results: list[Result]  # the unquantised reference first
    complete: bool = False  # the record is rewritten after each cache type

    @property
    def caption(self) -> str:
        weights = ", dummy weights" if self.dummy_weights else ""
        if self.expert_bits:
            weights += f", {self.expert_bits}-bit {self.expert_code or 'scalar'} experts"
        if self.quantize:
            weights += f", rounded to {self.quantize}"
        if self.fp8_activations:
            weights += ", FP8 activations"
        return f"{self.model}{weights}, in {self.dtype} on {self.hardware}, at revision {self.revision}."

    @classmethod
    def begin(cls, config: EngineConfig, command: str, task: str, method: Method) -> "Record":
        return cls(
            model=config.options.model_id,
            model_commit=config.checkpoint.commit,
            dummy_weights=config.options.dummy_weights,
            expert_bits=config.expert_bits,
            expert_code=config.expert_code,
            quantize=config.quantize,
            fp8_activations=config.fp8_activations,
            hardware=config.gpu.name if config.gpu else cpu_name(),
            dtype=config.dtype,
            page_size=config.page_size,
            revision=revision(),
            command=command,
            flags=config.flags.states,
            task=task,
            method=method,
            results=[],
        )


def table(results: list[Result]) -> list[list[str]]:
    """A header, and a row for each cache type, or for each of its repetitions."""
    rows = [row for result in results for row in _repetition_rows(result) or [_row(result)]]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _repetition_rows(result: Result) -> list[dict[str, str]]:
    return [
        {
            "CACHE TYPE": result.cache_type,
            "RUN AGAIN": each.way,
            "ANSWERS THAT DIFFER": f"{each.differing} of {each.answers}",
            "LARGEST GAP": f"{each.largest_gap:.1g}",
            "EVIDENCE": f"{each.counter} {each.count}",
        }
        for each in result.repeatability or ()
    ]


def _row(result: Result) -> dict[str, str]:
    cells = {"CACHE TYPE": result.cache_type}
    if divergence := result.divergence:
        cells["KL"] = divergence.kl.show(4)
        cells["PERPLEXITY"] = f"{divergence.perplexity:.2f}"
        cells["CHANGE %"] = divergence.perplexity_change.show(2, 100, "+")
        cells["TOP-1 %"] = divergence.top1.show(1, 100)
    if result.repeat_text:
        cells["REPEAT LOSS, TEXT"] = result.repeat_text.loss.show(3)
    if result.repeat_random:
        cells["REPEAT LOSS, RANDOM"] = result.repeat_random.loss.show(3)
    if result.pass_key:
        cells["PASS KEY %"] = result.pass_key.exact.show(0, 100)
    if gsm8k := result.gsm8k:
        cells["CORRECT %"] = gsm8k.accuracy.show(1, 100)
        cells["CHANGE"] = gsm8k.change.show(1, 100, "+")
        cells["CUT SHORT"] = str(gsm8k.cut_short)
    return cells
