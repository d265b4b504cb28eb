"""A record as an SVG: throughput against batch size, or for a trace, latency against throughput."""

import hashlib
import io
import json
from collections import defaultdict

from arc.bench.record import Record
from arc.bench.report.views import caption, simulation_notes
from arc.system.textfile import printable

Curves = dict[str, list[tuple[float, float]]]  # the points of each line, by its name in the legend

WIDTH_INCHES, PANEL_INCHES = 10, 3.5
STYLE = {
    "svg.hashsalt": "arc",  # ids are random without one
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,  # an arm's name may hold a $
    "axes.grid": True,
}


def plot(record: Record) -> str:
    """Draws the cells that passed. One version of matplotlib always gives a record the same bytes."""
    from matplotlib import style, ticker  # slow to import, and most runs want no plot
    from matplotlib.figure import Figure

    panels = _panels(record)
    with style.context(["default", "tableau-colorblind10", STYLE]):
        figure = Figure(figsize=(WIDTH_INCHES, PANEL_INCHES * max(len(panels), 1)), layout="constrained")
        figure.supxlabel("\n".join(map(printable, _notes(record))), fontsize="small")
        for index, ((x_label, y_label), curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(len(panels), 1, index, xlabel=x_label, ylabel=y_label)
            lines = [axes.loglog(*zip(*sorted(points), strict=True), "o-")[0] for points in curves.values()]
            names = [*map(printable, curves)]
            axes.legend(lines, names, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
                axis.set_major_formatter("{x:,g}")
                axis.set_minor_locator(ticker.NullLocator())
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", metadata={"Identifier": digest(record), "Date": None, "Creator": None}
        )
    return svg.getvalue()


def digest(record: Record) -> str:
    """A hash of what the plot shows. The SVG holds it, so that a stale one is known under any matplotlib."""
    return hashlib.sha256(json.dumps([list(_panels(record).items()), _notes(record)]).encode()).hexdigest()


def _panels(record: Record) -> dict[tuple[str, str], Curves]:
    """The curves of each panel, by the labels of its x and y axes."""
    panels: dict[tuple[str, str], Curves] = defaultdict(lambda: defaultdict(list))
    for result in record.cells:
        if result.tok_s is None:
            continue
        if result.mode != "trace":
            name = f"{result.arm}: {result.label.replace(f' B={result.batch}', '')}"
            panels["batch size", "tok/s"][name].append((result.batch, result.tok_s))
            continue
        for title, latency in (("time to first token", result.ttft_ms), ("inter-token time", result.itl_ms)):
            if latency:
                curves = panels["tok/s", f"{title}, ms"]
                curves[f"{result.arm}: p50"].append((result.tok_s, latency.p50))
                curves[f"{result.arm}: p99"].append((result.tok_s, latency.p99))
    return panels


def _notes(record: Record) -> list[str]:
    notes = [caption(record)[0], *simulation_notes(record)]
    if voids := sum(not result.passed for result in record.cells):
        notes.append(f"VOID cells, which are not drawn: {voids}.")
    return notes
