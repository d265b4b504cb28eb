"""Another engine's figures, and the view that puts a record's beside them."""

from functools import partial
from pathlib import Path

from msgspec import Struct, structs

from arc.bench.cells import Cell
from arc.bench.record import Record, Result
from arc.bench.report import views as report

PEER_FILE = "peer.json"


class PeerCell(Cell, frozen=True, kw_only=True):
    gpu: str
    model: str
    ms_per_step: float | None = None
    tok_s: float | None = None  # of a whole job
    prefill_tok_s: float | None = None
    requests_per_s: float | None = None


class Peer(Struct, frozen=True, kw_only=True):
    """Another engine's figures. They did not come from `arc bench`, and `credit` says where they did."""

    format: str
    credit: str
    cells: list[PeerCell]


def beside_peer(record: Record, peer: Peer, model: str | None = None) -> report.Table:
    """The record's rates beside the peer's, where it has the same kind of GPU, model and cell."""
    model = (model or Path(record.model).name).lower()
    cells = [cell for cell in peer.cells if (cell.gpu, cell.model.lower()) == (record.gpu, model)]
    theirs = {result.label: cell for result in record.cells for cell in cells if _same_load(result, cell)}

    def peer_figure(result: Result, field: str) -> float | None:
        return getattr(theirs.get(result.label), field, None)

    def advantage(result: Result) -> str:
        cell = theirs.get(result.label)
        if cell and cell.tok_s and result.tok_s:
            return f"{result.tok_s / cell.tok_s:.2f}x"
        if not (cell and cell.ms_per_step and result.ms_per_step):
            return "-"
        # Each of the peer's steps gives every sequence one token. Ours may give more, or take turns.
        tokens_per_step = (result.tok_per_step or 1) * (result.running_bucket_size or 0) / result.batch
        return f"{cell.ms_per_step / result.ms_per_step * tokens_per_step:.2f}x"

    def both(column: report.Column, field: str) -> list[report.Column]:
        """Our column and the peer's, for the cells in which the peer has that figure."""
        title, show = column

        def shown(result: Result, ours: bool) -> str:
            figure = peer_figure(result, field)
            return show(result if ours and figure else structs.replace(result, **{field: figure}))

        return [(title, partial(shown, ours=True)), (f"peer {title}", partial(shown, ours=False))]

    columns: list[report.Column] = [
        ("peer ms/step", lambda result: report.number(peer_figure(result, "ms_per_step"))),
        ("peer tok/s", lambda result: report.rate(peer_figure(result, "tok_s"))),
        ("against the peer", advantage),
        *both(report.PREFILL, "prefill_tok_s"),
        *both(report.REQUESTS, "requests_per_s"),
    ]
    # Ratios between arms are not shown here, so neither is the doubt about them.
    record = structs.replace(record, cells=[structs.replace(cell, unresolved=False) for cell in record.cells])
    table = report.by_result(record, [*report.RATES, *columns, ("of limit", report.share)])
    table.notes.append(peer.credit)
    lengths = {
        (each.max_tokens, theirs[each.label].max_tokens) for each in record.cells if each.label in theirs
    }
    if unequal := [f"{its} for {ours}" for ours, its in sorted(lengths) if ours != its]:
        table.notes.append(f"The peer generated other numbers of tokens: {', '.join(unequal)}.")
    return table


def _same_load(ours: Result, theirs: PeerCell) -> bool:
    """A decode cell's figures are of a step, so it may be of another length."""
    length = ours.max_tokens if theirs.mode == "decode" else theirs.max_tokens
    return ours.label == structs.replace(theirs, max_tokens=length).label
