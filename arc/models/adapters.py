"""Reads LoRA adapters for a model: finds each module's projection, and takes this rank's share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from arc.layers.linear import Linear
from arc.layers.lora import AdapterPool, LoraLayer, PackedAdapter
from arc.models.causal_lm import CausalLM
from arc.models.loading import linears
from arc.models.stored import usual_name
from arc.types.errors import ArcError
from arc.types.ranks import Cut
from arc.weights.adapter import MERGE, Adapter, LoraPair
from arc.weights.load import Reader, Source, fill_dummy

CPU = torch.device("cpu")


class _Target(NamedTuple):
    """A projection that an adapter may change: one part of a `Linear`."""

    name: str  # in a checkpoint
    linear: Linear
    rows: int
    cut: Cut | None

    def sources(self, rank: int) -> tuple[Source, Source]:
        """This rank's share of A and of B. Ranks that split the inputs each add their own term to the sum."""
        a_cut, b_cut = (self.cut if self.cut and self.cut.axis == axis else None for axis in (1, 0))
        return (
            Source((rank, self.linear.inputs), torch.float32, a_cut),
            Source((self.rows, rank), torch.float32, b_cut),
        )


def load_adapters(
    model: CausalLM, adapters: Sequence[Adapter], slots: int, dtype: torch.dtype, device: str
) -> AdapterPool:
    """Loads the adapters, and has each projection that any of them changes apply them.

    The model may still be on the meta device, so that an adapter is refused before the base is downloaded.
    """
    targets = {_plain(target.name): target for target in _targets(model)}
    matched = [_match(model, adapter, targets) for adapter in adapters]
    adapted = {targets[name].linear for pairs in matched for name in pairs}
    targets = {name: target for name, target in targets.items() if target.linear in adapted}
    numbers = {name: number for number, name in enumerate(targets)}
    packed = {}
    for adapter, pairs in zip(adapters, matched, strict=True):
        matrices = {numbers[name]: _read(adapter, pair, targets[name]) for name, pair in pairs.items()}
        packed[adapter.name] = PackedAdapter.of(matrices, len(targets), dtype, pinned=device != "cpu")
        if not packed[adapter.name].weights.isfinite().all():
            raise ArcError(f"{adapter.source} has values that are not finite in {dtype}")
    pool = AdapterPool(packed, slots, device)
    for number, target in enumerate(targets.values()):
        if target.linear.lora is None:  # its first part
            target.linear.lora = LoraLayer(pool, target.name, number, tuple(target.linear.parts.values()))
    return pool


def check_applied(model: CausalLM) -> None:
    """After a pass, refuses adapters on a projection whose weight the family reads in a kernel of its own."""
    for _, linear in linears(model):
        if linear.lora and not linear.lora.was_applied:
            raise ArcError(f"an adapter changes {linear.lora.name}, where Arc cannot apply it: {MERGE}")


def _targets(model: CausalLM) -> Iterator[_Target]:
    for path, linear in linears(model):
        if linear.role not in ("expert", "head") and not path.startswith("mtp."):
            parts = zip(linear.projections(path, model.stored_name), linear.parts.values(), strict=True)
            for part, rows in parts:
                yield _Target(part.name("weight").removesuffix(".weight"), linear, rows, part.cut)


def _plain(name: str) -> str:
    """A module's name as in a text model. An adapter may have been trained with or without the towers."""
    return name.replace("language_model.", "")


def _match(
    model: CausalLM, adapter: Adapter, targets: Mapping[str, _Target]
) -> Mapping[str, LoraPair | None]:
    """The adapter's pairs by their targets, or None for a dummy's. Refuses those that fit no projection."""
    if adapter.repository is None:
        return {name: None for name, target in targets.items() if target.linear.role == "dense"}
    pairs: dict[str, LoraPair] = {}
    for module, pair in adapter.pairs().items():
        name = _plain(usual_name(model, f"{module}.weight").removesuffix(".weight"))
        if name not in targets or name in pairs:
            raise ArcError(
                f"{adapter.source} has {pair.a.name}, and this model has no such projection that takes an "
                f"adapter. If it is the right base, {MERGE}"
            )
        for tensor, source in zip((pair.a, pair.b), targets[name].sources(pair.rank), strict=True):
            if tensor.shape != source.stored_shape:
                raise ArcError(
                    f"{adapter.source} is for a base of other shapes: {tensor.name} has shape "
                    f"{list(tensor.shape)}, not {list(source.stored_shape)}. Serve it on its own base, "
                    f"or {MERGE}"
                )
        pairs[name] = pair
    return pairs


def _read(adapter: Adapter, pair: LoraPair | None, target: _Target) -> tuple[Tensor, Tensor]:
    """This rank's A, and its B times the scale."""
    if pair is None:
        a, b = (torch.empty(source.shape) for source in target.sources(adapter.max_rank))
        fill_dummy({f"{adapter.name}:{target.name}.A": a, f"{adapter.name}:{target.name}.B": b}, seed=0)
        return a, b / 4
    reader, (a_source, b_source) = Reader({"a": pair.a, "b": pair.b}), target.sources(pair.rank)
    return reader.read("a", a_source, CPU), reader.read("b", b_source, CPU) * pair.scale
