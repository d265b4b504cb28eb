"""What a weight format answers for, and the format of unquantised weights."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.system.lazy import import_on_use
from arc.types.context import Fp8Activations
from arc.types.layouts import BITS, BLOCK, STRIP_ROWS, WeightLayout

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.kernels.formats.fp8_inputs import Fp8Inputs
    from arc.kernels.formats.weight_codes import dequantise
    from arc.kernels.formats.weight_layout import Matrix
    from arc.kernels.gemm.activation import silu_gate
    from arc.kernels.gemm.linear import linear
    from arc.kernels.gemm.narrow_linear import is_narrow, narrow_linear
    from arc.kernels.gemm.quant_linear import quant_linear, sums_as_plain
    from arc.weights.load import Source

import_on_use(__name__)

# The type in which a checkpoint stores a projection's "weight", "scales" and so on; None if it has none.
StoredType = Callable[[str], str | None]


class QuantMethod(ABC):
    """One way to store a matrix: how to recognise it, size it, load it and multiply by it."""

    name: str | None
    layout: WeightLayout  # in which it is held; repacking to it changes no value
    scale_bytes: float  # held for each row and group of 128 inputs
    row_bytes = 0  # held besides for each row
    precision: str | None = None  # what a listing of models calls it, if there is a word
    grain = (1, 1)  # the rows and inputs at whose multiples the stored tensors can be cut
    unread: tuple[str, ...] = ()  # tensors that may be stored beside the sources, and that Arc has no use for
    needs_declaring = False  # its tensors look like another format's, so only a config can choose it
    rounds_inputs = False  # to FP8; see `with_activations`
    requantises = False  # it is made from any other format by `quantise`, so it is used only on request

    @abstractmethod
    def is_stored(self, stored_type: StoredType) -> bool:
        """Whether a projection's stored tensors are in this format."""

    def with_activations(self, mode: Fp8Activations) -> QuantMethod:
        """The format as it is held under this value of --fp8-activations."""
        return self

    @property
    def bits(self) -> int:
        return BITS[self.layout]

    def bytes_per_weight(self, itemsize: int) -> float:
        """The memory that a weight takes, with its share of the scales. `itemsize` is the model's dtype's."""
        return self.bits / 8 + self.scale_bytes / BLOCK

    def overhead(self, inputs: int) -> float:
        """The bytes that a weight takes beyond those, for its row's padding and scale."""
        return (-inputs % BLOCK * self.bytes_per_weight(0) + self.row_bytes) / inputs

    def held_as(self, rows: int, inputs: int) -> QuantMethod | None:
        """The method that repacks and holds a matrix of this shape. With None, loading expands it."""
        return None if rows % STRIP_ROWS else self

    @abstractmethod
    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        """The stored tensors, by what follows the projection's name, in the order that `repack` takes."""

    def implied(self, rows: int, inputs: int) -> dict[str, Tensor]:
        """Tensors that may be stored beside the sources, if they have these values."""
        return {}

    @abstractmethod
    def repack(self, *stored: Tensor) -> tuple[Tensor, ...]:
        """The words and scales of a `Matrix`, from the stored tensors."""

    def dequantise(self, *stored: Tensor) -> Tensor:
        """The float32 matrix that the stored tensors stand for."""
        words, scales = self.repack(*stored)
        return dequantise(Matrix(words, scales, self.layout), torch.float32)

    def quantise(self, weight: Tensor) -> tuple[Tensor, ...]:
        """Rounds a matrix to this format's stored tensors. Only a method that `requantises` can."""
        raise NotImplementedError

    def empty(self, rows: int, inputs: int) -> Matrix:
        groups = math.ceil(inputs / BLOCK)
        words = torch.empty(rows // STRIP_ROWS, groups, 64 * self.bits, dtype=torch.int32)
        return Matrix(words, self.empty_scales(rows, groups), self.layout, -inputs % BLOCK)

    def empty_scales(self, rows: int, groups: int) -> Tensor:
        return torch.empty(rows // 16, groups, 16, dtype=torch.int32)

    @abstractmethod
    def finish_dummy(self, words: Tensor, scales: Tensor, rms: float) -> None:
        """Makes random bits into weights whose root mean square is about `rms`."""

    def linear(self, x: Tensor | Fp8Inputs, matrix: Matrix, bias: Tensor | None, gated: bool) -> Tensor:
        """Computes `x @ matrix.T + bias`, and if `gated`, SwiGLU over the two halves of that."""
        if bias is None:
            return self.matmul(x, matrix, gated)
        y = self.matmul(x, matrix, gated=False) + bias
        return silu_gate(y) if gated else y

    def matmul(self, x: Tensor | Fp8Inputs, matrix: Matrix, gated: bool) -> Tensor:
        """As `linear`, without a bias. A token's bits must not depend on the other tokens."""
        return quant_linear(x, matrix, gated)

    def may_use_cublas(self, matrix: Matrix) -> bool:
        """Whether start-up should compare cuBLAS with Arc's kernel at this shape."""
        return sums_as_plain(matrix)


class Unquantised(QuantMethod):
    """Floats of any type, held in the model's dtype."""

    name = None

    def is_stored(self, stored_type: StoredType) -> bool:
        return stored_type("weight") in ("F64", "F32", "F16", "BF16")

    def bytes_per_weight(self, itemsize: int) -> float:
        return itemsize

    def overhead(self, inputs: int) -> float:
        return 0

    def held_as(self, rows: int, inputs: int) -> QuantMethod | None:
        return self

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {"weight": Source((rows, inputs), torch.float32)}

    def repack(self, *stored: Tensor) -> tuple[Tensor, ...]:
        return stored

    def dequantise(self, *stored: Tensor) -> Tensor:
        return stored[0]

    def empty(self, rows: int, inputs: int) -> Matrix:
        return Matrix(torch.empty(rows, inputs))

    def finish_dummy(self, words: Tensor, scales: Tensor, rms: float) -> None:
        """Random floats are weights as they are."""

    def may_use_cublas(self, matrix: Matrix) -> bool:
        return True

    def matmul(self, x: Tensor | Fp8Inputs, matrix: Matrix, gated: bool) -> Tensor:
        assert not isinstance(x, tuple), "only FP8 weights take rounded inputs"
        if is_narrow(matrix.weight) and not gated:
            return narrow_linear(x, matrix.weight)
        return linear(x, matrix.weight, gated)
