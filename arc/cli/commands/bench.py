"""`arc bench`."""

import os
import shlex
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource

from arc.bench import cells, plan, record
from arc.bench.arms import Arm, Client, Transport, parse_arm
from arc.bench.flip import flip_of
from arc.bench.report import docs as tables
from arc.bench.report import views as report
from arc.bench.report.plot import plot
from arc.bench.trace import read_trace
from arc.cli.commands.serve import SECONDS
from arc.cli.options import engine_options, on_command_line
from arc.cli.output import FILE, check_outputs, is_stdout, print_table, warn, write_text
from arc.config.options import EngineOptions, option_name
from arc.system.signals import stopping_as_interrupts
from arc.system.textfile import printable
from arc.types.errors import ArcError, UsageError
from flags import API_KEY_VARIABLE, flag_name

VOID_STATUS = 3
COMMAND_LINE = "arc.bench.command"  # the key in `ctx.meta`
UNRECORDED = ("--api-key", "--json", "--markdown", "--svg")  # a secret, and paths that change no figure
UNRESOLVED = "unresolved"
# Options that would do nothing without one of these others.
NEEDS = {"trace_rows": {"trace"}, "speed": {"trace"}}
NEEDS |= {"repeats": {"isolate", "flip"}, "side_by_side": {"isolate", "flip"}}
FLIP_DECIDES = {"arm", "batch", "regime", "cell", "trace", "isolate"}

option = partial(click.option, show_default=True)
markdown_option = option("--markdown", type=FILE, help="Write the table as Markdown; - is stdout.")
svg_option = option("--svg", type=FILE, help="Write a plot; - is stdout.")


