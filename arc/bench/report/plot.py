"""A record as an SVG: throughput against batch size, or for a trace, latency against throughput."""

import math
from collections import defaultdict
from html import escape

from arc.bench.record import Record
from arc.bench.report.views import caption, simulation_notes

Series = dict[str, list[tuple[float, float]]]

WIDTH, PANEL_HEIGHT, LINE_HEIGHT = 900, 300, 18
LEFT, RIGHT, TOP, BOTTOM = 80, 520, 30, 250  # of a panel's axes; its legend stands to the right
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's


def plot(record: Record) -> str:
    panels: dict[tuple[str, str], Series] = defaultdict(lambda: defaultdict(list))
    for result in record.cells:
        if result.tok_s is None:
            continue
        if result.mode != "trace":
            name = f"{result.arm}: {result.label.replace(f' B={result.batch}', '')}"
            panels["batch size", "tok/s"][name].append((result.batch, result.tok_s))
            continue
        for title, latency in (("time to first token", result.ttft_ms), ("inter-token time", result.itl_ms)):
            for name in ("p50", "p99") if latency else ():
                point = (result.tok_s, getattr(latency, name))
                panels["tok/s", f"{title}, ms"][f"{result.arm}: {name}"].append(point)

    notes = [caption(record)[0], *simulation_notes(record)]
    if voids := sum(not result.passed for result in record.cells):
        notes.append(f"VOID cells, which are not drawn: {voids}.")
    parts, top = [], 0
    for (across, up), series in panels.items():
        parts += [f'<g transform="translate(0 {top})">', *_panel(across, up, series), "</g>"]
        top += max(PANEL_HEIGHT, TOP + LINE_HEIGHT * (len(series) + 1))
    parts += [_text(10, top + LINE_HEIGHT * line, note) for line, note in enumerate(notes, 1)]
    size = f'width="{WIDTH}" height="{top + LINE_HEIGHT * (len(notes) + 1)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _panel(across: str, up: str, series: Series) -> list[str]:
    xs, ys = (_ticks([point[axis] for points in series.values() for point in points]) for axis in (0, 1))

    def x_at(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * math.log(value / xs[0]) / math.log(xs[-1] / xs[0]), 1)

    def y_at(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * math.log(value / ys[0]) / math.log(ys[-1] / ys[0]), 1)

    parts = [_text(LEFT, TOP - 12, up), _text((LEFT + RIGHT) / 2, BOTTOM + 36, across, "middle")]
    for tick in xs:
        parts.append(f'<path d="M{x_at(tick)} {TOP}V{BOTTOM}" stroke="#ddd"/>')
        parts.append(_text(x_at(tick), BOTTOM + 16, f"{tick:,g}", "middle"))
    for tick in ys:
        parts.append(f'<path d="M{LEFT} {y_at(tick)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 6, y_at(tick) + 4, f"{tick:,g}", "end"))
    for index, (name, points) in enumerate(series.items()):
        colour = COLOURS[index % len(COLOURS)]
        placed = [(x_at(x), y_at(y)) for x, y in sorted(points)]
        path = " ".join(f"{x},{y}" for x, y in placed)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        key = (RIGHT + 20, TOP + LINE_HEIGHT * index)
        parts += [f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>' for x, y in [*placed, key]]
        parts.append(_text(key[0] + 10, key[1] + 4, name))
    return parts


def _ticks(values: list[float]) -> list[float]:
    """For a logarithmic axis: the steps of 1, 2, 5 that enclose the values."""
    low, high = min(values), max(max(values), 1.01 * min(values))
    decades = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 1)
    steps = [digit * 10.0**decade for decade in decades for digit in (1, 2, 5)]
    first, last = max(step for step in steps if step <= low), min(step for step in steps if step >= high)
    return [step for step in steps if first <= step <= last]


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y:g}" text-anchor="{anchor}">{escape(words)}</text>'
