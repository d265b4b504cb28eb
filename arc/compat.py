"""The names under which release 0.1 offered things that have since moved or been renamed.

Plugins written for that release keep importing them from there. Nothing in Arc itself does.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# A released module, and the modules that hold its names now. One that still exists lists itself.
HOMES = {
    "arc.cache.ring": ["arc.cache.stores.ring"],
    "arc.cache.vectors": ["arc.cache.stores.vectors"],
    "arc.engine.config": ["arc.config.resolve"],
    "arc.engine.options": ["arc.config.options"],
    "arc.kernels.dispatch": ["arc.kernels.dispatch"],
    "arc.kernels.experts": ["arc.kernels.moe.experts"],
    "arc.kernels.heads": ["arc.kernels.attention.heads"],
    "arc.kernels.linear": ["arc.kernels.gemm.linear"],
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
}
RENAMED = {
    "SplitInputs": "RowParallelLinear",
    "SplitOutputs": "ColumnParallelLinear",
    "as_the_first": "broadcast_from_rank0",
    "await_inputs": "pdl_wait",
    "join_columns": "all_gather_columns",
    "packed_linear": "quant_linear",
    "release_next": "pdl_launch_dependents",
    "rotary_turns": "rotary_cos_sin",
    "sum_over": "all_reduce_sum",
}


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
