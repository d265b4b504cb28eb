"""A flag's declaration, and the state that it has in one run."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, TypeVar, cast

if TYPE_CHECKING:
    from flags.flip import Flip

FlagValue = bool | int | str
Source = Literal["default", "file", "environment"]
T = TypeVar("T", bound=FlagValue)

TRUE_WORDS = ("1", "true", "on", "yes")
FALSE_WORDS = ("0", "false", "off", "no")


class FlagError(ValueError):
    """A flag was given a value that it cannot take, or does not exist."""


@dataclass(frozen=True, kw_only=True)
class Flag(Generic[T]):
    """A switch that changes behaviour without changing the interface. Its type is that of its default."""

    name: str
    default: T
    help: str  # one line
    counter: str  # the field of `Counters` that shows it engaged
    occasion: str = "decode_steps"  # the field that must move for the flag to have anything to act on
    explanation: str = ""
    choices: tuple[str, ...] = ()  # the values of a string flag, in lower case
    flip: "Flip | None" = None  # the experiment that decides its default

    def __post_init__(self) -> None:
        if not re.fullmatch(r"ARC_[A-Z0-9_]+", self.name):
            raise ValueError(f"a flag's name is ARC_ and then capitals, digits or _, not {self.name!r}")
        if isinstance(self.default, str) and self.default not in self.choices:
            raise ValueError(f"{self.name}'s default is not among its choices")

    @property
    def type(self) -> str:
        return type(self.default).__name__

    @property
    def accepted(self) -> str:
        if isinstance(self.default, bool):
            return f"{', '.join(TRUE_WORDS)} or {', '.join(FALSE_WORDS)}"
        return ", ".join(self.choices) or "a whole number"

    def parse(self, text: str) -> T | None:
        """The value that `text` spells, or None if it is empty, which means unset."""
        word = text.strip().lower()
        if not word:
            return None
        if isinstance(self.default, bool):
            if word in TRUE_WORDS + FALSE_WORDS:
                return cast(T, word in TRUE_WORDS)
        elif isinstance(self.default, int):
            if re.fullmatch(r"[+-]?[0-9]+", word):
                return cast(T, int(word))
        elif word in self.choices:
            return cast(T, word)
        raise FlagError(f"{self.name} is set to {text!r}; it accepts {self.accepted}")


@dataclass(frozen=True)
class FlagState:
    """One entry of `arc flags --json`."""

    name: str
    type: str
    default: FlagValue
    requested: FlagValue | None  # None when unset
    effective: FlagValue
    source: Source  # where the request came from
    reason: str  # why `effective` is what it is


def flag_name(text: str) -> str:
    """The full name for what people type, such as `cuda-graphs`."""
    return "ARC_" + text.strip().upper().replace("-", "_").removeprefix("ARC_")


def show(value: FlagValue | None) -> str:
    """A flag's value as people read it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value)
