"""`arc run`."""

import logging
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from arc.cli.options import engine_options, on_command_line
from arc.cli.output import warn
from arc.config.options import EngineOptions, option_name
from arc.system.stdio import input_is_waiting
from arc.system.textfile import decode_text
from arc.types.errors import UsageError
from flags import API_KEY_VARIABLE


@click.command()
@click.argument("prompt", required=False)
@click.argument("dash", required=False, metavar="[-]")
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
@click.option("--url", metavar="URL", help="Ask an Arc that is running already, and load no model.")
@click.option("--api-key", envvar=API_KEY_VARIABLE, metavar="KEY", help="For --url.")
@click.option("-q", "--quiet", is_flag=True, help="Write only warnings and errors to stderr.")
@engine_options
def command(
    options: EngineOptions,
    prompt: str | None,
    dash: str | None,
    chat: bool,
    requests: Path | None,
    output: Path | None,
    url: str | None,
    api_key: str | None,
    quiet: bool,
    **settings: Any,
) -> None:
    """Answer PROMPT, or the prompt on stdin. With neither, chat in the terminal.

    A last argument of - joins stdin to PROMPT. Answers go to stdout; a model's reasoning and the speed go to
    stderr. With --requests, work through a file instead, and exit with status 1 if any of its lines failed.
    """
    from arc.system.logs import configure_logging, guard_stderr

    guard_stderr()
    configure_logging(level=logging.WARNING if quiet else logging.INFO)
    if quiet:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if on_command_line(["url"]):
        _refuse(EngineOptions.__struct_fields__, "--url, whose server is running already")
    elif on_command_line(EngineOptions.__struct_fields__):
        url = None  # the command line beats the config file
    if requests:
        _refuse(["prompt", "chat", *settings], "--requests, whose lines carry their own settings")
    elif output:
        raise UsageError("--output is for the results of --requests; redirect stdout to keep an answer")
    elif chat:
        _refuse(["prompt"], "--chat")
    else:
        prompt = _whole_prompt(prompt, dash)
    if options.lora and not requests and url is None:
        settings["model"], *others = options.lora_paths
        if others:
            raise UsageError("a prompt or a chat is answered by one adapter: give one --lora, or --requests")

    from arc.api import LLM
    from arc.cli.batch.job import run_batch
    from arc.cli.batch.local import Local
    from arc.cli.run_chat import Chat

    with ExitStack() as stack:
        remote = None
        if url is not None:
            from arc.cli.run_remote import Remote

            remote = stack.enter_context(closing(Remote(url, api_key)))
        if requests:
            return run_batch(remote or Local(options), requests, output)
        model = remote or stack.enter_context(LLM(options))
        session = Chat(model.chunks, settings.pop("system"), settings)
        if prompt is None:
            return session.converse()
        if not session.answer(prompt):
            raise click.Abort
    # Last, so that whatever feeds the pipe has had the longest to start.
    if input_is_waiting():
        warn(
            "input on stdin was left unread: end the command with - to include it, or </dev/null to ignore it"
        )


def _refuse(names: Iterable[str], because_of: str) -> None:
    """Refuses any of these parameters that was typed. A config file serves other runs too."""
    for name in on_command_line(names):
        raise UsageError(
            f"{'PROMPT' if name == 'prompt' else option_name(name)} does not go with {because_of}"
        )


def _whole_prompt(prompt: str | None, dash: str | None) -> str | None:
    """The prompt, with stdin where that is asked for. Otherwise stdin may be a `while read` loop's."""
    if dash not in (None, "-") or prompt == dash == "-":
        raise UsageError("give one PROMPT, in quotes; only - may follow it, to join stdin to it")
    if dash:
        if not (piped := _read_stdin()).strip():
            raise UsageError("stdin is empty, so there is nothing to join to the prompt")
        prompt = f"{prompt}\n\n{piped}"
    elif prompt == "-" or (prompt is None and not sys.stdin.isatty()):
        prompt = _read_stdin()
    if prompt is not None and not prompt.strip():
        raise UsageError("the prompt is empty")
    return prompt


def _read_stdin() -> str:
    return decode_text(sys.stdin.buffer.read(), "stdin").removesuffix("\n")
