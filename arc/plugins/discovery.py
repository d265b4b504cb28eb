"""Finding the installed plugins. One that fails is reported, and does not stop the others."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import msgspec
import pluggy

from arc.models.spec import ModelSpec
from arc.plugins import hookspecs
from arc.plugins.family import Family
from arc.speculative import DRAFTERS
from arc.speculative.drafter import Drafter
from arc.types.context import BuildContext
from arc.types.errors import ArcError, UsageError
from flags import CORE_FLAGS, Flag, flag_name, suggestion


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """What one entry point registered. If it has an `error`, it registered nothing."""

    entry_point: EntryPoint
    families: tuple[Family, ...] = ()
    flags: tuple[Flag[Any], ...] = ()
    drafters: tuple[type[Drafter], ...] = ()
    error: str | None = None

    @property
    def name(self) -> str:
        return self.entry_point.name

    @property
    def model_types(self) -> set[str]:
        return {model_type for family in self.families for model_type in family.model_types}

    @property
    def claims(self) -> set[str]:
        """The names that no other plugin may have. A built-in one yields its model types."""
        names = {flag.name for flag in self.flags} | {each.name for each in self.drafters}
        return names if _is_built_in(self.entry_point) else names | self.model_types


@cache
def plugins() -> tuple[Plugin, ...]:
    """Every installed plugin, loaded once per process."""
    own_names = [flag.name for flag in CORE_FLAGS] + [drafter.name for drafter in DRAFTERS]
    owners = dict.fromkeys(own_names, "Arc itself")
    found: list[Plugin] = []
    for entry in sorted(entry_points(group="arc"), key=lambda each: (not _is_built_in(each), each.name)):
        plugin = _load(entry)
        if taken := sorted(plugin.claims & owners.keys()):
            error = f"{taken[0]} is already registered by {owners[taken[0]]}"
            plugin = Plugin(entry_point=entry, error=error)
        elif won := plugin.model_types & {name for earlier in found for name in earlier.model_types}:
            plugin = replace(plugin, families=tuple(_announced(each, entry, won) for each in plugin.families))
        owners |= dict.fromkeys(plugin.claims, f"the plugin {plugin.name}")
        found.append(plugin)
    return tuple(found)


def _is_built_in(entry: EntryPoint) -> bool:
    return entry.value.startswith("arc_plugins.")


def _announced(family: Family, entry: EntryPoint, won: Collection[str]) -> Family:
    """The family, with a notice for start-up on the models that it has won from a built-in one."""

    def describe(config: Mapping[str, Any], context: BuildContext) -> ModelSpec:
        spec = family.describe(config, context)
        if (model_type := config.get("model_type")) not in won:
            return spec
        notice = f"the plugin {entry.name} ({entry.value}) serves {model_type}, in place of Arc's own family"
        return msgspec.structs.replace(spec, notices=(*spec.notices, notice))

    return replace(family, describe=describe)


def _load(entry: EntryPoint) -> Plugin:
    # A manager each, so that a hook which raises takes only its own plugin with it.
    manager = pluggy.PluginManager("arc")
    manager.add_hookspecs(hookspecs)
    families: list[Family] = []
    flags: list[Flag[Any]] = []
    drafters: list[type[Drafter]] = []
    try:
        manager.register(entry.load(), entry.name)
        manager.check_pending()
        manager.hook.arc_register_families(register=families.append)
        manager.hook.arc_register_flags(register=flags.append)
        manager.hook.arc_register_drafters(register=drafters.append)
        if not all(issubclass(each, Drafter) for each in drafters):
            raise TypeError("register takes a subclass of Drafter in arc_register_drafters")
        if not all(isinstance(f, Family) for f in families) or not all(isinstance(f, Flag) for f in flags):
            raise TypeError("register takes a Family in arc_register_families, a Flag in arc_register_flags")
    except Exception as error:
        return Plugin(entry_point=entry, error=f"{type(error).__name__}: {error}")
    return Plugin(entry_point=entry, families=tuple(families), flags=tuple(flags), drafters=tuple(drafters))


def failures() -> list[str]:
    return [f"the plugin {plugin.name} did not load: {plugin.error}" for plugin in plugins() if plugin.error]


def all_flags() -> list[Flag[Any]]:
    return [*CORE_FLAGS, *(flag for plugin in plugins() for flag in plugin.flags)]


def find_flag(text: str) -> Flag[Any]:
    """Finds a flag by its name as people type it, such as `cuda-graphs`."""
    known, name = {flag.name: flag for flag in all_flags()}, flag_name(text)
    if name not in known:
        raise UsageError(f"{text} is not a flag{suggestion(name, known, cutoff=0)}")
    return known[name]


def all_families() -> list[Family]:
    return [family for plugin in plugins() for family in plugin.families]


def all_drafters() -> dict[str, type[Drafter]]:
    """Every drafter by its name, in the order in which they are asked."""
    registered = [drafter for plugin in plugins() for drafter in plugin.drafters]
    return {drafter.name: drafter for drafter in (*registered, *DRAFTERS)}


def foreign_flags(family: Family) -> list[Flag[Any]]:
    """The flags of plugins that serve other families, and not this one."""
    others = [plugin for plugin in plugins() if plugin.families and family not in plugin.families]
    return [flag for plugin in others for flag in plugin.flags]


def find_family(model_type: str) -> Family:
    """The family that serves a config.json's `model_type`. An outside one beats a built-in one."""
    served = {name: family for family in all_families() for name in family.model_types}
    if model_type in served:
        return served[model_type]
    supported = ", ".join(sorted(served)) or "none (is Arc installed? Plugins are found by entry point)"
    raise ArcError(
        "; ".join([f"no plugin serves model_type {model_type!r}; supported: {supported}", *failures()])
    )
