"""Routed experts beside one shared expert."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from arc.plugins.kernels import (
    Branch,
    dependent_launch,
    gated_inputs,
    kernel_for,
    pdl_launch_dependents,
    pdl_wait,
    top_k_ranks,
)
from arc.plugins.layers import ColumnParallelLinear, Experts, RowParallelLinear
from arc_plugins.deepseek4.config import V4Config
from arc_plugins.deepseek4.precision import fp32_linear, fp32_parameter


class Router(nn.Module):
    """A table of token ids or a biased top-k chooses the experts. Their weights are never biased."""

    def __init__(self, config: V4Config, hashed: bool) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.n_routed_experts, config.hidden_size))
        table = torch.empty(config.vocab_size, config.num_experts_per_tok, dtype=torch.int64)
        self.tid2eid = nn.Parameter(table, requires_grad=False) if hashed else None
        self.bias = None if hashed else fp32_parameter(config.n_routed_experts)

    def forward(self, x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits, config = fp32_linear(x, self.weight), self.config
        return route(
            logits, tokens, self.tid2eid, self.bias, config.num_experts_per_tok, config.routed_scaling_factor
        )

    def mend_table(self) -> None:
        """Turns a table of random bits into distinct experts for each token, spread evenly."""
        if self.tid2eid is not None:
            count, per_token = len(self.weight), self.tid2eid.shape[1]
            steps = 1 + self.tid2eid % (count // per_token)
            self.tid2eid.copy_((self.tid2eid[:, :1] // count % count + steps.cumsum(1)) % count)


class SharedExpert(nn.Module):
    def __init__(self, config: V4Config) -> None:
        super().__init__()
        hidden, width, self.limit = config.hidden_size, config.moe_intermediate_size, config.swiglu_limit
        self.gate_up = ColumnParallelLinear(hidden, {"w1": width, "w3": width})
        self.w2 = RowParallelLinear(width, hidden)

    def term(self, x: Tensor) -> Tensor:
        return self.w2.term(gated_inputs(self.gate_up(x), self.w2.input_group, self.limit))


class MixtureOfExperts(nn.Module):
    def __init__(self, config: V4Config, hashed: bool) -> None:
        super().__init__()
        self.gate, self.shared_experts = Router(config, hashed), SharedExpert(config)
        shape = (config.n_routed_experts, config.hidden_size, config.moe_intermediate_size)
        self.experts = Experts(*shape, config.swiglu_limit, names=("w1", "w3", "w2"))

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        shared = Branch(self.shared_experts.term, x)
        return self.experts(x, *self.gate(x, tokens), plus=shared)


def route_reference(
    logits: Tensor, tokens: Tensor, table: Tensor | None, bias: Tensor | None, count: int, total: float
) -> tuple[Tensor, Tensor]:
    """Each token's `count` experts, and their weights, which add up to `total`."""
    scores = F.softplus(logits).sqrt()
    if table is not None:
        chosen = table[tokens]
    else:
        assert bias is not None
        chosen = (scores + bias).argsort(dim=1, descending=True, stable=True)[:, :count].contiguous()
    weights = scores.gather(1, chosen)
    return chosen, weights * (total / (weights.sum(1, keepdim=True) + 1e-20))


@triton.jit
def _root_of_softplus(logits: tl.tensor) -> tl.tensor:
    tail = tl.exp(-tl.abs(logits))  # where it is small, 1 + tail would lose it
    return tl.sqrt(tl.maximum(logits, 0.0) + tl.where(tail < 1e-3, tail - tail * tail / 2, tl.log(1 + tail)))


@triton.jit(do_not_specialize_on_alignment=["Tokens"])
def _route(
    Logits: tl.tensor, Tokens: tl.tensor, Table: tl.tensor, Bias: tl.tensor, Chosen: tl.tensor,
    Weights: tl.tensor, EXPERTS: tl.constexpr, COUNT: tl.constexpr, TOTAL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    pdl_wait()
    pdl_launch_dependents()
    if Table is None:
        experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
        scores = _root_of_softplus(tl.load(Logits + token * EXPERTS + experts, experts < EXPERTS, 0.0))
        places = top_k_ranks(scores + tl.load(Bias + experts, experts < EXPERTS, 0.0), EXPERTS, COUNT)
    else:
        places = tl.arange(0, triton.next_power_of_2(COUNT))
        experts = tl.load(Table + tl.load(Tokens + token) * COUNT + places, places < COUNT, 0)
        scores = _root_of_softplus(tl.load(Logits + token * EXPERTS + experts))
    scores *= TOTAL / (tl.sum(tl.where(places < COUNT, scores, 0.0)) + 1e-20)
    tl.store(Chosen + token * COUNT + places, experts, places < COUNT)
    tl.store(Weights + token * COUNT + places, scores, places < COUNT)


@kernel_for(route_reference)
def route(
    logits: Tensor, tokens: Tensor, table: Tensor | None, bias: Tensor | None, count: int, total: float
) -> tuple[Tensor, Tensor]:
    chosen, weights = (logits.new_empty(len(logits), count, dtype=t) for t in (torch.int64, torch.float32))
    _route[(len(logits),)](
        logits, tokens, table, bias, chosen, weights, logits.shape[1], count, total, num_warps=1,
        launch_pdl=dependent_launch(),
    )  # fmt: skip
    return chosen, weights
