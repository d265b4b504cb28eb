"""Treatment over control, and how far to believe it."""

import math
import statistics

from msgspec import structs

from arc.bench.driver.guards import Void, check_against_control
from arc.bench.driver.measure import digest
from arc.bench.record import ArmRecord, Result

RESOLUTION = 0.1  # a smaller effect may be drift, or the doing of the cell before
# Student's t at 97.5%, by degrees of freedom. One that is not listed takes the next below, which is wider.
STUDENT_T = {1: 12.71, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 9: 2.262, 15: 2.131}


def is_unresolved(ratio: float) -> bool:
    """Whether an effect is too small to believe from one run, whichever arm is the control."""
    return max(ratio, 1 / ratio) < 1 + RESOLUTION


def merge_repeats(repeats: list[Result]) -> Result:
    """Averages the rate and the step; other figures are the median repeat's. One VOID repeat voids all."""
    if void := next((result for result in repeats if not result.passed), None):
        return void
    rates = [result.tok_s for result in repeats if result.tok_s]
    steps = [result.ms_per_step for result in repeats if result.ms_per_step]
    digests = [result.tokens_digest for result in repeats]
    return structs.replace(
        repeats[rates.index(statistics.median_low(rates))],
        tok_s=statistics.geometric_mean(rates),
        ms_per_step=statistics.median(steps) if steps else None,
        repeats_tok_s=tuple(rates),
        tokens_digest=digest(digests) if all(digests) else None,
    )


def interval(treatment: tuple[float, ...], control: tuple[float, ...]) -> tuple[float, float]:
    """The ratio's 95% confidence interval. Repeats are paired, since a pair ran one after the other."""
    logs = [math.log(ours / theirs) for ours, theirs in zip(treatment, control, strict=True)]
    t = STUDENT_T[max(degrees for degrees in STUDENT_T if degrees < len(logs))]
    middle, margin = statistics.mean(logs), t * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(middle - margin), math.exp(middle + margin)


def against_control(results: list[Result], arms: dict[str, ArmRecord], control: str) -> list[Result]:
    """Applies the guards that need two arms, and gives a ratio to each cell that passed in both."""
    bases = {result.cell: result for result in results if result.arm == control and result.passed}
    # If the control never started, the others must still agree on the revision.
    first = arms.get(control) or next(iter(arms.values()), None)

    def compared(result: Result) -> Result:
        if first is None or result.arm == first.name or not result.passed:
            return result
        base = bases.get(result.cell)
        try:
            check_against_control(arms[result.arm], result, first, base)
        except Void as void:
            return void.applied_to(result)
        if not (base and base.tok_s and result.tok_s):
            return result
        ratio = result.tok_s / base.tok_s
        if len(result.repeats_tok_s) == len(base.repeats_tok_s) > 1:
            bounds = interval(result.repeats_tok_s, base.repeats_tok_s)
            return structs.replace(result, ratio=ratio, interval=bounds)
        return structs.replace(result, ratio=ratio, unresolved=is_unresolved(ratio))

    return [compared(result) for result in results]
