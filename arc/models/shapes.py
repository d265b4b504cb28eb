"""The formats and the size of a model's projections, from their shapes alone."""

from collections.abc import Iterable
from typing import NamedTuple

from arc.models.spec import Weights
from arc.quant import METHODS
from arc.quant.method import QuantMethod
from arc.types.context import BuildContext, Role
from arc.types.errors import ArcError
from arc.types.layouts import BLOCK
from arc.types.ranks import Cut, Ranks


class Shape(NamedTuple):
    """One of a checkpoint's projections, with the whole model's sides."""

    name: str  # as in a text model's checkpoint: model.layers.0.mlp.up_proj
    rows: int
    inputs: int
    cut: Cut | None = None
    role: Role = "dense"
    held: float = 1  # how many like it a rank holds: one expert stands for all
    read: float = 1  # and how many of those a token's step reads

    @property
    def share(self) -> tuple[int, int]:
        """The sides that one rank holds."""
        if self.cut is None:
            return self.rows, self.inputs
        count = self.cut.ranks.count
        return (self.rows, self.inputs // count) if self.cut.axis else (self.rows // count, self.inputs)


def mlp_shapes(
    name: str, hidden: int, ranks: Ranks, width: int, experts: int = 1, active: int = 1
) -> list[Shape]:
    """The projections of a gated MLP, whose width the ranks share; or of experts, which each holds whole."""
    sides = {"gate_proj": (width, hidden, 0), "up_proj": (width, hidden, 0), "down_proj": (hidden, width, 1)}
    if experts == 1:
        return [Shape(f"{name}.{part}", n, k, Cut(axis, ranks)) for part, (n, k, axis) in sides.items()]
    held, read = experts / ranks.count, active / ranks.count
    return [Shape(f"{name}.0.{part}", n, k, None, "expert", held, read) for part, (n, k, _) in sides.items()]


def can_cut(context: BuildContext, shapes: Iterable[Shape]) -> bool:
    """Whether each share is whole groups of the stored tensors, and stays packed if the whole does."""
    for shape in shapes:
        if shape.cut and shape.cut.ranks.count > 1:
            method, axis = METHODS[context.format_of(shape.name, shape.role)], shape.cut.axis
            if shape.share[axis] % method.grain[axis]:
                return False
            if method.held_as(shape.rows, shape.inputs) and not method.held_as(*shape.share):
                return False
    return True


def weights_of(context: BuildContext, shapes: Iterable[Shape]) -> list[Weights]:
    """What a rank holds and reads of these projections, by format."""
    counts: dict[tuple[str | None, float], tuple[float, float]] = {}
    for shape in shapes:
        method, (rows, inputs) = _held_method(context, shape), shape.share
        key = (method.name, method.overhead(inputs))
        held, read = counts.get(key, (0, 0))
        counts[key] = (held + shape.held * rows * inputs, read + shape.read * rows * inputs)
    return [
        Weights(name, int(held), int(read), overhead) for (name, overhead), (held, read) in counts.items()
    ]


def one_expert(context: BuildContext, shapes: Iterable[Shape]) -> Weights:
    """An expert's three projections as one. If their formats differ, it has the first's."""
    parts = weights_of(context, (shape._replace(held=1) for shape in shapes))
    held = sum(part.held for part in parts)
    return Weights(parts[0].packing, held, 0, sum(part.overhead * part.held for part in parts) / held)


def shape_notices(context: BuildContext, shapes: Iterable[Shape]) -> list[str]:
    """Says which quantised projections have sides that their format's kernels cannot take."""
    losses: dict[str, list[Shape]] = {}
    for shape in shapes:
        declared, held = METHODS[context.format_of(shape.name, shape.role)], _held_method(context, shape)
        if declared.name and not held.name:
            losses.setdefault("are expanded to --dtype", []).append(shape)
        elif held is not declared and declared.with_activations(context.fp8_activations).rounds_inputs:
            losses.setdefault("take no FP8 activations", []).append(shape)
    return [
        f"{len(alike)} quantised projections {loss}, for their sides: "
        f"{alike[0].name} is {alike[0].rows} x {alike[0].inputs}"
        for loss, alike in losses.items()
    ]


def _held_method(context: BuildContext, shape: Shape) -> QuantMethod:
    method = METHODS[context.format_of(shape.name, shape.role)]
    if held := method.held_as(*shape.share):
        return held
    if shape.role == "expert" and context.requantised:
        side = next(side for side in shape.share if side % BLOCK)
        raise ArcError(f"{method.name} weights need widths that are multiples of {BLOCK}, not {side}")
    return METHODS[None]
