"""Projections, whole or split among ranks, and the gated MLP made of them. Sizes are the whole model's."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arc.distributed.collectives import all_gather_columns, all_reduce_sum
from arc.kernels.gemm.linear import linear, silu_gate
from arc.kernels.gemm.narrow_linear import is_narrow, narrow_linear
from arc.kernels.gemm.quant_linear import quant_linear
from arc.kernels.gemm.weight_layout import Matrix
from arc.quant.method import FORMS
from arc.quant.projection import Projection
from arc.types.packing import QuantFormat
from arc.types.ranks import ALONE, Cut, Ranks

Outputs = int | Mapping[str, int]


class Linear(nn.Module):
    """Given named `outputs`, it stacks those siblings of a checkpoint and computes them in one product."""

    def __init__(
        self, inputs: int, outputs: Outputs, bias: bool = False, packing: QuantFormat | None = None
    ) -> None:
        super().__init__()
        self.parts = {"": outputs} if isinstance(outputs, int) else dict(outputs)
        self.part_cuts: dict[str, Cut] = {}
        self.inputs, self.rows = inputs, sum(self.parts.values())
        self.hold(packing)
        self.bias = nn.Parameter(torch.empty(self.rows)) if bias else None

    def hold(self, packing: QuantFormat | None) -> None:
        """Makes an empty matrix of this format."""
        self.packing, shape = packing, (self.rows, self.inputs)
        weight, scales, _ = FORMS[packing].empty(*shape) if packing else Matrix(torch.empty(shape))
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.scales = None if scales is None else nn.Parameter(scales, requires_grad=False)

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.weight, self.scales, self.packing)

    def forward(self, x: Tensor, gated: bool = False) -> Tensor:
        return self._gemm(x, self.bias, gated)

    def _gemm(self, x: Tensor, bias: Tensor | None, gated: bool = False) -> Tensor:
        if bias is not None:
            y = quant_linear(x, self.matrix) + bias if self.packing else F.linear(x, self.weight, bias)
            return silu_gate(y) if gated else y
        if self.packing:
            return quant_linear(x, self.matrix, gated)
        if is_narrow(self.weight) and not gated:
            return narrow_linear(x, self.weight)
        return linear(x, self.weight, gated)

    def projections(self, path: str, stored_name: Callable[[str], str]) -> Iterator[Projection]:
        """Each part as a checkpoint knows it, with its share of the matrix and of the bias."""
        parent, start, matrix = path[: path.rfind(".") + 1], 0, self.matrix
        for part, rows in self.parts.items():
            yield Projection(
                partial(_tensor_name, stored_name, parent + part if part else path),
                matrix.part(start, rows),
                None if self.bias is None else self.bias[start : start + rows],
                self.part_cuts.get(part),
            )
            start += rows


def _tensor_name(stored_name: Callable[[str], str], projection: str, suffix: str) -> str:
    return stored_name(f"{projection}.{suffix}")


class ColumnParallelLinear(Linear):
    """Each rank computes its own span of every part's outputs. `ranks` may differ by part."""

    def __init__(
        self,
        inputs: int,
        outputs: Outputs,
        bias: bool = False,
        packing: QuantFormat | None = None,
        ranks: Ranks | Mapping[str, Ranks] = ALONE,
    ) -> None:
        parts = {"": outputs} if isinstance(outputs, int) else outputs
        cuts = {part: Cut(0, ranks if isinstance(ranks, Ranks) else ranks[part]) for part in parts}
        super().__init__(
            inputs, {part: cuts[part].ranks.share(n) for part, n in parts.items()}, bias, packing
        )
        self.part_cuts = cuts


class RowParallelLinear(Linear):
    """Each rank multiplies its own span of the inputs, and all get the sum."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = False,
        packing: QuantFormat | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        super().__init__(ranks.share(inputs), outputs, bias, packing)
        self.ranks, self.part_cuts = ranks, {"": Cut(1, ranks)}

    def forward(self, x: Tensor, gated: bool = False) -> Tensor:
        return all_reduce_sum(self.ranks, self.term(x))

    def term(self, x: Tensor) -> Tensor:
        """This rank's term of the sum."""
        return self._gemm(x, None if self.ranks.index else self.bias)


class Head(ColumnParallelLinear):
    """Hidden states to the logits of the whole vocabulary."""

    def __init__(self, hidden: int, vocab_size: int, ranks: Ranks = ALONE) -> None:
        super().__init__(hidden, vocab_size, ranks=ranks.dividing(vocab_size))
        self.ranks = ranks.dividing(vocab_size)

    def forward(self, x: Tensor, gated: bool = False) -> Tensor:
        return all_gather_columns(self.ranks, super().forward(x))


def tied_logits(hidden: Tensor, embeddings: Tensor, ranks: Ranks) -> Tensor:
    """As a `Head` whose weight is the embedding table, which every rank holds whole."""
    ranks = ranks.dividing(len(embeddings))
    return all_gather_columns(ranks, linear(hidden, embeddings[ranks.span(len(embeddings))]))


class GatedMLP(nn.Module):
    def __init__(
        self,
        hidden: int,
        width: int,
        bias: bool = False,
        packing: QuantFormat | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        super().__init__()
        self.gate_up_proj = ColumnParallelLinear(
            hidden, {"gate_proj": width, "up_proj": width}, bias, packing, ranks
        )
        self.down_proj = RowParallelLinear(width, hidden, bias, packing, ranks)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x, gated=True))
