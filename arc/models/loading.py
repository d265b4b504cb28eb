"""Fills a model that was built on the meta device, from a checkpoint or with dummy weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import structlog
import torch
from torch import Tensor

from arc.layers.experts import Experts
from arc.layers.linear import Linear
from arc.models.causal_lm import Loadable
from arc.models.stored import stored_tensors
from arc.quant import METHODS
from arc.quant.method import QuantMethod
from arc.quant.projection import Projection
from arc.types.errors import ArcError
from arc.types.ranks import Cut
from arc.weights.checkpoint import Checkpoint
from arc.weights.load import Load, check_headers, fill_dummy, load_weights
from arc.weights.shard import StoredTensor

Stored = Mapping[str, StoredTensor]
CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale")  # calibrated for another engine's FP8 cache
log = structlog.get_logger()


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
    load_weights(stored, plan_loads(_allocate(model, device), checkpoint.model_id, stored))


def load_dummy(model: Loadable, seed: int, device: str) -> None:
    """Moves a model from the meta device, and fills it with random weights."""
    for path, module in linears(model):
        _hold(path, module, [(part, part.declared) for part in module.projections(path, model.stored_name)])
    fill_dummy(checkpoint_tensors(_allocate(model, device)), seed)
    for module in (holder for _, linear in linears(model) for holder in linear.holders):
        if module.scales is not None:
            module.method.finish_dummy(module.weight, module.scales, module.inputs**-0.5)
    model.finish_dummy()


def _allocate(model: Loadable, device: str) -> Loadable:
    """As `to_empty`, whose `empty_like` on the meta device would import sympy."""
    return model._apply(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device))


def match_formats(model: Loadable, checkpoint: Checkpoint) -> Stored:
    """Reads the weights' headers, after any download, and gives each module its stored formats."""
    stored = stored_tensors(model, checkpoint)
    hold_as_stored(model, checkpoint.model_id, stored)
    return stored


def hold_as_stored(model: Loadable, model_id: str, stored: Stored) -> None:
    """Gives each module the formats that its tensors show, and says where those are not the config's."""
    found: dict[str, tuple[QuantMethod, QuantMethod]] = {}
    for path, module in linears(model):
        parts = [(part, part.stored_method(stored)) for part in module.projections(path, model.stored_name)]
        if module.role:  # a config's targets cover routers and the like, which the tools then leave out
            found |= {part.name("weight"): (part.declared, method) for part, method in parts}
        _hold(path, module, parts)
    _confirm(model_id, found)
    if skipped := sum(name.endswith(CACHE_SCALES) for name in stored):
        log.warning(f"{skipped} k_scale and v_scale tensors are skipped: no cache type of Arc uses them")


def _confirm(model_id: str, found: Mapping[str, tuple[QuantMethod, QuantMethod]]) -> None:
    """Compares declared formats with stored ones. Some tools leave a module out, and do not say so."""
    surprises = [
        f"{name} is stored as {stored.name or 'plain floats'}, not as {declared.name}"
        for name, (declared, stored) in found.items()
        if declared.name and not declared.requantises and stored is not declared
    ]
    if surprises and not any(stored.name for _, stored in found.values()):
        raise ArcError(f"{model_id} does not match its config.json: {surprises[0]}, and none is quantised")
    if surprises:
        log.warning(f"{len(surprises)} projections differ from what config.json says: {surprises[0]}")


def plan_loads(model: Loadable, model_id: str, stored: Stored) -> list[Load]:
    """How each of the model's tensors is filled. Refuses a checkpoint whose headers do not match."""
    loads = [Load.copy(name, tensor, cut) for name, tensor, cut in _other_parameters(model)]
    unread: set[str] = set()
    for part in projections(model):
        method = part.stored_method(stored)
        loads += part.loads(method, stored)
        unread.update(map(part.name, method.unread))
    on_other_ranks = {
        model.stored_name(f"{path}.{part}")
        for path, module in model.named_modules()
        if isinstance(module, Experts)
        for part in module.on_other_ranks
    }

    def is_ignored(name: str) -> bool:
        elsewhere = name.rpartition(".")[0] in on_other_ranks
        return elsewhere or name in unread or name.endswith(CACHE_SCALES) or model.ignores(name)

    check_headers(model_id, stored, loads, is_ignored)
    return loads


def checkpoint_tensors(model: Loadable) -> dict[str, Tensor]:
    """All that the model holds, by stored name. Unquantised and on one rank, that is a checkpoint."""
    tensors: dict[str, Tensor | None] = {name: tensor for name, tensor, _ in _other_parameters(model)}
    for part in projections(model):
        held = {"weight": part.matrix.weight, "scales": part.matrix.scales, "bias": part.bias}
        tensors |= {part.name(suffix): tensor for suffix, tensor in held.items()}
    return {name: tensor.detach() for name, tensor in tensors.items() if tensor is not None}


def projections(model: Loadable) -> Iterator[Projection]:
    for path, module in linears(model):
        yield from module.projections(path, model.stored_name)


def linears(model: Loadable) -> list[tuple[str, Linear]]:
    """The projections, without their pieces."""
    modules = model.named_modules()
    return [
        (path, module) for path, module in modules if isinstance(module, Linear) and ".pieces." not in path
    ]


def _hold(path: str, module: Linear, parts: list[tuple[Projection, QuantMethod]]) -> None:
    """Gives a module the formats in which it holds parts that are stored in these."""
    methods = [_held_method(module, part, stored_as) for part, stored_as in parts]
    if module.role == "expert" and len(set(methods)) > 1:  # one kernel reads them all
        log.warning(f"the experts of {path} differ in format, and are expanded to --dtype")
        methods = [METHODS[None]] * len(methods)
    with torch.device("meta"):
        module.set_methods(methods)


def _held_method(module: Linear, part: Projection, stored_as: QuantMethod) -> QuantMethod:
    context = module.context
    if not module.role or not (context.dense_format or context.expert_format):
        return METHODS[None]
    if module.role == "expert" and context.requantised:
        return METHODS[context.requantised]
    method = part.declared if part.declared.requantises else stored_as
    return method.held_as(part.matrix.rows, module.inputs) or METHODS[None]


def _other_parameters(model: Loadable) -> Iterator[tuple[str, Tensor, Cut | None]]:
    """The parameters outside projections. A module that holds a rank's share of one says so in its `cuts`."""
    for path, module in model.named_modules():
        if not isinstance(module, Linear):
            for name, tensor in module.named_parameters(recurse=False):
                stored_name = model.stored_name(f"{path}.{name}" if path else name)
                yield stored_name, tensor, getattr(module, "cuts", {}).get(name)
