"""The conversation behind `arc run`."""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any

import click

from arc.cli.output import print_verbatim, warn
from arc.frontend.events import Completion
from arc.system.progress import is_quiet
from arc.system.signals import noting_interrupts
from arc.types.errors import ArcError, RequestError

Chunks = Callable[..., Generator[Completion, None, None]]  # given the messages and the settings


class Chat:
    def __init__(self, chunks: Chunks, system: str | None, settings: dict[str, Any]) -> None:
        self._chunks = chunks
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._settings = settings
        self._history = list(self._opening)

    def converse(self) -> None:
        """Answers each line of stdin. A script's conversation fails at its end if any turn did."""
        unanswered = 0
        if sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  (gives input() line editing and recall)
            _note("/clear forgets the conversation, /exit or Ctrl-D ends it, and Ctrl-C stops an answer.")
        while (line := _read_turn()) not in (None, "/exit"):
            if line == "/clear":
                self._history = list(self._opening)
            elif line:
                try:
                    unanswered += not self.answer(line)
                except RequestError as error:
                    unanswered += 1
                    click.echo(f"Error: {error}. The conversation is as it was; /clear empties it.", err=True)
        if unanswered and not sys.stdin.isatty():
            raise ArcError(f"{unanswered} of the turns got no whole answer")

    def answer(self, prompt: str) -> bool:
        """Streams the answer and adds the turn to the history. False if Ctrl-C cut it short."""
        messages = [*self._history, {"role": "user", "content": prompt}]
        last = Completion()
        text, started, first = "", time.perf_counter(), None
        with (
            noting_interrupts() as interrupted,
            closing(self._chunks(messages, **self._settings)) as chunks,
        ):
            for last in chunks:
                first = first or time.perf_counter()
                _note(last.reasoning, nl=False)
                print_verbatim(last.text, nl=False)
                text += last.text
                if interrupted.is_set():
                    break
        click.echo()
        self._history = [*messages, {"role": "assistant", "content": text}]

        generated = last.usage.completion_tokens
        facts = [f"{generated} tokens"]
        if first is not None:
            facts.append(f"first after {first - started:.2f} s")
            if generated > 1:
                facts.append(f"then {(generated - 1) / (time.perf_counter() - first):.1f} tok/s")
        if last.finish_reason in (None, "length"):
            facts.append("cut short by the token limit" if last.finish_reason else "interrupted")
        _note(f"[{', '.join(facts)}]")
        if last.finish_reason == "length" and self._settings["max_tokens"] is None:
            warn("the answer was cut short by the context's limit, or the model's own")
        return last.finish_reason is not None


def _read_turn() -> str | None:
    while True:
        try:
            if sys.stdin.isatty() and not sys.stdout.isatty():
                _note("> ", nl=False)
            return input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "").strip()
        except EOFError:
            return None
        except UnicodeDecodeError:
            raise ArcError("stdin is not text in this locale's encoding") from None
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            _note("\n/exit or Ctrl-D ends the conversation.")


def _note(text: str, nl: bool = True) -> None:
    if text and not is_quiet():
        click.secho(text, err=True, dim=True, nl=nl)
