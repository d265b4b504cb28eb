"""Results, on stdout or in a file. They are the same on a terminal as in a pipe."""

from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from arc.textfile import replace_file


def _json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def print_json(value: object) -> None:
    click.echo(_json(value).decode(), nl=False)


def write_json(path: Path, value: object) -> None:
    replace_file(path, _json(value))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def warn(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)
