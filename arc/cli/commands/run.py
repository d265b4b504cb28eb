"""`arc run`."""

import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from arc.cli.options import engine_options
from arc.config.options import EngineOptions, option_name
from arc.system.textfile import decode_text
from arc.types.errors import UsageError


@click.command()
@click.argument("prompt", required=False)
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option(
    "--max-tokens",
    type=click.IntRange(min=1),
    metavar="N",
    help="Most tokens in an answer. Default: no limit but the context's.",
)
@click.option(
    "--temperature", type=click.FloatRange(0, 100), metavar="T", help="0 is greedy. Default: the model's own."
)
@click.option("--top-p", type=click.FloatRange(0, 1), metavar="P", help="Default: the model's own.")
@click.option("--top-k", type=click.IntRange(min=0), metavar="K", help="Default: the model's own.")
@click.option(
    "--reasoning-effort", metavar="LEVEL", help="As in the API; none turns a model's reasoning off."
)
@click.option("--chat", is_flag=True, help="Chat even if stdin is not a terminal: each line is a turn.")
@click.option(
    "--requests",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A JSON Lines file of requests in OpenAI's batch format.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where the results of --requests go, in place of stdout. Run the command again to resume.",
)
@engine_options
def command(
    options: EngineOptions,
    prompt: str | None,
    chat: bool,
    requests: Path | None,
    output: Path | None,
    **settings: Any,
) -> None:
    """Answer PROMPT, or the prompt on stdin. With neither, chat in the terminal.

    Answers go to stdout; a model's reasoning and the speed go to stderr. With --requests, work through a file
    instead, and exit with status 1 if any of its lines failed.
    """
    from arc.system.logs import configure_logging

    configure_logging()
    if requests:
        from arc.cli.run_batch import run_batch

        source = click.get_current_context().get_parameter_source
        for name in ("prompt", "chat", *settings):
            if source(name) is ParameterSource.COMMANDLINE:
                shown = "PROMPT" if name == "prompt" else option_name(name)
                raise UsageError(f"{shown} does not go with --requests, whose lines carry their own settings")
        run_batch(options, requests, output)
        return
    if output:
        raise UsageError("--output is for the results of --requests; redirect stdout to keep an answer")
    if chat and prompt is not None:
        raise UsageError("give PROMPT or --chat, not both")
    if prompt == "-" or (prompt is None and not chat and not sys.stdin.isatty()):
        prompt = decode_text(sys.stdin.buffer.read(), "stdin").removesuffix("\n")
    if prompt is not None and not prompt.strip():
        raise UsageError("the prompt is empty")

    from arc.api import LLM
    from arc.cli.run_chat import Chat

    with LLM(options) as llm:
        session = Chat(llm, settings.pop("system"), settings)
        if prompt is None:
            session.converse()
        elif not session.answer(prompt):
            raise click.Abort
