"""Projections, whole or split among ranks, and the gated MLP made of them. Sizes are the whole model's."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from arc.compat import released
from arc.distributed.collectives import all_gather_columns, all_reduce_sum
from arc.kernels.gemm.fp8_inputs import Fp8Inputs, round_inputs
from arc.kernels.gemm.gelu import gelu_gate
from arc.kernels.gemm.linear import linear
from arc.kernels.gemm.weight_layout import Matrix
from arc.quant import METHODS
from arc.quant.method import QuantMethod
from arc.quant.projection import Projection
from arc.types.context import current_context
from arc.types.ranks import Cut, Ranks

Outputs = int | Mapping[str, int]
# Which of the build context's weight formats a projection takes. With None it is never quantised.
Role = Literal["dense", "expert"] | None


@released
class Linear(nn.Module):
    """A projection that every rank holds whole.

    Given named `outputs`, it stacks those siblings of a checkpoint and computes them in one GEMM.
    """

    def __init__(self, inputs: int, outputs: Outputs, bias: bool = False, *, role: Role = None) -> None:
        super().__init__()
        self.parts = {"": outputs} if isinstance(outputs, int) else dict(outputs)
        self.part_cuts: dict[str, Cut] = {}
        self.inputs, self.rows, self.role = inputs, sum(self.parts.values()), role
        context = current_context()
        self._fp8_activations = context.fp8_activations
        formats = {None: None, "dense": context.dense_format, "expert": context.expert_format}
        self.set_method(METHODS[formats[role]])
        self.bias = nn.Parameter(torch.empty(self.rows)) if bias else None

    def set_method(self, method: QuantMethod) -> None:
        """Replaces the matrix by an empty one of this format."""
        method = method.with_activations(self._fp8_activations)
        weight, scales, self._layout = method.empty(self.rows, self.inputs)
        self.method, self.weight = method, nn.Parameter(weight, requires_grad=False)
        self.scales = None if scales is None else nn.Parameter(scales, requires_grad=False)

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.weight, self.scales, self._layout)

    def forward(self, x: Tensor | Fp8Inputs, gated: bool = False) -> Tensor:
        return self.method.linear(x, self.matrix, self.bias, gated)

    def projections(self, path: str, stored_name: Callable[[str], str]) -> Iterator[Projection]:
        """Each part as a checkpoint knows it, with its share of the matrix and of the bias."""
        parent, start, matrix = path[: path.rfind(".") + 1], 0, self.matrix
        for part, rows in self.parts.items():
            name = partial(_tensor_name, stored_name, parent + part if part else path)
            bias = None if self.bias is None else self.bias[start : start + rows]
            yield Projection(name, self.method, matrix.part(start, rows), bias, self.part_cuts.get(part))
            start += rows


def _tensor_name(stored_name: Callable[[str], str], projection: str, suffix: str) -> str:
    return stored_name(f"{projection}.{suffix}")


@released
class ColumnParallelLinear(Linear):
    """Each rank computes its own span of every part's outputs. `part_ranks` splits some parts otherwise."""

    def __init__(
        self,
        inputs: int,
        outputs: Outputs,
        bias: bool = False,
        *,
        role: Role = "dense",
        part_ranks: Mapping[str, Ranks] = {},
    ) -> None:
        parts = {"": outputs} if isinstance(outputs, int) else outputs
        cuts = {part: Cut(0, part_ranks.get(part, current_context().ranks)) for part in parts}
        shares = {part: cuts[part].ranks.share(rows) for part, rows in parts.items()}
        super().__init__(inputs, shares, bias, role=role)
        self.part_cuts = cuts


@released
class RowParallelLinear(Linear):
    """Each rank multiplies its own span of the inputs, and all get the sum."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        ranks = current_context().ranks
        super().__init__(ranks.share(inputs), outputs, bias, role="dense")
        self.ranks, self.part_cuts = ranks, {"": Cut(1, ranks)}

    def forward(self, x: Tensor | Fp8Inputs, gated: bool = False) -> Tensor:
        return all_reduce_sum(self.ranks, self.term(x))

    def term(self, x: Tensor | Fp8Inputs) -> Tensor:
        """This rank's term of the sum. The first rank's has the bias."""
        return self.method.linear(x, self.matrix, None if self.ranks.index else self.bias, gated=False)


@released
class Head(ColumnParallelLinear):
    """Maps hidden states to the logits of the whole vocabulary."""

    def __init__(self, hidden: int, vocab_size: int) -> None:
        ranks = current_context().ranks.dividing(vocab_size)
        super().__init__(hidden, vocab_size, role=None, part_ranks={"": ranks})
        self.ranks = ranks

    def forward(self, x: Tensor | Fp8Inputs, gated: bool = False) -> Tensor:
        return all_gather_columns(self.ranks, super().forward(x))


def tied_logits(hidden: Tensor, embeddings: Tensor, ranks: Ranks) -> Tensor:
    """Computes logits as a `Head` would whose weight is the embedding table, which every rank holds whole."""
    ranks = ranks.dividing(len(embeddings))
    return all_gather_columns(ranks, linear(hidden, embeddings[ranks.span(len(embeddings))]))


@released
class GatedMLP(nn.Module):
    """A SwiGLU MLP."""

    def __init__(self, hidden: int, width: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_up_proj = ColumnParallelLinear(hidden, {"gate_proj": width, "up_proj": width}, bias)
        self.down_proj = RowParallelLinear(width, hidden, bias)

    def forward(self, x: Tensor | Fp8Inputs) -> Tensor:
        if group := self.down_proj.matrix.input_group:
            return self.down_proj(round_inputs(self.gate_up_proj(x), group, gated=True))
        return self.down_proj(self.gate_up_proj(x, gated=True))


class GeluMLP(GatedMLP):
    """An MLP gated by the tanh GELU."""

    def forward(self, x: Tensor | Fp8Inputs) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, 1)
        return self.down_proj(gelu_gate(gate, up))
