"""Rewrites a command line that was written for vLLM into Arc's own words, before click reads it."""

from collections import deque
from itertools import takewhile
from pathlib import Path

import click

from arc.cli.aliases import ALIASES, Alias, CannotHonour, Refused, Unneeded
from arc.types.errors import UsageError

UNNEEDED = "arc.unneeded"  # the key in `ctx.meta` of the notices for start-up
_BY_NAME = {name: alias for alias in ALIASES for name in alias.names.split()}


class LaunchLine:
    """Reads the words of a command that has the engine's options. Words that are Arc's own pass unchanged."""

    def __init__(self, command: click.Command, words: list[str]) -> None:
        self.words: list[str] = []
        self.notices: list[str] = []
        self._command = command
        self._options = {
            name: param
            for param in command.params
            if isinstance(param, click.Option)
            for name in (*param.opts, *param.secondary_opts)
        }
        self._rest = deque(words)
        self._refusals: list[str] = []
        self._unknown: list[str] = []
        self._models: list[str] = []  # those that came as arguments
        self._given: set[str | None] = set()  # the names of the parameters
        self._more_names = False
        while self._rest:
            self._read(self._rest.popleft())
        self._check()

    def _read(self, word: str) -> None:
        if word == "--" or word in getattr(self._command, "commands", ()):
            self.words += [word, *self._rest]
            self._rest.clear()
        elif word.startswith("-"):
            self._read_option(word)
        elif self._is_model(word):
            self._models.append(word)
            self.words.append(f"--model-id={word}")
        else:
            self.words.append(word)

    def _is_model(self, word: str) -> bool:
        if self._command.name == "flags":  # whose own argument is the name of a flag
            return "/" in word or (Path(word).expanduser() / "config.json").is_file()
        takes_arguments = any(isinstance(param, click.Argument) for param in self._command.params)
        return not takes_arguments and not self._unknown  # whose value it may be

    def _read_option(self, word: str) -> None:
        typed, equals, value = word.partition("=")
        name = typed.replace("_", "-")
        option, alias = self._options.get(name), _BY_NAME.get(name.partition(".")[0])
        if option is None and alias is None:
            self._unknown += [typed] if typed.startswith("--") or len(typed) == 2 else []
            self.words.append(word)
            return
        takes_value = not option.is_flag if option else alias and alias.takes_value
        if takes_value and not equals and self._rest and not self._rest[0].startswith("--"):
            equals, value = " ", self._rest.popleft()
        if alias and (
            option is None or (equals and alias.meaning_of(value) is not alias.meaning and takes_value)
        ):
            self._apply(alias, name, value if equals else None)
        elif option:
            self._given.add(option.name)
            self.words += [name, value] if equals == " " else [name + equals + value]
            if option.name == "served_model_name":  # vLLM takes several after one option
                self._more_names = bool(names := self._more_values())
                self.words += [f"{name}={each}" for each in names]

    def _more_values(self) -> list[str]:
        values = list(takewhile(lambda word: not word.startswith("-"), self._rest))
        return [self._rest.popleft() for _ in values]

    def _apply(self, alias: Alias, name: str, value: str | None) -> None:
        meaning = alias.meaning_of(value or "")
        shown = f"{name} {value}" if alias.by_value else name  # another value may be a secret
        if isinstance(meaning, Refused):
            self._more_values()
            self._refusals.append(f"{shown}: {meaning.instead}")
        elif alias.takes_value == (value is None):
            self._refusals.append(f"{name}: it {'needs a' if alias.takes_value else 'takes no'} value")
        elif isinstance(meaning, Unneeded):
            self.notices.append(f"{shown} does nothing: {meaning.reason}")
        elif "." in name:
            self._refusals.append(f"{name}: give all of its keys as one JSON object")
        else:
            values = [value or "", *(self._more_values() if alias.takes_several else [])]
            try:
                words = [word for each in values for word in meaning.apply(each)]
            except CannotHonour as error:
                return self._refusals.append(f"{name}: {error}")
            self.words += words
            self._given |= {"model_id"} if name == "--model" else set()

    def _check(self) -> None:
        if self._refusals:
            lines = [*self._refusals, *(f"{name}: there is no such option" for name in self._unknown)]
            raise UsageError("\n  ".join(["Arc cannot honour these options:", *lines]))
        if len(self._models) + ("model_id" in self._given) > 1:
            raise UsageError("the model is given twice: a word that follows no option is taken for its name")
        if self._more_names and not (self._models or self._given & {"model_id", "config"}):
            raise UsageError("every word after --served-model-name is a name; put the model before it")
