"""Reading every flag for one run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, cast

from flags.flag import Flag, FlagError, FlagState, T

# Shares the prefix and is no flag: a flag's value is shown everywhere, and this one is a secret.
API_KEY_VARIABLE = "ARC_API_KEY"


@dataclass(frozen=True)
class FlagSet:
    """The state of every known flag. `flagset[FLAG]` is the effective value."""

    states: list[FlagState]
    warnings: tuple[str, ...] = ()

    @classmethod
    def read(
        cls, flags: Iterable[Flag[Any]], environ: Mapping[str, str], file: Mapping[str, str] | None = None
    ) -> "FlagSet":
        """Reads each flag from the environment, or else the file. A bad value in either is an error."""
        known = {flag.name: flag for flag in flags}
        file = file or {}
        for name in file:
            if name not in known:
                raise FlagError(f"{name} is not a flag{suggestion(name, known)}")
        # Only a warning: the environment is shared with other programs and other versions of Arc.
        warnings = tuple(
            f"{name} is not a flag, and is ignored{suggestion(name, known, cutoff=0)}"
            for name in sorted(environ)
            if name.startswith("ARC_") and name not in known and name != API_KEY_VARIABLE
        )
        return cls([_read(flag, environ, file) for flag in known.values()], warnings)

    def __getitem__(self, flag: Flag[T]) -> T:
        return cast(T, self.state(flag).effective)

    def state(self, flag: Flag[Any]) -> FlagState:
        return {state.name: state for state in self.states}[flag.name]

    def override(self, flag: Flag[T], effective: T, reason: str) -> "FlagSet":
        """A copy in which circumstances decide `flag`. What was requested stays on record."""
        changed = replace(self.state(flag), effective=effective, reason=reason)
        return replace(self, states=[changed if s.name == flag.name else s for s in self.states])


def _read(flag: Flag[Any], environ: Mapping[str, str], file: Mapping[str, str]) -> FlagState:
    unset = FlagState(flag.name, flag.type, flag.default, None, flag.default, "default", "the default")
    from_file = flag.parse(file.get(flag.name, ""))
    if (value := flag.parse(environ.get(flag.name, ""))) is not None:
        beaten = "" if from_file in (None, value) else ", which beats the config file"
        reason = f"set in the environment{beaten}"
        return replace(unset, requested=value, effective=value, source="environment", reason=reason)
    if from_file is not None:
        reason = "set in the config file"
        return replace(unset, requested=from_file, effective=from_file, source="file", reason=reason)
    return unset


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a message about an unknown name: the nearest known one, if any is near."""
    nearest = get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f"; did you mean {nearest[0]}?" if nearest else ""
