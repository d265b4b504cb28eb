"""The `arc` command. Each subcommand is the `command` of the module of its name, imported when it is used."""

import sys
from importlib import import_module
from typing import Any

import click

from arc.system.stdio import guard_streams
from arc.system.textfile import printable
from arc.types.errors import ArcError, UsageError

# The summaries stand here so that `arc --help` imports none of the modules.
COMMANDS = {
    "serve": "Serve a model behind an OpenAI-compatible API.",
    "wait": "Wait until a server is ready; fail at once if it died.",
    "run": "Get one answer, chat in the terminal, or work through a file of requests.",
    "bench": "Measure throughput, and compare settings.",
    "eval": "Measure the quality of each cache type against the unquantised one.",
    "convert": "Save a model with its experts requantised.",
    "flags": "Show every flag: default, requested and effective.",
    "doctor": "Check this machine, and whether a model fits.",
    "plugins": "List the installed plugins.",
    "completion": "Print the script that completes arc's commands in a shell.",
}


def load_command(name: str) -> click.Command:
    command: click.Command = import_module(f"arc.cli.commands.{name}").command
    command.name = name
    return command


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load_command(cmd_name) if cmd_name in COMMANDS else None

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            from flags import suggestion

            ctx.fail(f"{args[0]} is not a command{suggestion(args[0], COMMANDS)}")
        name, command, words = super().resolve_command(ctx, args)
        has_engine = command and any(param.name == "max_seqs" for param in command.params)
        if command and has_engine and not ctx.resilient_parsing:
            from arc.cli.launch_line import UNNEEDED, LaunchLine

            line = LaunchLine(command, words)
            words, ctx.meta[UNNEEDED] = line.words, line.notices
        return name, command, words

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def main(self, *args: Any, **keywords: Any) -> Any:
        guard_streams()
        try:
            return super().main(*args, **keywords)
        except ArcError as error:
            lines = map(printable, f"Error: {error}".split("\n"))
            click.echo("\n".join(lines), err=True)
            sys.exit(2 if isinstance(error, UsageError) else 1)


def _print_version(ctx: click.Context, param: click.Parameter, wanted: bool) -> None:
    if wanted and not ctx.resilient_parsing:
        from arc.system.revision import revision

        click.echo(f"arc {revision()}")
        ctx.exit()


@click.group(
    "arc", cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the revision and exit.",
)
def main() -> None:
    """Serve open language models on a rented GPU.

    Results go to stdout and logs to stderr. Exit status: 0 success, 1 failure, 2 wrong usage, 3 a benchmark
    with a VOID cell.
    """
