"""`arc flags`: what an engine started with these options would do. It needs neither torch nor the network."""

import json
import os
import textwrap
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import click
from click.core import ParameterSource

from arc.cli import load_command
from arc.cli.options import engine_options, on_command_line
from arc.cli.output import print_json, print_table, warn
from arc.config.announce import settings
from arc.config.cache import choose_cache
from arc.config.machine import resolve_machine
from arc.config.options import CACHE_SIZES, EngineOptions, option_name
from arc.config.resolve import resolve_model
from arc.plugins.discovery import all_flags, find_flag
from arc.types.errors import UsageError
from arc.weights.checkpoint import Checkpoint
from flags import Flag, FlagState, show, suggestion

SERVE_OPTIONS = {
    param.opts[-1]: param
    for param in load_command("serve").params
    if isinstance(param, click.Option) and param.expose_value
}
SOURCES: dict[ParameterSource | None, str] = {
    ParameterSource.COMMANDLINE: "command line",
    ParameterSource.ENVIRONMENT: "environment",
    ParameterSource.DEFAULT_MAP: "file",
}


@dataclass(frozen=True)
class OptionState:
    """An option, with the fields of a flag's entry in `arc flags --json`."""

    name: str
    type: str
    default: object
    requested: object
    effective: object
    source: str
    reason: str


@click.command()
@click.argument("name", required=False, shell_complete=lambda ctx, param, start: _complete(start))
@click.option("--explain", is_flag=True, help="Say what each flag does, and which counter shows that it ran.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects, one for each flag.")
@engine_options
def command(name: str | None, explain: bool, as_json: bool, options: EngineOptions, **_: Any) -> None:
    """Show every flag, or the flag or option called NAME: default, requested and effective.

    Give it the options that you give arc serve: it reports from the resolver that configures the engine.
    """
    machine = resolve_machine(options, os.environ)
    checkpoint = Checkpoint.open_local(options.model_id, options.revision, options.hf_overrides)
    chosen: dict[str, tuple[object, str]] = {"device": (machine.device, machine.device_reason)}
    if checkpoint:
        machine = config = resolve_model(machine, checkpoint)
        cache = config.cache
        chosen |= {field: (value, reason) for field, value, reason in settings(config)}
    else:
        cache = choose_cache(machine)
    chosen["pa_cache_type"] = (cache.type.name, cache.reason)
    for warning in machine.warnings:
        warn(warning)

    states: Sequence[FlagState | OptionState]
    if name and (option := SERVE_OPTIONS.get(option_name(name.lower().lstrip("-")))):
        state = _option_state(option, chosen)
        states, explanations = [state], [_paragraphs(state.name, option.help or "", _values(state))]
    else:
        flags = all_flags() if name is None else [_find_flag(name)]
        states = [machine.flags.state(flag) for flag in flags]
        explanations = [_explain(flag, machine.flags.state(flag)) for flag in flags]

    if as_json:
        print_json(states)
        return
    if explain:
        click.echo("\n\n".join(explanations))
    else:
        rows = [
            (s.name, _show(s.default), _show(s.requested), _show(s.effective), s.source, s.reason)
            for s in states
        ]
        print_table([("FLAG", "DEFAULT", "REQUESTED", "EFFECTIVE", "SOURCE", "REASON"), *rows])
    given = [_option_state(option, chosen) for option in SERVE_OPTIONS.values()]
    if name is None and (
        lines := [(s.name, _show(s.requested), s.source) for s in given if s.requested is not None]
    ):
        click.echo()
        print_table([("OPTION", "VALUE", "SOURCE"), *lines])
    kind = "paged" if machine.paged else "eager"
    click.echo(
        f"\nThe {kind} cache on {machine.device} is {cache.type.name} ({cache.source}): {cache.reason}"
    )


def _take_serves_options() -> None:
    """Adds those that the command lacks, unlisted: `arc serve --help` has them."""
    own = {param.name for param in command.params}
    for option in map(copy, SERVE_OPTIONS.values()):
        if option.name not in own:
            option.hidden = True
            command.params.append(option)


_take_serves_options()


def _find_flag(name: str) -> Flag[Any]:
    try:
        return find_flag(name)
    except UsageError:
        if hint := suggestion(option_name(name.lower()), SERVE_OPTIONS, cutoff=0.85):
            raise UsageError(f"{name} is neither a flag nor an option{hint}") from None
        raise


def _option_state(option: click.Option, chosen: dict[str, tuple[object, str]]) -> OptionState:
    """`chosen` has the resolver's values, each with its reason."""
    ctx, field = click.get_current_context(), option.name or ""
    source = SOURCES.get(ctx.get_parameter_source(field), "default")
    value = ctx.params[field]
    if field in CACHE_SIZES and source == "file" and on_command_line(CACHE_SIZES):
        value = None  # the three are one setting
    if field == "api_key" and value is not None:
        value = "(hidden)"
    effective, reason = chosen.get(field, (value, ""))
    default = option.to_info_dict()["default"]
    requested = None if source == "default" else value
    reason = reason or ("the default" if requested is None else "as requested")
    return OptionState(option.opts[-1], option.type.name, default, requested, effective, source, reason)


def _show(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict | tuple) else show(value)


def _values(state: FlagState | OptionState) -> str:
    return (
        f"Default {_show(state.default)}, requested {_show(state.requested)}, "
        f"effective {_show(state.effective)}: {state.reason}."
    )


def _explain(flag: Flag[Any], state: FlagState) -> str:
    return _paragraphs(
        flag.name,
        f"{flag.help} {flag.explanation}",
        _values(state),
        f"Accepts {flag.accepted}. The counter {flag.counter} shows that it engaged.",
        *([flag.flip.describe(flag.name, bool(flag.default))] if flag.flip else []),
    )


def _paragraphs(heading: str, *paragraphs: str) -> str:
    indent = "    "
    wrapper = textwrap.TextWrapper(
        100, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    return "\n".join([heading, *map(wrapper.fill, paragraphs)])


def _complete(start: str) -> list[str]:
    return [flag.name for flag in all_flags() if flag.name.startswith(start.upper())]
