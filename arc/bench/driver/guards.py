"""The reasons to distrust a cell. docs/benchmarking.md explains each."""

from itertools import chain

from arc.bench.cells import Cell
from arc.bench.record import ArmRecord, Result, Verdict
from arc.cache.stores import CACHE_TYPES
from arc.engine.status import Counters, Status
from arc.engine.telemetry import summarise
from arc.plugins.discovery import all_flags, plugins
from flags import CORE_FLAGS, FlagState, show

# `fail`: the cell did not measure what it names. `cannot-answer`: the evidence to tell is missing.
VERDICTS: dict[str, Verdict] = {
    "engine": "fail",
    "request": "fail",
    "stall": "fail",
    "drain": "fail",
    "warm-up": "fail",
    "offered-load": "fail",
    "prefill-in-window": "fail",
    "shared-prefix": "fail",
    "foreign-traffic": "fail",
    "foreign-process": "fail",
    "engagement": "fail",
    "same-path": "fail",
    "revision": "fail",
    "counters": "cannot-answer",
    "short-window": "cannot-answer",
}
# The guards that read an engine's own report. Another server's cell lists them, as it passed without them.
UNCHECKED = (
    "drain",
    "offered-load",
    "prefill-in-window",
    "shared-prefix",
    "foreign-traffic",
    "engagement",
    "revision",
)
LOAD_TOLERANCE = 0.1
# What a VOID cell keeps: it explains the verdict, and cannot be mistaken for a speed.
EVIDENCE = (
    "offered_per_step",
    "running_bucket_size",
    "buckets_per_step",
    "peak_pages",
    "engaged",
    "counters",
)


class Void(Exception):
    """Ends a measurement. The guard is a key of `VERDICTS`."""

    def __init__(self, guard: str, detail: str) -> None:
        super().__init__(guard, detail)
        self.verdict = VERDICTS[guard]
        self.reason = f"{guard}: {detail}"

    def applied_to(self, result: Result) -> Result:
        """The VOID form of a result, without its figures."""
        kept = {field: getattr(result, field) for field in ("arm", *Cell.__struct_fields__, *EVIDENCE)}
        return Result(**kept, verdict=self.verdict, reason=self.reason)


def check_accounts(cell: Cell, whole: Counters, prompt_tokens_sent: int, tokens_received: int) -> None:
    """Checks the engine's counts against the client's. `whole` spans the cell, from idle to idle."""
    if whole.generated_tokens < tokens_received or not whole.steps:
        raise Void(
            "counters",
            f"{tokens_received} tokens arrived, but the engine counted {whole.generated_tokens} "
            f"in {whole.steps} steps",
        )
    if whole.prompt_tokens > prompt_tokens_sent:
        raise Void(
            "foreign-traffic",
            f"the engine took in {whole.prompt_tokens} prompt tokens; this cell sent {prompt_tokens_sent}",
        )
    # A preempted request finds its own pages again, which is the engine's business.
    if whole.prefix_hit_tokens and not whole.preemptions and cell.mode != "agent":
        raise Void("shared-prefix", f"{whole.prefix_hit_tokens} prompt tokens came from the prefix cache")


def check_load(cell: Cell, window: Counters) -> None:
    if cell.mode not in ("decode", "closed"):
        return
    offered = summarise(window).offered_per_step
    if offered is None:
        raise Void("counters", "tokens arrived, but the engine counted no decode step in the timed window")
    if abs(offered - cell.batch) > LOAD_TOLERANCE * cell.batch:
        raise Void("offered-load", f"{offered:.1f} sequences were offered per step, not {cell.batch}")
    if cell.mode == "decode" and (window.prefill_tokens or window.preemptions):
        raise Void(
            "prefill-in-window",
            f"the timed window holds {window.prefill_tokens} prefill tokens and {window.preemptions} "
            "preemptions; the cache may be too small for this cell",
        )


def _mechanisms(status: Status, window: Counters) -> dict[str, tuple[str, bool]]:
    """Maps each mechanism to the counter that shows it, and whether it should have run."""
    counters = {flag.name: flag.counter for flag in all_flags()}
    built_in = [plugin for plugin in plugins() if plugin.entry_point.value.startswith("arc_plugins.")]
    own = {flag.name for flag in chain(CORE_FLAGS, *(plugin.flags for plugin in built_in))}
    packed = status.cache.type in CACHE_TYPES and CACHE_TYPES[status.cache.type].packed
    mechanisms = {"turboquant": ("turboquant_steps", packed)}
    for state in status.flags:
        if isinstance(state.effective, bool) and state.name not in status.unused_flags:
            counter = counters.get(state.name, "")
            if state.name in own or _is_in_question(state, counter, window):
                mechanisms[state.name] = counter, state.effective
    return mechanisms


def _is_in_question(state: FlagState, counter: str, window: Counters) -> bool:
    """Whether to judge an outside plugin's flag. Its plugin may count nothing, or not be installed here."""
    if state.effective:
        return bool(state.requested or window.get(counter))
    # One of the engine's counters moves for the engine's own reasons.
    return counter not in Counters.__annotations__ and bool(window.get(counter))


def engaged(status: Status, window: Counters) -> tuple[str, ...]:
    return tuple(name for name, (counter, _) in _mechanisms(status, window).items() if window.get(counter))


def check_engagement(status: Status, window: Counters) -> None:
    occasions = {flag.name: flag.occasion for flag in all_flags()}
    for name, (counter, expected) in _mechanisms(status, window).items():
        if not window.get(occasions.get(name, "decode_steps")):
            continue
        if counter not in window:
            raise Void("counters", f"no counter known here shows whether {name} engaged")
        if bool(window[counter]) != expected:
            raise Void(
                "engagement",
                f"{name} is {show(expected)}, but {counter} moved by {window[counter]} "
                f"in {window.decode_steps} decode steps",
            )


def check_host_tier(cell: Cell, status: Status, window: Counters) -> None:
    if cell.mode == "agent" and status.cache.host_tokens and not window.host_hit_tokens:
        raise Void("engagement", "there is a host tier, but no prompt token came from it")


def check_adapters(adapters: tuple[str, ...], window: Counters) -> None:
    if adapters and not window.lora_tokens:
        raise Void("engagement", "the requests name adapters, but lora_tokens did not move")


def check_against_control(arm: ArmRecord, result: Result, control: ArmRecord, base: Result | None) -> None:
    """Checks that two arms can be compared. `base` is the control's result for the cell, if it passed."""
    if arm.revision != control.revision and not (arm.foreign or control.foreign):
        raise Void("revision", f"this arm ran {arm.revision}, and {control.name} ran {control.revision}")
    if base is None or arm.same_as_control:
        return
    if arm.settings == control.settings and result.engaged == base.engaged:
        raise Void(
            "same-path",
            f"declared different from {control.name}, but its settings and counters show the same path",
        )
