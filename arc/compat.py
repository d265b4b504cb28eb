"""Release 0.1's interface for plugins, wherever today's differs. Nothing in Arc itself relies on it.

It has three parts: modules and names that moved, parameters that the blocks no longer have, and the
one-argument `describe` and `build`, which found the build context inside config.json.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from arc.types.context import BuildContext

Class = TypeVar("Class", bound=type)

# A released module, and the modules that hold its names now. One that still exists lists itself.
HOMES = {
    "arc.cache.ring": ["arc.cache.stores.ring"],
    "arc.cache.vectors": ["arc.cache.stores.vectors"],
    "arc.engine.config": ["arc.config.resolve"],
    "arc.engine.options": ["arc.config.options"],
    "arc.kernels.dispatch": ["arc.kernels.dispatch"],
    "arc.kernels.experts": ["arc.kernels.moe.experts"],
    "arc.kernels.heads": ["arc.kernels.attention.heads"],
    "arc.kernels.linear": ["arc.kernels.gemm.linear", "arc.kernels.gemm.activation"],
    "arc.kernels.narrow_linear": ["arc.kernels.gemm.narrow_linear"],
    "arc.kernels.packed_linear": ["arc.kernels.gemm.quant_linear"],
    "arc.kernels.paged_vectors": ["arc.kernels.attention.paged_vectors"],
    "arc.kernels.product": ["arc.kernels.gemm.gemm"],
    "arc.kernels.slots": ["arc.kernels.attention.slots"],
    "arc.kernels.softmax": ["arc.kernels.attention.softmax"],
    "arc.layers.collectives": ["arc.distributed.collectives"],
    "arc.layers.decoder": ["arc.models.decoder"],
    "arc.layers.linear": ["arc.layers.linear"],
    "arc.layers.model": ["arc.models.causal_lm"],
    "arc.layers.rotary": ["arc.layers.rotary"],
    "arc.types.decoder": ["arc.models.config", "arc.types.rope"],
    "arc.types.model": ["arc.models.spec"],
    "arc.types.packing": ["arc.types.layouts", "arc.compat"],
    "arc.types.ranks": ["arc.types.ranks", "arc.compat"],
    "arc.types.status": ["arc.engine.status"],
    "arc.types.stream": ["arc.types.stream", "arc.cache.stores"],
}
RENAMED = {
    "Packing": "WeightLayout",
    "SplitInputs": "RowParallelLinear",
    "SplitOutputs": "ColumnParallelLinear",
    "as_the_first": "broadcast_from_rank0",
    "await_inputs": "pdl_wait",
    "best_places": "top_k_ranks",
    "in_order": "sortable_keys",
    "join_columns": "all_gather_columns",
    "no_tiles": "init_softmax",
    "packed_linear": "quant_linear",
    "release_next": "pdl_launch_dependents",
    "rotary_turns": "rotary_cos_sin",
    "sum_over": "all_reduce_sum",
}
# The blocks that took `packing=` and `ranks=`, with their positional parameters.
BLOCKS = {
    "Attention": ("hidden", "stream", "layer", "bias", "head_norm_eps", "packing"),
    "ColumnParallelLinear": ("inputs", "outputs", "bias", "packing", "ranks"),
    "Experts": ("count", "hidden", "width", "limit", "packing", "names", "ranks"),
    "GatedMLP": ("hidden", "width", "bias", "packing", "ranks"),
    "Head": ("hidden", "vocab_size", "ranks"),
    "Linear": ("inputs", "outputs", "bias", "packing"),
    "RowParallelLinear": ("inputs", "outputs", "bias", "packing", "ranks"),
}
ATTRIBUTES: dict[str, dict[str, Any]] = {
    "DecoderConfig": {
        "packing": property(lambda config: config.build_context.dense_format),
        "mlp_packing": lambda self, mlp: (
            self.build_context.expert_format if mlp.experts > 1 else self.packing
        ),
    },
    "VectorStore": {"format": property(lambda store: store)},
}
RANKS_KEY, EXPERTS_KEY = "arc_ranks", "arc_experts"


def released(cls: Class) -> Class:
    """Lets a class also be used as it was released."""
    name = cls.__name__
    members = dict(ATTRIBUTES.get(name, {}))
    if name in BLOCKS:
        members["__init__"] = _block_init(vars(cls)["__init__"], name)
    if name in ("Attention", "DecoderLayer"):
        members["forward"] = _forward(vars(cls)["forward"])
    if name == "Family":
        members["__init__"] = _family_init(vars(cls)["__init__"])
    for attribute, value in members.items():
        setattr(cls, attribute, value)
    return cls


def released_context(config: Mapping[str, Any]) -> "BuildContext":
    """The context of a config.json that is read with no other argument."""
    import msgspec

    from arc.quant import rotated
    from arc.quant.declared import declared_formats
    from arc.types.context import BuildContext
    from arc.types.ranks import Ranks

    declared, saved = declared_formats(config), rotated.saved_experts(config)
    return BuildContext(
        ranks=msgspec.convert(config.get(RANKS_KEY, {}), Ranks),
        dense_format=declared.usual,
        stored_expert_format=declared.usual,
        rules=declared.rules,
        requantised=saved.name if saved else None,
    )


def _block_init(init: Callable[..., None], name: str) -> Callable[..., None]:
    from arc.types.context import current_context

    def __init__(self: object, *args: Any, **kwargs: Any) -> None:
        kwargs |= zip(BLOCKS[name][: len(args)], args, strict=True)
        context = current_context()
        if "packing" in kwargs:
            packing = kwargs.pop("packing")
            context = replace(context, dense_format=packing, stored_expert_format=packing, requantised=None)
            kwargs |= {"role": "dense"} if name == "Linear" else {}
        if isinstance(kwargs.get("ranks"), Mapping):
            kwargs["part_ranks"] = kwargs.pop("ranks")
        with replace(context, ranks=kwargs.pop("ranks", context.ranks)).active():
            init(self, **kwargs)

    return __init__


def _forward(method: Callable[..., Any]) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        if "turns" in kwargs:
            kwargs["cos_sin"] = kwargs.pop("turns")
        return method(*args, **kwargs)

    return forward


def _family_init(init: Callable[..., None]) -> Callable[..., None]:
    import msgspec

    from arc.quant import METHODS, rotated
    from arc.types.context import BuildContext

    def with_context(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(config: Mapping[str, Any], context: BuildContext) -> Any:
            added = {RANKS_KEY: msgspec.to_builtins(context.ranks)}
            if isinstance(method := METHODS[context.requantised], rotated.Rotated):
                added[EXPERTS_KEY] = rotated.config_entry(method)
            with BuildContext().active():  # its blocks are whole and unquantised unless it says otherwise
                return function({**config, **added})

        return call

    def __init__(self: object, **fields: Any) -> None:
        for hook in ("describe", "build"):
            if hook in fields and not _takes_context(fields[hook]):
                fields = {"quantisations": (), **fields, hook: with_context(fields[hook])}
        if pin := fields.pop("ring_pin", None):  # pinning changes no result
            fields["adjust_flags"] = lambda flags: flags.override(pin, True, "only Ring(pinned=False) unpins")
        init(self, **fields)

    return __init__


def _takes_context(function: Callable[..., Any]) -> bool:
    """Whether it requires a second argument. An optional one was the plugin's own affair."""
    try:
        inspect.signature(function).bind({})
    except TypeError:
        return True
    except ValueError:  # a built-in, which has no signature
        pass
    return False


def _look_up(released: str, name: str) -> Any:
    for home in HOMES[released] if not name.startswith("__") else ():
        if (today := RENAMED.get(name, name)) in (names := vars(import_module(home))):
            return names[today]
    raise AttributeError(f"module {released!r} has no attribute {name!r}")


class _Loader(SourceFileLoader):
    """Runs the module's source if it still has any, and lets it answer to its released names."""

    def exec_module(self, module: ModuleType) -> None:
        if self.name in HOMES[self.name]:
            super().exec_module(module)
        vars(module)["__getattr__"] = partial(_look_up, self.name)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in HOMES:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
