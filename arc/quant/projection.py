"""One projection's way from the format in which it is stored to the one in which a model holds it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from arc.kernels.formats.weight_layout import Matrix
from arc.quant import METHODS
from arc.quant.method import QuantMethod
from arc.types.errors import ArcError
from arc.types.layouts import BLOCK
from arc.types.ranks import Cut
from arc.weights.load import Load, Source
from arc.weights.shard import StoredTensor, same_shape

Stored = Mapping[str, StoredTensor]
SLAB_WEIGHTS = 2**24  # converted at a time, since unpacked codes take several times the room of packed ones


@dataclass(frozen=True)
class Projection:
    name: Callable[[str], str]  # a checkpoint's name for its "weight", its "bias" and so on
    declared: QuantMethod  # in which the config says that it is stored
    method: QuantMethod  # of `matrix`
    matrix: Matrix
    bias: Tensor | None
    cut: Cut | None  # of [rows, inputs]

    def stored_method(self, stored: Stored) -> QuantMethod:
        """The format that the checkpoint's tensors show. Some configs do not say, and some are wrong.

        If the tensors are whole in no format, it is the nearest, so that the error names what they lack.
        """

        def stored_type(suffix: str) -> str | None:
            tensor = stored.get(self.name(suffix))
            return tensor.dtype if tensor else None

        def is_whole(method: QuantMethod) -> bool:
            return all(
                name in stored and same_shape(stored[name].shape, source.stored_shape)
                for name, source in self.sources(method).items()
            )

        usual = [self.declared, self.method] if self.method.requantises else [self.declared]
        for method in usual:
            if method.is_stored(stored_type) and is_whole(method):
                return method
        others = (each for each in METHODS.values() if not (each.needs_declaring or each.requantises))
        found = [each for each in (*usual, *others) if each.is_stored(stored_type)]
        if not found:
            return METHODS[None] if self.declared.requantises else self.declared
        # Never one that reads fewer tensors than the nearest: lost zero points do not make weights symmetric.
        counts = {each: len(self.sources(each)) for each in found}
        whole = [each for each in found if is_whole(each) and counts[each] >= counts[found[0]]]
        return max(whole, key=counts.__getitem__, default=found[0])

    def sources(self, method: QuantMethod) -> dict[str, Source]:
        """What this rank reads of a checkpoint in that format, by tensor name."""
        sources = method.sources(self.matrix.rows, self.matrix.inputs)
        if self.cut and self.cut.ranks.count > 1:
            for suffix, whole in method.sources(*self._whole_sides()).items():
                if (axis := _growing_axis(sources[suffix], whole)) is not None:
                    sources[suffix] = sources[suffix]._replace(cut=self.cut._replace(axis=axis))
        return {self.name(suffix): source for suffix, source in sources.items()}

    def loads(self, source: QuantMethod, stored: Stored) -> list[Load]:
        """How the matrix and the bias are filled, and what else is checked, from tensors in that format."""
        self._check_cut(source)
        loads = [self._matrix_load(source)]
        if self.bias is not None:
            row_cut = self.cut if self.cut and self.cut.axis == 0 else None
            loads.append(Load.copy(self.name("bias"), self.bias, row_cut))
        for suffix, values in source.implied(*self._whole_sides()).items():
            if (name := self.name(suffix)) in stored and not any(name in load.sources for load in loads):
                check = partial(_check_implied, name, values)
                loads.append(Load({name: Source(tuple(values.shape), values.dtype)}, (), check))
        return loads

    def _check_cut(self, source: QuantMethod) -> None:
        """Refuses a share that ends within a group, in a format of which the config gave no warning."""
        if self.cut and self.cut.ranks.count > 1:
            side, grain = self._whole_sides()[self.cut.axis], source.grain[self.cut.axis]
            if side > grain and self.cut.ranks.share(side) % grain:
                raise ArcError(
                    f"--tp would cut {self.name('weight')} within its {source.name} groups of {grain}"
                )

    def _whole_sides(self) -> list[int]:
        sides = [self.matrix.rows, self.matrix.inputs]
        if self.cut:
            sides[self.cut.axis] *= self.cut.ranks.count
        return sides

    def _matrix_load(self, source: QuantMethod) -> Load:
        held, matrix = self.method, self.matrix
        if matrix.scales is None and source is held:
            return Load.copy(self.name("weight"), matrix.weight, self.cut)
        step = max(1, SLAB_WEIGHTS // matrix.inputs // BLOCK) * BLOCK
        slabs = {start: min(step, matrix.rows - start) for start in range(0, matrix.rows, step)}

        def convert(*stored: Tensor) -> Iterator[Tensor]:
            try:
                for start, rows in slabs.items():
                    yield from _converted(source, held, self._rows_of(source, stored, start, start + rows))
            except ArcError as error:
                raise ArcError(f"{self.name('weight')}: {error}") from None

        parts = (matrix.part(start, rows) for start, rows in slabs.items())
        targets = tuple(each for part in parts for each in (part.weight, part.scales) if each is not None)
        return Load(self.sources(source), targets, convert)

    def _rows_of(self, method: QuantMethod, stored: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
        """The share of each stored tensor that stands for these rows."""
        before, through = (method.sources(rows, self.matrix.inputs).values() for rows in (start, stop))
        shares = []
        for tensor, first, last in zip(stored, before, through, strict=True):
            if (axis := _growing_axis(first, last)) is not None:
                tensor = tensor.narrow(axis, first.shape[axis], last.shape[axis] - first.shape[axis])
            shares.append(tensor)
        return shares


def _growing_axis(smaller: Source, larger: Source) -> int | None:
    """Where a stored tensor grows with one side of its matrix; None if it does not, as a lone scale."""
    return next((axis for axis, size in enumerate(smaller.shape) if size != larger.shape[axis]), None)


def _converted(source: QuantMethod, held: QuantMethod, stored: Sequence[Tensor]) -> Sequence[Tensor]:
    if held.name is None:
        return [source.dequantise(*stored)]
    if held.requantises and source.name != held.name:
        stored = held.quantise(source.dequantise(*stored))
    return held.repack(*stored)


def _check_implied(name: str, expected: Tensor, found: Tensor) -> tuple[Tensor, ...]:
    if not torch.equal(found, expected):
        raise ArcError(f"{name} is not what config.json implies, and Arc cannot apply it")
    return ()
