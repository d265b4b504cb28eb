"""Routed experts, beside a shared one that has a gate of its own."""

import triton
import triton.language as tl
from torch import Tensor, nn

from arc.plugins.kernels import (
    Branch,
    Fp8Inputs,
    choose_experts,
    dependent_launch,
    kernel_for,
    pdl_launch_dependents,
    pdl_wait,
    unrounded,
)
from arc.plugins.layers import Experts, GatedMLP, Linear
from arc_plugins.qwen3_5.config import Qwen35MoeConfig


class Mixture(nn.Module):
    def __init__(self, config: Qwen35MoeConfig) -> None:
        super().__init__()
        hidden, self.active = config.hidden_size, config.num_experts_per_tok
        self.gate = Linear(hidden, config.num_experts)
        self.experts = Experts(config.num_experts, hidden, config.moe_intermediate_size)
        self.shared_expert = GatedMLP(hidden, config.shared_expert_intermediate_size)
        self.shared_expert_gate = nn.Linear(hidden, 1, bias=False)  # `gate_shared` applies it

    def forward(self, x: Tensor | Fp8Inputs) -> Tensor:
        shared = Branch(self._shared_term, unrounded(x))
        chosen, weights = choose_experts(self.gate(unrounded(x)), self.active, normalise=True)
        return self.experts(x, chosen, weights, plus=shared)

    def _shared_term(self, x: Tensor) -> Tensor:
        term = self.shared_expert.down_proj.term(self.shared_expert.activations(x))
        return gate_shared(term, x, self.shared_expert_gate.weight)


def gate_shared_reference(term: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Computes `term * sigmoid(x @ weight.T)`, for a weight of one row."""
    return (term * (x.float() @ weight.float().T).sigmoid()).to(term.dtype)


@triton.jit
def _gate_shared(
    Term: tl.tensor, X: tl.tensor, Weight: tl.tensor, Out: tl.tensor, WIDTH: tl.constexpr
) -> None:
    channel = tl.arange(0, triton.next_power_of_2(WIDTH))
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + channel, channel < WIDTH
    weight = tl.load(Weight + channel, mask, 0.0).to(tl.float32)
    pdl_wait()
    pdl_launch_dependents()
    x, term = tl.load(X + offsets, mask, 0.0), tl.load(Term + offsets, mask)
    tl.store(Out + offsets, term.to(tl.float32) * tl.sigmoid(tl.sum(x.to(tl.float32) * weight)), mask)


@kernel_for(gate_shared_reference)
def gate_shared(term: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    out = term.new_empty(term.shape)
    _gate_shared[(len(x),)](term.contiguous(), x, weight, out, x.shape[1], launch_pdl=dependent_launch())
    return out
