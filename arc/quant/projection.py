"""One projection's way from the format in which it is stored to the one in which a model holds it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from arc.kernels.gemm.weight_layout import Matrix
from arc.quant import METHODS
from arc.quant.method import QuantMethod
from arc.types.ranks import Cut
from arc.weights.load import Load, Source
from arc.weights.shard import StoredTensor


@dataclass(frozen=True)
class Projection:
    name: Callable[[str], str]  # a checkpoint's name for its "weight", its "bias" and so on
    method: QuantMethod  # of `matrix`
    matrix: Matrix
    bias: Tensor | None
    cut: Cut | None  # of [rows, inputs]

    def stored_method(self, stored: Mapping[str, StoredTensor]) -> QuantMethod:
        """The format that the checkpoint's tensors show, since some configs do not say."""

        def stored_type(suffix: str) -> str | None:
            tensor = stored.get(self.name(suffix))
            return tensor.dtype if tensor else None

        candidates = [self.method, *(each for each in METHODS.values() if not each.requantises)]
        return next((each for each in candidates if each.is_stored(stored_type)), METHODS[None])

    def sources(self, method: QuantMethod) -> dict[str, Source]:
        """What this rank reads of a checkpoint in that format, by tensor name."""
        cut = self.cut
        if cut and method.transposed:
            cut = cut._replace(axis=1 - cut.axis)
        sources = method.sources(self.matrix.rows, self.matrix.inputs)
        return {self.name(suffix): source._replace(cut=cut) for suffix, source in sources.items()}

    def loads(self, stored: Mapping[str, StoredTensor]) -> list[Load]:
        """How the matrix and the bias are filled."""
        loads = [self._matrix_load(self.stored_method(stored))]
        if self.bias is not None:
            row_cut = self.cut if self.cut and self.cut.axis == 0 else None
            loads.append(Load.copy(self.name("bias"), self.bias, row_cut))
        return loads

    def _matrix_load(self, source: QuantMethod) -> Load:
        held, weight, scales = self.method, self.matrix.weight, self.matrix.scales
        if scales is None and source is held:
            return Load.copy(self.name("weight"), weight, self.cut)
        if scales is None:
            return Load(self.sources(source), (weight,), lambda *stored: [source.dequantise(*stored)])
        if source is held or not held.requantises:  # nothing is rounded unasked: a mismatch is refused
            return Load(self.sources(held), (weight, scales), held.repack)

        def requantise(*stored: Tensor) -> tuple[Tensor, ...]:
            return held.repack(*held.quantise(source.dequantise(*stored)))

        return Load(self.sources(source), (weight, scales), requantise)
