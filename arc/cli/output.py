"""Results, on stdout or in a file. They are the same on a terminal as in a pipe."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
import msgspec

from arc.system.textfile import printable, replace_file
from arc.types.errors import UsageError

FILE = click.Path(dir_okay=False, path_type=Path)


def _json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def print_json(value: object) -> None:
    click.echo(_json(value).decode(), nl=False)


def write_json(path: Path, value: object) -> None:
    replace_file(path, _json(value))


def print_verbatim(text: str, nl: bool = True) -> None:
    """Prints a result as it is. Left to itself, click drops what looks like a colour code from a pipe."""
    click.echo(text, nl=nl, color=True)


def write_text(path: Path, text: str) -> None:
    """Writes a file atomically, or stdout for `-`."""
    if is_stdout(path):
        click.echo(text.encode(), nl=False)
    else:
        replace_file(path, text.encode())


def is_stdout(path: Path | None) -> bool:
    return path == Path("-")


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None] = ()) -> None:
    """Refuses an output that cannot be written or would overwrite another file, before the long work."""
    files = [path for path in outputs if path and not is_stdout(path)]
    named = [path.resolve() for path in (*files, *inputs) if path]
    for path in files:
        if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
            raise UsageError(f"cannot write {path}: its folder is missing, or it is read-only")
        if named.count(path.resolve()) > 1:
            raise UsageError(f"{path} is named twice, and would be overwritten")


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def warn(message: str) -> None:
    click.echo(f"Warning: {printable(message)}", err=True)
