"""The conversation behind `arc run`."""

import sys
import time
from contextlib import closing, suppress
from typing import Any

import click

from arc.api import LLM
from arc.frontend.events import Completion
from arc.system.signals import noting_interrupts
from arc.types.errors import RequestError


class Chat:
    def __init__(self, llm: LLM, system: str | None, settings: dict[str, Any]) -> None:
        self._llm = llm
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._settings = settings
        self._history = list(self._opening)

    def converse(self) -> None:
        if sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  (gives input() line editing and recall)
            _note("/clear forgets the conversation, /exit or Ctrl-D ends it, and Ctrl-C stops an answer.")
        while (line := _read_turn()) not in (None, "/exit"):
            if line == "/clear":
                self._history = list(self._opening)
            elif line:
                try:
                    self.answer(line)
                except RequestError as error:
                    click.echo(f"Error: {error}. The conversation is as it was; /clear empties it.", err=True)

    def answer(self, prompt: str) -> bool:
        """Streams the answer and adds the turn to the history. False if Ctrl-C cut it short."""
        messages = [*self._history, {"role": "user", "content": prompt}]
        last = Completion()
        text, started, first = "", time.perf_counter(), None
        with (
            noting_interrupts() as interrupted,
            closing(self._llm.chunks(messages, **self._settings)) as chunks,
        ):
            for last in chunks:
                first = first or time.perf_counter()
                _note(last.reasoning, nl=False)
                click.echo(last.text, nl=False)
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
        return last.finish_reason is not None


def _read_turn() -> str | None:
    while True:
        try:
            if sys.stdin.isatty() and not sys.stdout.isatty():
                _note("> ", nl=False)
            return input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "").strip()
        except EOFError:
            return None
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            _note("\n/exit or Ctrl-D ends the conversation.")


def _note(text: str, nl: bool = True) -> None:
    if text:
        click.secho(text, err=True, dim=True, nl=nl)