class Bench(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        kept = [
            word
            for before, word in pairwise(["", *args])
            if before not in UNRECORDED and word.partition("=")[0] not in UNRECORDED
        ]
        ctx.meta[COMMAND_LINE] = shlex.join(["arc", "bench", *kept])
        return super().parse_args(ctx, args)


@click.group(cls=Bench, invoke_without_command=True, subcommand_metavar="[COMMAND]")
@option("--batch", default="1,8,32,128", metavar="N,...", help="Batch sizes; in a job, requests.")
@option("--regime", default="uniform,spread", metavar="NAME,...", help="Prompts of one length, or of eight.")
@option("--prompt-tokens", default="144", metavar="N,...", help="Spread lengths scale with it.")
@option("--max-tokens", default="256", metavar="N,...", help="New tokens per request.")
@option(
    "--mode",
    type=click.Choice(cells.MODES),
    default="decode",
    help="decode times the whole batch decoding; closed replaces each finished request; "
    "job times all requests from end to end.",
)
@option(
    "--cell", multiple=True, metavar="CELL", help="Such as 'spread B=1,32 prompt=8192 new=64'. Repeatable."
)
@option("--trace", type=FILE, help="Replay the arrival times and lengths of a CSV file.")
@option("--trace-rows", metavar="START:STOP", help="Replay only these requests, counted from 0.")
@option("--speed", default="1", metavar="X,...", help="Replay the trace this many times as fast.")
@option(
    "--arm",
    multiple=True,
    metavar="'NAME: ...'",
    help="FLAG=VALUE, engine options, --transport, --url, sampling options and --cell. Repeatable; "
    "the first is the control.",
)
@option(
    "--isolate",
    multiple=True,
    is_flag=False,
    flag_value=UNRESOLVED,
    metavar="[CELL]",
    help="Measure this cell alone, in alternating repeats; with no value, each unresolved cell. Repeatable.",
)
@option("--repeats", type=click.IntRange(min=2), default=4, help="Of an isolated cell.")
@option("--side-by-side", is_flag=True, help="Keep all arms' engines loaded while isolating, to save starts.")
@option("--flip", metavar="FLAG", help="Run the experiment that decides this flag's default.")
@option(
    "--transport",
    type=click.Choice(get_args(Transport)),
    help="Default in-process, or http with --url. http sends a batch as one request; "
    "http-clients opens a connection per sequence.",
)
@option(
    "--url",
    metavar="URL",
    help="Measure a server that is running already: an Arc, or any with OpenAI's /v1/completions.",
)
@option("--api-key", envvar=API_KEY_VARIABLE, metavar="KEY", help="For --url.")
@option("--temperature", type=float, help="Default 0, which is greedy; or 1 with any of the next three.")
@option("--top-k", type=int)
@option("--top-p", type=float)
@option("--min-p", type=float)
@option("--warmup", type=SECONDS, default=300.0, help="A cap; a cell that hits it is VOID.")
@option("--patience", type=SECONDS, default=120.0, help="For one step, or for a drain.")
@option(
    "--no-gpu-check", is_flag=True, help="Do not look for other processes on the GPU. The record says so."
)
@option(
    "--simulated-acceptance",
    type=float,
    metavar="SHARE",
    help="Keep each draft with this chance, whatever the model says. The answers are then wrong.",
)
@option("--dummy-loras", type=int, metavar="N", help="Random adapters on every dense projection.")
@option("--dummy-lora-rank", type=int, metavar="N", help="Their rank. Default 16.")
@option("--json", "json_file", type=FILE, help="Write the record, again after each cell; - is stdout.")
@markdown_option
@svg_option
@engine_options
def command(
    options: EngineOptions, json_file: Path | None, markdown: Path | None, svg: Path | None, **values: Any
) -> None:
    """Measure throughput, and compare settings. A cell that cannot be trusted is VOID: exit status 3."""
    ctx = click.get_current_context()
    if ctx.invoked_subcommand:
        return
    from arc.bench.driver.run import Run
    from arc.system.logs import configure_logging

    configure_logging()
    os.environ.pop(API_KEY_VARIABLE, None)  # it is for --url, not for the engines that are started here
    check_outputs([json_file, markdown, svg], [values["trace"]])
    planned = _plan(options, values)
    planned.prepare()

    def save(so_far: record.Record) -> None:
        if json_file and not is_stdout(json_file) and so_far.cells:
            record.save(so_far, json_file)

    run = Run(planned, on_change=save)
    try:
        with stopping_as_interrupts():
            run.execute()
    except KeyboardInterrupt:
        warn("interrupted; the finished cells are kept")
    result = run.record()
    save(result)
    if is_stdout(json_file):
        click.echo(record.encode(result), nl=False)
    _present(report.full(result), markdown, quiet=is_stdout(json_file) or is_stdout(svg))
    _plot(result, svg)
    ctx.exit(_exit_status(result) if result.complete else 1)


def _plan(options: EngineOptions, values: dict[str, Any]) -> plan.Plan:
    """Turns the command's options into arms, and the cells of each."""
    ctx = click.get_current_context()
    given = {name for name in values if ctx.get_parameter_source(name) is not ParameterSource.DEFAULT}
    typed = set(on_command_line(values))  # a config file serves many runs, so it need not suit this one
    for name, needed in NEEDS.items():
        if name in typed and not given & needed:
            raise UsageError(f"{option_name(name)} needs {' or '.join(map(option_name, sorted(needed)))}")
    regimes = tuple(word.strip().lower() for word in values["regime"].split(","))
    if not set(regimes) <= set(cells.REGIMES):
        raise UsageError(f"--regime takes {' and '.join(cells.REGIMES)}, not {values['regime']!r}")
    grid = cells.Grid(
        mode=(values["mode"],),
        regime=regimes,
        batch=cells.parse_counts(values["batch"], "--batch"),
        prompt_tokens=cells.parse_counts(values["prompt_tokens"], "--prompt-tokens"),
        max_tokens=cells.parse_counts(values["max_tokens"], "--max-tokens"),
    )

    def parse_cells(texts: Iterable[str]) -> list[cells.Cell]:
        return [cell for text in texts for cell in grid.parse(text)]

    if name := values["flip"]:
        if clash := typed & FLIP_DECIDES:
            raise UsageError(f"--flip has its own arms and cell, so it takes no {option_name(min(clash))}")
        name = flag_name(name)
        flip = flip_of(name)
        values = values | {"arm": flip.arms(name), "isolate": [flip.cell], "cell": (), "trace": None}
        given -= FLIP_DECIDES
    isolate = [text for text in values["isolate"] if text != UNRESOLVED]
    base = Arm(options=options, client=Client(**{field: values[field] for field in Client.__struct_fields__}))
    arms = [parse_arm(text, base) for text in values["arm"]] or [base]

    trace = read_trace(values["trace"], values["trace_rows"]) if values["trace"] else []
    shared = parse_cells(values["cell"]) + (cells.trace_cells(trace, values["speed"]) if trace else [])
    if given & {"batch", "regime"} or not (shared or isolate):
        shared = grid.cells() + shared
    return plan.Plan(
        arms=arms,
        ladder={arm.name: list(dict.fromkeys(parse_cells(arm.cells) or shared)) for arm in arms},
        isolate=parse_cells(isolate),
        isolate_unresolved=UNRESOLVED in values["isolate"],
        trace=trace,
        flip=name,
        command=ctx.meta[COMMAND_LINE],
        gpu_check=not values["no_gpu_check"],
        **{field: values[field] for field in ("repeats", "side_by_side", "warmup", "patience", "api_key")},
    )


def _present(table: report.Table, markdown: Path | None, quiet: bool = False) -> None:
    """Prints the table, and writes it as Markdown. If `quiet`, stdout is taken by another output."""
    if is_stdout(markdown):
        click.echo(table.markdown(), nl=False, err=quiet)
        return
    if markdown:
        write_text(markdown, table.markdown())
    if not quiet:
        print_table(table.rows)
        click.echo("\n".join(["", *map(printable, table.notes)]))


def _plot(shown: record.Record, svg: Path | None) -> None:
    if svg:
        write_text(svg, plot(shown))


def _exit_status(*records: record.Record) -> int:
    return 0 if all(cell.passed for each in records for cell in each.cells) else VOID_STATUS


@command.command()
@click.argument("path", type=FILE, metavar="RECORD.json")
@option("--view", type=click.Choice([*report.VIEWS, "peer"]), default="full")
@option("--arms", metavar="NAME,...", help="Only these arms.")
@markdown_option
@svg_option
def show(path: Path, view: str, arms: str | None, markdown: Path | None, svg: Path | None) -> None:
    """Print a record. The peer view reads peer.json from the record's folder."""
    check_outputs([markdown, svg], [path])
    shown = tables.select(record.load(path), arms, cells=None)
    _present(tables.view(shown, view, path.parent), markdown, quiet=is_stdout(svg))
    _plot(shown, svg)
    click.get_current_context().exit(_exit_status(shown))


@command.command()
@click.argument("a", type=FILE, metavar="A.json")
@click.argument("b", type=FILE, metavar="B.json")
@markdown_option
def compare(a: Path, b: Path, markdown: Path | None) -> None:
    """Compare two records, as B over A."""
    check_outputs([markdown], [a, b])
    before, after = record.load(a), record.load(b)
    for difference in report.differences(before, after):
        warn(difference)
    if not any(all(pair) for pair in report.pair_up(before, after)):
        raise ArcError(f"{a} and {b} have no arm and cell in common")
    _present(report.compare(before, after), markdown)
    click.get_current_context().exit(_exit_status(before, after))


@command.command()
@click.argument("root", type=click.Path(exists=True, file_okay=False, path_type=Path), default=".")
@option("--check", is_flag=True, help="Change nothing, and fail if a table is out of date.")
def docs(root: Path, check: bool) -> None:
    """Fill the tables of a source tree's docs from docs/measurements/."""
    if not (root / tables.MEASUREMENTS).is_dir():
        raise UsageError(f"{root} has no {tables.MEASUREMENTS}; name the root of Arc's source tree")
    outdated = tables.outdated(root)
    if check and outdated:
        raise ArcError(f"out of date: {', '.join(map(str, outdated))}; run arc bench docs")
    for path, text in outdated.items():
        write_text(path, text)
        click.echo(path)
