"""Fills a model that was built on the meta device, from a checkpoint or with dummy weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from arc.layers.experts import Experts
from arc.layers.linear import Linear
from arc.models.causal_lm import Loadable
from arc.models.stored import stored_tensors
from arc.quant import METHODS
from arc.quant.projection import Projection
from arc.types.ranks import Cut
from arc.weights.checkpoint import Checkpoint
from arc.weights.load import Load, check_headers, fill_dummy, load_weights
from arc.weights.shard import StoredTensor

Stored = Mapping[str, StoredTensor]


@contextmanager
def on_meta_device(dtype: str) -> Iterator[None]:
    """Makes the modules that are built meanwhile allocate nothing, and default to this dtype."""
    # As a default, not a cast, so that a parameter that names its own type keeps it.
    usual = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        with torch.device("meta"):
            yield
    finally:
        torch.set_default_dtype(usual)


def load_checkpoint(model: Loadable, checkpoint: Checkpoint, device: str) -> None:
    """Moves a model from the meta device, and fills it."""
    stored = match_formats(model, checkpoint)
    load_weights(stored, plan_loads(model.to_empty(device=device), checkpoint.model_id, stored))


def load_dummy(model: Loadable, seed: int, device: str) -> None:
    """Moves a model from the meta device, and fills it with random weights."""
    fill_dummy(checkpoint_tensors(model.to_empty(device=device)), seed)
    for _, module in _linears(model):
        if module.scales is not None:
            module.method.finish_dummy(module.weight, module.scales, module.inputs**-0.5)
    model.finish_dummy()


def match_formats(model: Loadable, checkpoint: Checkpoint) -> Stored:
    """Reads the weights' headers, after any download, and gives each quantised module its stored format."""
    stored, unquantised = stored_tensors(model, checkpoint), METHODS[None]
    for path, module in _linears(model):
        if module.method is not unquantised and not module.method.requantises:
            found = next(module.projections(path, model.stored_name)).stored_method(stored)
            if found not in (unquantised, module.method):
                with torch.device("meta"):
                    module.set_method(found)
    return stored


def plan_loads(model: Loadable, model_id: str, stored: Stored) -> list[Load]:
    """How each of the model's tensors is filled. Refuses a checkpoint whose headers do not match."""
    loads = [Load.copy(name, tensor, cut) for name, tensor, cut in _other_parameters(model)]
    loads += [load for part in projections(model) for load in part.loads(stored)]
    on_other_ranks = {
        model.stored_name(f"{path}.{part}")
        for path, module in model.named_modules()
        if isinstance(module, Experts)
        for part in module.on_other_ranks
    }
    check_headers(
        model_id, stored, loads, lambda name: name.rpartition(".")[0] in on_other_ranks or model.ignores(name)
    )
    return loads


def checkpoint_tensors(model: Loadable) -> dict[str, Tensor]:
    """All that the model holds, by stored name. Unquantised and on one rank, that is a checkpoint."""
    tensors: dict[str, Tensor | None] = {name: tensor for name, tensor, _ in _other_parameters(model)}
    for part in projections(model):
        held = {"weight": part.matrix.weight, "scales": part.matrix.scales, "bias": part.bias}
        tensors |= {part.name(suffix): tensor for suffix, tensor in held.items()}
    return {name: tensor.detach() for name, tensor in tensors.items() if tensor is not None}


def projections(model: Loadable) -> Iterator[Projection]:
    for path, module in _linears(model):
        yield from module.projections(path, model.stored_name)


def _linears(model: Loadable) -> list[tuple[str, Linear]]:
    return [(path, module) for path, module in model.named_modules() if isinstance(module, Linear)]


def _other_parameters(model: Loadable) -> Iterator[tuple[str, Tensor, Cut | None]]:
    """The parameters outside projections. A module that holds a rank's share of one says so in its `cuts`."""
    for path, module in model.named_modules():
        if not isinstance(module, Linear):
            for name, tensor in module.named_parameters(recurse=False):
                stored_name = model.stored_name(f"{path}.{name}" if path else name)
                yield stored_name, tensor, getattr(module, "cuts", {}).get(name)
