"""Views of a record, as tables that print as plain text or as Markdown."""

import html
import re
from collections.abc import Callable
from dataclasses import dataclass

from arc.bench.driver.ratios import is_unresolved
from arc.bench.record import Percentiles, Record, Result
from arc.system.textfile import printable

TRACE_TTFT_LIMIT_MS, TRACE_ITL_LIMIT_MS = 2000, 100
Column = tuple[str, Callable[[Result], str]]
# A code span that is safe to keep, or a character that Markdown would act on. It ignores an _ within a word.
_MARKUP = re.compile(r"(?P<code>`[^`<]+`)|[\\`*\[\]<>&~$]|(?<![^\W_])_|_(?![^\W_])|^#|^[-+](?= )")


@dataclass
class Table:
    rows: list[list[str]]  # the first is the header
    notes: list[str]
    method: str = ""  # the manual's own Markdown, which is not escaped

    def markdown(self) -> str:
        lines = [self.rows[0], ["---"] * len(self.rows[0]), *self.rows[1:]]
        cells = [[_as_text(cell).replace("|", r"\|") for cell in row] for row in lines]
        table = "\n".join(f"| {' | '.join(row)} |" for row in cells)
        return "\n\n".join(filter(None, [table, self.method, *map(_as_text, self.notes)])) + "\n"


def _as_text(text: str) -> str:
    """Escapes all Markdown and HTML but code spans: names, commands and errors come from users."""

    def escape(match: re.Match[str]) -> str:
        return match["code"] or (html.escape(match[0]) if match[0] in "<>&" else f"\\{match[0]}")

    return _MARKUP.sub(escape, printable(text))


def number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"


def rate(value: float | None) -> str:
    return number(value, 1 if value and value < 1000 else 0)


def speed(result: Result) -> str:
    return rate(result.tok_s) + ("?" if result.unchecked else "") if result.passed else "VOID"


def share(result: Result) -> str:
    return "-" if result.bandwidth_share is None else f"{result.bandwidth_share:.0%}"


def _ratio(result: Result) -> str:
    if result.ratio is None:
        return "-"
    if result.interval:
        low, high = result.interval
        return f"{result.ratio:.3f}x ({low:.3f} to {high:.3f})"
    return f"{result.ratio:.2f}x{' unresolved' if result.unresolved else ''}"


def _latency(value: Percentiles | None) -> str:
    return "-" if value is None else f"{value.p50:.1f} / {value.p99:.1f}"


RATES: list[Column] = [
    ("tok/s", speed),
    ("tok/step", lambda result: number(result.tok_per_step)),
    ("ms/step", lambda result: number(result.ms_per_step)),
]
RATIO: Column = ("ratio", _ratio)
LATENCIES: list[Column] = [
    ("TTFT ms p50 / p99", lambda result: _latency(result.ttft_ms)),
    ("ITL ms p50 / p99", lambda result: _latency(result.itl_ms)),
]
PREFILL: Column = ("prefill tok/s", lambda result: rate(result.prefill_tok_s))
REQUESTS: Column = ("requests/s", lambda result: number(result.requests_per_s))
EXPERTS: list[Column] = [
    ("experts read", lambda result: number(result.experts_per_layer, 1)),
    ("if uniform", lambda result: number(result.uniform_experts_per_layer, 1)),
]
SCHEDULING: list[Column] = [
    ("offered", lambda result: number(result.offered_per_step, 1)),
    ("running", lambda result: number(result.running_bucket_size, 1)),
]


def simulation_notes(record: Record) -> list[str]:
    by_chance: dict[float, list[str]] = {}
    for arm in record.arms:
        if arm.simulated_acceptance is not None:
            by_chance.setdefault(arm.simulated_acceptance, []).append(arm.name)
    return [
        f"Acceptance is simulated, at {chance:.0%} per draft, in: {', '.join(names)}."
        for chance, names in sorted(by_chance.items())
    ]


def caption(record: Record) -> list[str]:
    """What must stand beside any figure from this record."""
    weights = ", dummy weights" if record.dummy_weights else ""
    lines = [f"{record.model}{weights}, on {record.hardware}, at revision {record.revision}."]
    if not record.complete:
        lines[0] += " The run was interrupted."
    if record.gpu and record.foreign_processes != "none":
        lines[0] += f" Foreign processes: {record.foreign_processes}."
    lines.append(f"`{record.command}`")
    lines += simulation_notes(record)
    lines += [f"{arm.name} is an A/A run of {record.control}." for arm in record.arms if arm.same_as_control]
    unchecked = {result.arm: result.unchecked for result in record.cells if result.unchecked}
    lines += [
        f"? {arm.name} is not an Arc, and serves {arm.model}. Its hardware and weights are unknown, "
        f"and these could not be checked: {', '.join(unchecked[arm.name])}."
        for arm in record.arms
        if arm.name in unchecked
    ]
    if any(result.unresolved for result in record.cells):
        lines.append("Unresolved: an effect under 10% that `--isolate` has not measured again.")
    if record.flip:
        verdict = "passes" if record.flip.passed else "does not pass"
        lines.append(f"{record.flip.flag} {verdict} its flip condition: {record.flip.reason}.")
    return lines + [
        f"VOID, {result.arm}, {result.label} ({result.verdict}): {result.reason}"
        for result in record.cells
        if not result.passed
    ]


