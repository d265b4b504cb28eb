"""Flags whose defaults wait for evidence: the experiment, and its outcome."""

from arc.bench.record import FlipOutcome, Result
from arc.plugins.discovery import all_flags, find_flag
from arc.types.errors import UsageError
from flags.flip import Flip


def flip_of(name: str) -> Flip:
    if (flip := find_flag(name).flip) is None:
        waiting = ", ".join(flag.name for flag in all_flags() if flag.flip) or "none"
        raise UsageError(f"{name} has no flip condition; flags that have one: {waiting}")
    return flip


def outcome(flag: str, results: list[Result]) -> FlipOutcome:
    """Judges a finished flip run, whose `results` are the control's and then the treatment's."""

    def failed(reason: str) -> FlipOutcome:
        return FlipOutcome(flag=flag, passed=False, reason=reason)

    if len(results) != 2 or (interval := results[1].interval) is None:
        return failed("there is no ratio, since a cell is VOID")
    control, treatment = results
    if control.tokens_digest is None or control.tokens_digest != treatment.tokens_digest:
        return failed("the two arms' tokens were not shown to be identical")
    low, high = interval
    span = f"{low:.3f}x to {high:.3f}x"
    if low <= 1:
        return failed(f"{'slower' if high < 1 else 'a tie'}, at {span}")
    return FlipOutcome(flag=flag, passed=True, reason=f"faster, at {span}, with identical tokens")
