"""Fills the docs' tables of results from the records in docs/measurements/.

A page holds `<!-- bench: RECORD.json OPTION=VALUE ... -->`, then the table, then `<!-- /bench -->`. The
record is one of `arc bench` or `arc eval`, or a file of `Figures`. The options are:

- `view`: by default `rates`.
- `arms`, `cells`: the arms to keep, and a regular expression on the cells' names.
- `columns`: the titles of the columns to keep, with commas between them.
- `peer`, `model`: the peer's file, in place of peer.json, and the peer's name for the model.
- `svg`: adds a plot, which is redrawn only if it is missing or its figures have changed.
- `command=no`: leaves out the command, where another table shows it.
"""

import re
import shlex
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from arc.bench.record import Record, format_of, load, read_json
from arc.bench.report import views as report
from arc.bench.report.peer import PEER_FILE, Peer, beside_peer
from arc.bench.report.plot import digest, plot
from arc.types.errors import ArcError

MEASUREMENTS = Path("docs/measurements")
MARKER_OPTIONS = ("view", "arms", "cells", "model", "peer", "svg", "columns", "command")
# A marker starts its line, so that a page can show one by indenting it. The end is added if it is missing.
BLOCK = re.compile(
    r"^(?P<marker><!-- bench: (?P<words>[^\n]*?) -->)[ \t]*$(?:(?:(?!^<!-- bench: ).)*?^<!-- /bench -->)?",
    re.MULTILINE | re.DOTALL,
)


class Figures(Struct, frozen=True, kw_only=True):
    """A table copied from the output of a script or a test, which writes no record of its own."""

    format: Literal["arc-figures/1"]
    method: str
    hardware: str
    revision: str
    command: str
    rows: list[list[str]]  # the first is the header


def select(record: Record, arms: str | None, cells: str | None) -> Record:
    """Keeps the arms of a comma-separated list, and the cells whose label matches a regular expression."""
    names = arms.split(",") if arms else [result.arm for result in record.cells]
    if unknown := set(names) - {result.arm for result in record.cells}:
        raise ArcError(f"the record has no arm named {', '.join(sorted(unknown))}")
    kept = [result for result in record.cells if result.arm in names and re.search(cells or "", result.label)]
    if not kept:
        raise ArcError(f"no cell of the record matches {cells!r}")
    return structs.replace(record, cells=kept, arms=[arm for arm in record.arms if arm.name in names])


def view(
    record: Record, name: str, measurements: Path, model: str | None = None, peer: str = PEER_FILE
) -> report.Table:
    """The record's table in the named view."""
    if name == "peer":
        return beside_peer(record, read_json(measurements / peer, Peer), model)
    if name not in report.VIEWS:
        raise ArcError(f"there is no view named {name}; there are {', '.join(report.VIEWS)} and peer")
    return report.VIEWS[name](record)


def outdated(root: Path) -> dict[Path, str]:
    """The pages and plots that disagree with the records, each with what it should hold."""
    wanted: dict[Path, str] = {}
    for page in [*root.glob("README.md"), *sorted((root / "docs").rglob("*.md"))]:

        def fill(match: re.Match[str], page: Path = page) -> str:
            try:
                return f"{match['marker']}\n\n{_block(match['words'], page, root, wanted)}\n<!-- /bench -->"
            except (ArcError, ValueError, re.error) as error:
                raise ArcError(f"{page}: {match['marker']}: {error}") from None

        wanted[page] = BLOCK.sub(fill, page.read_text("utf-8"))
    return {
        path: text for path, text in wanted.items() if not path.exists() or path.read_text("utf-8") != text
    }


def _block(words: str, page: Path, root: Path, stale_plots: dict[Path, str]) -> str:
    """The Markdown that a marker asks for. If its plot is out of date, adds that to `stale_plots`."""
    name, *rest = shlex.split(words)
    options = dict(word.partition("=")[::2] for word in rest)
    if unknown := options.keys() - MARKER_OPTIONS:
        raise ArcError(f"a marker takes {', '.join(MARKER_OPTIONS)}, not {', '.join(unknown)}")
    path, image = root / MEASUREMENTS / name, ""
    if read_table := OTHER_FORMATS.get(str(format_of(path))):
        table = read_table(path)
    else:
        record = select(load(path), options.get("arms"), options.get("cells"))
        peer = options.get("peer", PEER_FILE)
        table = view(record, options.get("view", "rates"), root / MEASUREMENTS, options.get("model"), peer)
        if "svg" in options:
            image, svg = f"![A plot of the table below]({options['svg']})\n\n", page.parent / options["svg"]
            if not svg.exists() or digest(record) not in svg.read_text("utf-8"):
                stale_plots[svg] = plot(record)
    if "columns" in options:
        kept = [table.rows[0].index(title) for title in options["columns"].split(",")]
        table.rows = [[row[index] for index in kept] for row in table.rows]
    if options.get("command") == "no":
        table.notes = [note for note in table.notes if not note.startswith("`")]
    return image + table.markdown()


def _quality_table(path: Path) -> report.Table:
    from arc.eval import record as quality  # it imports torch

    record = read_json(path, quality.Record)
    if not record.complete:
        raise ArcError(f"{path.name} is from a run that did not finish")
    header, *rows = quality.table(record.results)
    header = [title if title == "KL" else title.lower() for title in header]
    return report.Table([header, *rows], [record.caption, f"`{record.command}`"])


def _figures_table(path: Path) -> report.Table:
    figures = read_json(path, Figures)
    caption = f"{figures.method} On {figures.hardware}, at revision {figures.revision}."
    return report.Table(figures.rows, [f"`{figures.command}`"], caption)


OTHER_FORMATS = {"arc-eval/1": _quality_table, "arc-figures/1": _figures_table}
