"""What the engine tells a family beside its config.json."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast

from arc.types.ranks import ALONE, Ranks
from flags import Flag, FlagValue
from flags.flag import T

Fp8Activations = Literal["auto", "on", "off"]  # auto is wherever the checkpoint asks for them
# Which of the context's formats a projection takes where no rule names it. With None it is never held packed.
Role = Literal["dense", "expert", "head"] | None


class Rule(NamedTuple):
    """The stored format of the modules whose names start with a match of `pattern`."""

    pattern: str
    format: str | None


@functools.cache
def first_rule(rules: tuple[Rule, ...], module: str) -> Rule | None:
    """The rule that decides a module's format, under any name that a multimodal model may give it."""
    text = module.replace("language_model.", "")
    nested = re.sub(r"^model\.", "model.language_model.", text)
    names = {module, text, nested, re.sub(r"^(?=model\.|lm_head)", "language_model.", text)}
    return next((rule for rule in rules if any(re.match(rule.pattern, name) for name in names)), None)


@dataclass(frozen=True, kw_only=True)
class BuildContext:
    """The ranks, weight formats and flags of one model. Formats go by name; None is the model's dtype."""

    ranks: Ranks = ALONE
    dense_format: str | None = None  # of the projections of attention and MLPs
    stored_expert_format: str | None = None
    rules: tuple[Rule, ...] = ()  # the exceptions to those two
    requantised: str | None = None  # the format that routed experts are rounded to, if any
    fp8_activations: Fp8Activations = "off"
    flags: dict[str, FlagValue] = field(default_factory=dict)

    @property
    def expert_format(self) -> str | None:
        return self.requantised or self.stored_expert_format

    def stored_format(self, module: str, role: Role) -> str | None:
        """The format that the config gives a projection, by its name in the checkpoint.

        A layer's first expert stands for all, since there can be tens of thousands.
        """
        if rule := first_rule(self.rules, re.sub(r"(?<=\.experts\.)\d+", "0", module)):
            return rule.format
        return {"dense": self.dense_format, "expert": self.stored_expert_format}.get(role or "")

    def format_of(self, module: str, role: Role) -> str | None:
        """The format in which a projection is held, if its sides suit that."""
        if role == "expert" and self.requantised:
            return self.requantised
        return self.stored_format(module, role) if role else None

    def flag(self, flag: Flag[T]) -> T:
        """The flag's effective value."""
        return cast(T, self.flags.get(flag.name, flag.default))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes this the context of the blocks that are built meanwhile, as `torch.device` does a device."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[BuildContext] = ContextVar("build_context")


def current_context() -> BuildContext:
    """The context of the model that is being built. Read it in `__init__`, never in `forward`."""
    return _current.get(BuildContext())
