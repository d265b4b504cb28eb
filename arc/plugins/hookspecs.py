"""The hooks that a plugin may implement. They only register things, and run at start-up.

A plugin is a module named by an entry point in the group `arc`. It must not import torch: `arc flags`
loads it too.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from arc.plugins.family import Family
    from arc.speculative.drafter import Drafter
    from flags import Flag

hookspec = pluggy.HookspecMarker("arc")
hookimpl = pluggy.HookimplMarker("arc")


@hookspec
def arc_register_families(register: Callable[["Family"], None]) -> None:
    """Call `register` with each model family that this plugin serves."""


@hookspec
def arc_register_flags(register: Callable[["Flag[Any]"], None]) -> None:
    """Call `register` with each flag that this plugin reads."""


@hookspec
def arc_register_drafters(register: Callable[[type["Drafter"]], None]) -> None:
    """Call `register` with each kind of drafter that this plugin adds."""
