"""Routed experts beside one shared expert."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arc.layers.experts import Experts
from arc.layers.linear import Linear
from arc_plugins.deepseek4.config import V4Config
from arc_plugins.deepseek4.precision import wide_parameter, wide_product


class Router(nn.Module):
    """A table of token ids or a biased top-k chooses the experts. Their weights are never biased."""

    def __init__(self, config: V4Config, hashed: bool) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.n_routed_experts, config.hidden_size))
        table = torch.empty(config.vocab_size, config.num_experts_per_tok, dtype=torch.int64)
        self.tid2eid = nn.Parameter(table, requires_grad=False) if hashed else None
        self.bias = None if hashed else wide_parameter(config.n_routed_experts)

    def forward(self, x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        scores = F.softplus(wide_product(x, self.weight)).sqrt()
        if self.tid2eid is not None:
            chosen = self.tid2eid[tokens]
        else:
            assert self.bias is not None
            chosen = (scores + self.bias).topk(self.config.num_experts_per_tok).indices
        weights = scores.gather(1, chosen)
        return chosen, weights * (self.config.routed_scaling_factor / (weights.sum(1, keepdim=True) + 1e-20))

    def mend_table(self) -> None:
        """Turns a table of random bits into distinct experts for each token, spread evenly."""
        if self.tid2eid is not None:
            count, per_token = len(self.weight), self.tid2eid.shape[1]
            steps = 1 + self.tid2eid % (count // per_token)
            self.tid2eid.copy_((self.tid2eid[:, :1] // count % count + steps.cumsum(1)) % count)


class SharedExpert(nn.Module):
    def __init__(self, hidden: int, width: int, limit: float) -> None:
        super().__init__()
        self.gate_up, self.w2, self.limit = (
            Linear(hidden, {"w1": width, "w3": width}),
            Linear(width, hidden),
            limit,
        )

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).float().chunk(2, 1)
        return self.w2((F.silu(gate.clamp_max(self.limit)) * up.clamp(-self.limit, self.limit)).to(x.dtype))


class MixtureOfExperts(nn.Module):
    def __init__(self, config: V4Config, hashed: bool) -> None:
        super().__init__()
        shape = (config.hidden_size, config.moe_intermediate_size, config.swiglu_limit)
        self.gate = Router(config, hashed)
        self.experts = Experts(config.n_routed_experts, *shape, names=("w1", "w3", "w2"))
        self.shared_experts = SharedExpert(*shape)

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        return self.experts(x, *self.gate(x, tokens)) + self.shared_experts(x)