def by_result(record: Record, columns: list[Column]) -> Table:
    """A row for each cell and arm, with the arms of a cell together. Empty columns are left out."""
    cells = list(dict.fromkeys(result.cell for result in record.cells))
    results = sorted(record.cells, key=lambda result: cells.index(result.cell))
    shown: list[Column] = [("cell", lambda result: result.label), ("arm", lambda result: result.arm)]
    for title, show in columns:
        if (title, show) in RATES or any(show(result) != "-" for result in results):
            shown.append((title, show))
    rows = [[show(result) for _, show in shown] for result in results]
    return Table([[title for title, _ in shown], *rows], caption(record))


def full(record: Record) -> Table:
    limit = [("of limit", share), *EXPERTS]
    return by_result(record, [*RATES, RATIO, *limit, *SCHEDULING, PREFILL, REQUESTS, *LATENCIES])


def rates(record: Record) -> Table:
    return by_result(record, [*RATES, RATIO, *SCHEDULING])


def latency(record: Record) -> Table:
    table = by_result(record, [*RATES, PREFILL, REQUESTS, *LATENCIES])
    traces = [result for result in record.cells if result.mode == "trace"]
    for arm in dict.fromkeys(result.arm for result in traces):
        kept = [
            result
            for result in traces
            if result.arm == arm
            and (result.ttft_ms and result.ttft_ms.p99 < TRACE_TTFT_LIMIT_MS)
            and (result.itl_ms and result.itl_ms.p99 < TRACE_ITL_LIMIT_MS)
        ]
        best = max(kept, key=lambda result: result.speed or 0, default=None)
        found = f"{best.speed:g}x, {number(best.requests_per_s)} requests/s" if best else "none"
        table.notes.append(
            f"Fastest replay of {arm} with p99 TTFT under {TRACE_TTFT_LIMIT_MS} ms "
            f"and p99 ITL under {TRACE_ITL_LIMIT_MS} ms: {found}."
        )
    return table


def arms(record: Record) -> Table:
    """A row for each arm, and a column for each cell."""

    def entry(result: Result | None) -> str:
        if result is None or not result.passed:
            return "VOID" if result else "-"
        figures = " / ".join(show(result) for _, show in RATES)
        return f"{figures}, {_ratio(result)}" if result.ratio else figures

    results = {(result.arm, result.label): result for result in record.cells}
    names = dict.fromkeys(result.arm for result in record.cells)
    labels = dict.fromkeys(result.label for result in record.cells)
    rows = [[name, *(entry(results.get((name, label))) for label in labels)] for name in names]
    return Table([["arm", *labels], *rows], ["Each entry is tok/s / tok/step / ms/step.", *caption(record)])


def capacity(record: Record) -> Table:
    rows = [["arm", "start-up s", "cache", "bytes/token", "tokens", "peak tokens held", "peak pages"]]
    for arm in record.arms:
        if arm.cache is None:
            continue
        results = [result for result in record.cells if result.arm == arm.name and result.passed]
        pages = max((result.peak_pages or 0 for result in results), default=0)
        tokens = max((result.peak_tokens for result in results if result.peak_tokens), default=None)
        cache = [arm.cache.type, number(arm.cache.bytes_per_token, 0), number(arm.cache.tokens, 0)]
        peaks = [number(tokens, 0), f"{pages:,} of {arm.cache.pages_total:,}"]
        rows.append([arm.name, number(arm.startup_seconds, 1), *cache, *peaks])
    return Table(rows, caption(record))


VIEWS: dict[str, Callable[[Record], Table]] = {
    view.__name__: view for view in (full, rates, arms, latency, capacity)
}


def differences(before: Record, after: Record) -> list[str]:
    """What makes two records unfit to compare."""
    return [
        f"the {name} differs: {ours} against {theirs}"
        for name, ours, theirs in (
            ("hardware", before.hardware, after.hardware),
            ("model", before.model, after.model),
            ("use of dummy weights", before.dummy_weights, after.dummy_weights),
        )
        if ours != theirs
    ]


def pair_up(before: Record, after: Record) -> list[tuple[Result | None, Result | None]]:
    """Matches two records' results by arm and cell; or by cell alone, if each record has one arm."""
    lone = all(len({result.arm for result in record.cells}) == 1 for record in (before, after))
    ours, theirs = (
        {("" if lone else result.arm, result.cell): result for result in record.cells}
        for record in (before, after)
    )
    return [(ours.get(key), theirs.get(key)) for key in ours | theirs]


def compare(before: Record, after: Record) -> Table:
    rows = [["cell", "arm", *(f"{side} {title}" for side in "AB" for title, _ in RATES), "B / A"]]
    for ours, theirs in pair_up(before, after):
        either = ours or theirs
        assert either is not None
        ratio = "-"
        if ours and theirs and ours.tok_s and theirs.tok_s:
            value = theirs.tok_s / ours.tok_s
            ratio = f"{value:.2f}x{' unresolved' if is_unresolved(value) else ''}"
        figures = [show(side) if side else "-" for side in (ours, theirs) for _, show in RATES]
        rows.append([either.label, either.arm, *figures, ratio])
    notes = [f"A: {line}" for line in caption(before)] + [f"B: {line}" for line in caption(after)]
    return Table(rows, notes)
