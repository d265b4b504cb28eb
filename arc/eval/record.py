"""What `arc eval --json` writes, and the table that it prints."""

from msgspec import Struct

from arc.bench.hardware import cpu_name
from arc.config.resolve import EngineConfig
from arc.eval.divergence import Divergence
from arc.eval.gsm8k import Accuracy
from arc.eval.retrieval import Recall
from arc.system.revision import revision
from flags import FlagState

FORMAT = "arc-eval/1"


class Result(Struct, kw_only=True):
    """One cache type. A test that was not run is null."""

    cache_type: str
    turboquant_steps: int = 0  # shows that the type was really in use
    divergence: Divergence | None = None
    repeat_text: Recall | None = None
    repeat_random: Recall | None = None
    pass_key: Recall | None = None
    gsm8k: Accuracy | None = None


class Record(Struct, kw_only=True):
    format: str = FORMAT
    model: str
    model_commit: str | None
    dummy_weights: bool
    expert_bits: int | None = None
    hardware: str
    dtype: str
    page_size: int
    revision: str
    command: str
    flags: list[FlagState]
    task: str
    method: dict[str, int | str]
    results: list[Result]  # the unquantised reference first
    complete: bool = False  # the record is rewritten after each cache type

    @property
    def caption(self) -> str:
        weights = ", dummy weights" if self.dummy_weights else ""
        if self.expert_bits:
            weights += f", {self.expert_bits}-bit experts"
        return f"{self.model}{weights}, in {self.dtype} on {self.hardware}, at revision {self.revision}."

    @classmethod
    def begin(cls, config: EngineConfig, command: str, task: str, method: dict[str, int | str]) -> "Record":
        return cls(
            model=config.options.model_id,
            model_commit=config.checkpoint.commit,
            dummy_weights=config.options.dummy_weights,
            expert_bits=config.expert_bits,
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
    rows = [_cells(result) for result in results]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _cells(result: Result) -> dict[str, str]:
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
