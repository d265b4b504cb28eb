"""`arc flags`: what an engine started with these options would do. It needs neither torch nor the network."""

import os
import textwrap
from typing import Any

import click
from click.core import ParameterSource

from arc.cli.options import engine_options
from arc.cli.output import print_json, print_table, warn
from arc.config.cache import choose_cache
from arc.config.machine import resolve_machine
from arc.config.options import EngineOptions, option_name
from arc.config.resolve import resolve_model
from arc.plugins.discovery import all_flags, find_flag
from arc.weights.checkpoint import Checkpoint
from flags import Flag, FlagState, show


@click.command()
@click.argument("name", required=False, shell_complete=lambda ctx, param, start: _complete(start))
@click.option("--explain", is_flag=True, help="Say what each flag does, and which counter shows that it ran.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects, one for each flag.")
@engine_options
def command(name: str | None, explain: bool, as_json: bool, options: EngineOptions) -> None:
    """Show every flag, or the one called NAME: default, requested and effective.

    Give it the options that you give arc serve: it reports from the resolver that configures the engine.
    """
    machine = resolve_machine(options, os.environ)
    checkpoint = Checkpoint.open_local(options.model_id, options.revision, options.hf_overrides)
    if checkpoint:
        machine = config = resolve_model(machine, checkpoint)
        cache = config.cache
    else:
        cache = choose_cache(machine)
    for warning in machine.warnings:
        warn(warning)

    flags = all_flags() if name is None else [find_flag(name)]
    states = [machine.flags.state(flag) for flag in flags]

    if as_json:
        print_json(states)
        return
    if explain:
        click.echo("\n\n".join(map(_explain, flags, states)))
    else:
        rows = [
            (s.name, show(s.default), show(s.requested), show(s.effective), s.source, s.reason)
            for s in states
        ]
        print_table([("FLAG", "DEFAULT", "REQUESTED", "EFFECTIVE", "SOURCE", "REASON"), *rows])
    if name is None and (given := _given_options(options)):
        click.echo()
        print_table([("OPTION", "VALUE", "SOURCE"), *given])
    kind = "paged" if machine.paged else "eager"
    click.echo(
        f"\nThe {kind} cache on {machine.device} is {cache.type.name} ({cache.source}): {cache.reason}"
    )


def _given_options(options: EngineOptions) -> list[tuple[str, str, str]]:
    ctx = click.get_current_context()
    sources = {ParameterSource.COMMANDLINE: "command line", ParameterSource.DEFAULT_MAP: "file"}
    return [
        (option_name(field), show(getattr(options, field)), sources[source])
        for field in options.__struct_fields__
        if (source := ctx.get_parameter_source(field)) in sources and getattr(options, field) is not None
    ]


def _explain(flag: Flag[Any], state: FlagState) -> str:
    paragraphs = [
        f"{flag.help} {flag.explanation}",
        f"Default {show(state.default)}, requested {show(state.requested)}, "
        f"effective {show(state.effective)}: {state.reason}.",
        f"Accepts {flag.accepted}. The counter {flag.counter} shows that it engaged.",
        *([flag.flip.describe(flag.name, bool(flag.default))] if flag.flip else []),
    ]
    indent = "    "
    wrapper = textwrap.TextWrapper(
        100, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    return "\n".join([flag.name, *map(wrapper.fill, paragraphs)])


def _complete(start: str) -> list[str]:
    return [flag.name for flag in all_flags() if flag.name.startswith(start.upper())]
