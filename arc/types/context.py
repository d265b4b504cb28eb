"""What the engine tells a family beside its config.json."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, cast

from arc.types.ranks import ALONE, Ranks
from flags import Flag, FlagValue
from flags.flag import T

Fp8Activations = Literal["auto", "on", "off"]  # auto is wherever the checkpoint asks for them


@dataclass(frozen=True, kw_only=True)
class BuildContext:
    """The ranks, weight formats and flags of one model. Formats go by name; None is the model's dtype."""

    ranks: Ranks = ALONE
    dense_format: str | None = None  # of the projections of attention and MLPs
    stored_expert_format: str | None = None
    requantised: str | None = None  # the format that routed experts are rounded to, if any
    fp8_activations: Fp8Activations = "off"
    flags: dict[str, FlagValue] = field(default_factory=dict)

    @property
    def expert_format(self) -> str | None:
        return self.requantised or self.stored_expert_format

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
