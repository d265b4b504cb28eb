"""Flags whose defaults wait for evidence: the experiment's outcome, and whether the default agrees."""

from collections.abc import Iterable
from typing import Any

from arc.bench.record import FlipOutcome, Record, Result
from arc.plugins.discovery import all_flags
from arc.types.errors import UsageError
from flags import Flag, suggestion
from flags.flip import Flip


def flip_of(name: str) -> Flip:
    flags = {flag.name: flag for flag in all_flags()}
    if name not in flags:
        raise UsageError(f"{name} is not a flag{suggestion(name, flags)}")
    if (flip := flags[name].flip) is None:
        waiting = ", ".join(flag.name for flag in flags.values() if flag.flip) or "none"
        raise UsageError(f"{name} has no flip condition; flags that have one: {waiting}")
    return flip


def outcome(flag: str, results: list[Result]) -> FlipOutcome:
    """`results` are the cells of a finished flip run: the control's, then the treatment's."""

    def failed(reason: str) -> FlipOutcome:
        return FlipOutcome(flag=flag, passed=False, reason=reason)

    if len(results) != 2 or (interval := results[1].interval) is None:
        return failed("there is no ratio, since a cell is VOID")
    control, treatment = results
    if control.tokens_digest is None or control.tokens_digest != treatment.tokens_digest:
        return failed("the two arms' tokens were not shown to be identical")
    span = f"{interval[0]:.3f}x to {interval[1]:.3f}x"
    if interval[0] <= 1:
        return failed(f"{'slower' if interval[1] < 1 else 'a tie'}, at {span}")
    return FlipOutcome(flag=flag, passed=True, reason=f"faster, at {span}, with identical tokens")


def parked(flags: Iterable[Flag[Any]], records: Iterable[Record]) -> list[str]:
    """One message for each flag whose default disagrees with the recorded evidence."""
    proven = {record.flip.flag for record in records if record.flip and record.flip.passed}
    return [
        f"{flag.name} is on by default, but no record shows `arc bench --flip {flag.name}` passing"
        if flag.default
        else f"{flag.name} has passed its flip condition, but its default is still off"
        for flag in flags
        if flag.flip and bool(flag.default) != (flag.name in proven)
    ]
