"""`--config FILE`: a TOML file of options and flags, for any command.

A key at the top sets that option on every command that has it, a table named after a command sets options of
that command alone, and `[flags]` sets flags.
"""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any

import click

from arc.cli import COMMANDS, load_command
from arc.cli.output import FILE
from arc.config.options import EngineOptions
from arc.plugins.discovery import all_flags
from arc.system.textfile import read_text
from arc.types.errors import UsageError
from flags import FlagError, flag_name, suggestion

FILE_FLAGS = "arc.file_flags"  # the key in `ctx.meta`
JSON_KEYS = ("hf-overrides", "default-chat-template-kwargs")  # options whose value may be a table


class _Float(float):
    """Shows as it was typed, to be read by the same code as on the command line: 3.10 may be a name."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


class ConfigFile:
    def __init__(self, path: Path) -> None:
        import tomli

        self.path = path
        self.text = read_text(path)
        try:
            self.content = tomli.loads(self.text, parse_float=_Float)
        except (ValueError, RecursionError) as error:
            hint = "TOML wants key = value, each key once, text in quotes"
            if pasted := re.search("[\u00a0\u201c\u201d]", self.text):
                hint = f"the file has a {unicodedata.name(pasted[0]).lower()}, as pasted text often does"
            raise UsageError(f"{path}: {error}; {hint}") from None

    def flags(self) -> dict[str, str]:
        known = {flag.name: flag for flag in all_flags()}
        table = self.content.get("flags", {})
        if not isinstance(table, dict):
            raise self._error("flags", "flags must be a table: put [flags] on a line, and the flags under it")
        values: dict[str, str] = {}
        at_the_top = [(key, value) for key, value in self.content.items() if _is_flag(key)]
        for key, value in [*table.items(), *at_the_top]:
            name = flag_name(key)
            if name not in known:
                hint = suggestion(name, known, cutoff=0.75) or "; options go above the first table"
                raise self._error(key, f"{key} is not a flag{hint}")
            if name in values:
                raise self._error(key, f"{name} is set twice")
            try:
                known[name].parse(str(value))
            except FlagError as error:
                raise self._error(key, str(error)) from None
            values[name] = str(value)
        return values

    def defaults(self, ctx: click.Context) -> dict[str, Any]:
        """The values of the running command's options, by parameter name."""
        own = _options(ctx.command)
        top = {key: value for key, value in self.content.items() if key != "flags" and not _is_flag(key)}
        tables = {
            key: top.pop(key)
            for key in list(top)
            if isinstance(top[key], dict) and _spelling(key) not in JSON_KEYS
        }
        for name in tables:
            if name not in COMMANDS:
                raise self._error(name, f"[{name}] is not a command{suggestion(name, COMMANDS)}")
        for key in [key for key in top if _spelling(key) not in own]:
            self._leave_to_others(key, ctx)
            del top[key]
        # Every table is checked, so that `arc flags --config` finds what would stop another command.
        specific = {name: self._convert(table, load_command(name), ctx) for name, table in tables.items()}
        table = "serve" if ctx.command.name == "flags" else ctx.command.name  # it shows what that would do
        return self._convert(top, ctx.command, ctx) | specific.get(table or "", {})

    def _leave_to_others(self, key: str, ctx: click.Context) -> None:
        """Says which other command has this option, or raises if none does."""
        known: set[str] = set()
        for name in COMMANDS:
            known |= _options(load_command(name)).keys()
            if _spelling(key) in known:
                click.echo(f"{self.path}: {key} is for arc {name}, not arc {ctx.command.name}", err=True)
                return
        hint = suggestion(_spelling(key), known)
        if flag_name(key) in {flag.name for flag in all_flags()}:
            hint = f"; the flag is written {flag_name(key)}"
        raise self._error(key, f"{key} is not an option{hint}")

    def _convert(self, table: dict[str, Any], command: click.Command, ctx: click.Context) -> dict[str, Any]:
        options = _options(command)
        values: dict[str, Any] = {}
        for key, value in table.items():
            if (option := options.get(_spelling(key))) is None or option.name is None:
                hint = suggestion(_spelling(key), options)
                raise self._error(key, f"{key} is not an option of arc {command.name}{hint}")
            if option.name in values:
                raise self._error(key, f"{key} is set twice")
            try:
                words = [_as_typed(item, option) for item in (value if isinstance(value, list) else [value])]
                values[option.name] = words if option.multiple else ",".join(words)
                # A path is left to the command that uses it, since it may not exist before then.
                if not isinstance(option.type, click.Path | click.File):
                    typed = option.type_cast_value(ctx, values[option.name])
                    if option.name in EngineOptions.__struct_fields__:
                        EngineOptions(**{option.name: typed}).check_each()
            except (click.BadParameter, UsageError) as error:
                raise self._error(key, f"{key}: {error}") from None
        return values

    def _error(self, key: str, message: str) -> UsageError:
        found = re.search(rf"""^[ \t]*\[?["']?{re.escape(key)}["']?[ \t]*[=\].]""", self.text, re.MULTILINE)
        if not found:
            return UsageError(f"{self.path}: {message}")
        line = self.text.count("\n", 0, found.start()) + 1
        return UsageError(f"{self.path}, line {line}: {message}")


def _is_flag(key: str) -> bool:
    return _spelling(key).startswith("arc-")


def _spelling(key: str) -> str:
    return key.strip().lower().replace("_", "-").lstrip("-")


def _options(command: click.Command) -> dict[str, click.Option]:
    options = [param for param in command.params if isinstance(param, click.Option) and param.expose_value]
    return {name[2:]: option for option in options for name in option.opts if name.startswith("--")}


def _as_typed(value: object, option: click.Option) -> str:
    """A TOML value as it would be typed on the command line."""
    if isinstance(value, dict) and option.type.name == "json":
        return json.dumps(value, default=str)
    if isinstance(value, dict | list):
        raise click.BadParameter("it takes a plain value")
    if not isinstance(value, bool):
        return str(value)
    if option.is_flag or "off" in getattr(option.type, "choices", ()):
        return "on" if value else "off"
    raise click.BadParameter("it takes a value, not true or false")


def _load(ctx: click.Context, param: click.Parameter, path: Path | None) -> None:
    if path is not None and not ctx.resilient_parsing:
        file = ConfigFile(path)
        ctx.meta[FILE_FLAGS] = file.flags()
        ctx.default_map = file.defaults(ctx)


config_option = click.option(
    "--config",
    type=FILE,
    is_eager=True,
    expose_value=False,
    callback=_load,
    help="A TOML file of options and flags. The command line and the environment beat it.",
)
