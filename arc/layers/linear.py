"""Projections, whole or split among ranks, and the gated MLP made of them. Sizes are the whole model's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import cast

import torch
from torch import Tensor, nn

from arc.compat import released
from arc.distributed.collectives import all_gather_columns, all_reduce_sum
from arc.kernels.formats.fp8_inputs import Fp8Inputs, round_inputs
from arc.kernels.formats.weight_codes import dequantise
from arc.kernels.formats.weight_layout import Matrix
from arc.kernels.gemm.activation import silu_gate
from arc.kernels.gemm.gelu import gelu_gate
from arc.kernels.gemm.linear import linear
from arc.layers.lora import LoraLayer
from arc.quant import METHODS
from arc.quant.method import QuantMethod
from arc.quant.projection import Projection
from arc.types.context import Role, current_context
from arc.types.ranks import Cut, Ranks

Outputs = int | Mapping[str, int]


@released
class Linear(nn.Module):
    """A projection that every rank holds whole.

    Given named `outputs`, it stacks those siblings of a checkpoint and computes them in one GEMM; or, if they
    are stored in different formats, in one for each of its `pieces`.
    """

    diagonal = 1  # its blocks, if a family multiplies by it with `diagonal_linear`

    def __init__(self, inputs: int, outputs: Outputs, bias: bool = False, *, role: Role = None) -> None:
        super().__init__()
        self.parts = {"": outputs} if isinstance(outputs, int) else dict(outputs)
        self.part_cuts: dict[str, Cut] = {}
        self.inputs, self.rows, self.role = inputs, sum(self.parts.values()), role
        self.context, self._dtype = current_context(), torch.get_default_dtype()
        self.pieces = nn.ModuleList()
        self.lora: LoraLayer | None = None  # set by the loader, if any adapter changes this projection
        self._set_method(METHODS[None])  # until the loader, which knows its name, calls `set_methods`
        self.bias = nn.Parameter(torch.empty(self.rows)) if bias else None

    def set_methods(self, methods: Sequence[QuantMethod]) -> None:
        """Replaces the matrix by empty ones, which hold each part in its format."""
        runs = [
            (method, dict(part for _, part in run))
            for method, run in groupby(zip(methods, self.parts.items(), strict=True), itemgetter(0))
        ]
        self.pieces = nn.ModuleList()
        if len(runs) == 1:
            if methods[0] is not self.method:
                self._set_method(methods[0])
            return
        del self.weight, self.scales
        for method, parts in runs:
            piece = Linear(self.inputs, parts, role=self.role)
            piece.context, piece._dtype = self.context, self._dtype
            piece._set_method(method)
            self.pieces.append(piece)

    def _set_method(self, method: QuantMethod) -> None:
        method = method.with_activations(self.context.fp8_activations)
        weight, scales, self._layout, self._padding = method.empty(self.rows, self.inputs)
        weight = weight.to(self._dtype) if scales is None else weight
        self.method, self.weight = method, nn.Parameter(weight, requires_grad=False)
        self.scales = None if scales is None else nn.Parameter(scales, requires_grad=False)

    @property
    def matrix(self) -> Matrix:
        """The one matrix of a projection that is not in pieces."""
        return Matrix(self.weight, self.scales, self._layout, self._padding)

    @property
    def input_group(self) -> int | None:
        """`Matrix.input_group`, if it can be given rounded inputs. Not with pieces or adapters."""
        return None if self.pieces or self.lora else self.matrix.input_group

    @property
    def holders(self) -> list["Linear"]:
        """The modules that hold its matrices: its pieces, or else itself."""
        return cast(list[Linear], list(self.pieces)) or [self]

    def dequantised(self) -> Tensor:
        """All its rows, in float32."""
        return torch.cat([dequantise(each.matrix, torch.float32) for each in self.holders])

    def forward(self, x: Tensor | Fp8Inputs, gated: bool = False) -> Tensor:
        return self._project(x, self.bias, gated)

    def adapt(self, x: Tensor, y: Tensor) -> Tensor:
        """Adds the adapters to `y`, which a family's own kernel has just made from `x` and the weight."""
        return self.lora(x, y, gated=False) if self.lora else y

    def _project(self, x: Tensor | Fp8Inputs, bias: Tensor | None, gated: bool) -> Tensor:
        if self.lora is None:
            return self._product(x, bias, gated)
        assert isinstance(x, Tensor), "see `input_group`"
        return self.lora(x, self._product(x, bias, gated=False), gated)

    def _product(self, x: Tensor | Fp8Inputs, bias: Tensor | None, gated: bool) -> Tensor:
        if not self.pieces:
            return self.method.linear(x, self.matrix, bias, gated)
        y = torch.cat([piece(x) for piece in self.pieces], -1)
        y = y if bias is None else y + bias
        return silu_gate(y) if gated else y

    def projections(self, path: str, stored_name: Callable[[str], str]) -> Iterator[Projection]:
        """Each part as a checkpoint knows it, with its share of a matrix and of the bias."""
        parent, output = path[: path.rfind(".") + 1], 0
        for holder in self.holders:
            start, matrix = 0, holder.matrix
            for part, rows in holder.parts.items():
                name = partial(_tensor_name, stored_name, parent + part if part else path)
                declared = METHODS[self.context.stored_format(name("weight").rpartition(".")[0], self.role)]
                bias = None if self.bias is None else self.bias[output : output + rows]
                share, cut = matrix.part(start, rows), self.part_cuts.get(part)
                yield Projection(name, declared, holder.method, share, bias, cut)
                start, output = start + rows, output + rows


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
        return self._project(x, None if self.ranks.index else self.bias, gated=False)


@released
class Head(ColumnParallelLinear):
    """Maps hidden states to the logits of the whole vocabulary."""

    def __init__(self, hidden: int, vocab_size: int) -> None:
        ranks = current_context().ranks.dividing(vocab_size)
        super().__init__(hidden, vocab_size, role="head", part_ranks={"": ranks})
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
        return self.down_proj(self.activations(x))

    def activations(self, x: Tensor | Fp8Inputs) -> Tensor | Fp8Inputs:
        """The inputs of `down_proj`."""
        if group := self.down_proj.input_group:
            return round_inputs(self.gate_up_proj(x), group, gated=True)
        return self.gate_up_proj(x, gated=True)


class GeluMLP(GatedMLP):
    """An MLP gated by the tanh GELU."""

    def activations(self, x: Tensor | Fp8Inputs) -> Tensor:
        return self.activate(*self.gate_up_proj(x).chunk(2, 1))

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return gelu_gate(gate, up)
