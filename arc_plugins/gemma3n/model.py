from statistics import NormalDist

import torch
from torch import Tensor, nn

from arc.plugins.kernels import gelu_gate
from arc.plugins.layers import (
    Attention,
    Batch,
    GeluMLP,
    Linear,
    PleDecoder,
    Readers,
    RMSNorm,
    all_reduce_sum,
)
from arc_plugins.gemma3n.altup import Normed, Router, correct, inject, join, match_norms, predict
from arc_plugins.gemma3n.config import STREAMS, Gemma3nConfig


class AltUp(nn.Module):
    def __init__(self, hidden: int, eps: float) -> None:
        super().__init__()
        self.correct_output_scale = nn.Parameter(torch.empty(hidden))
        self.router_norm = RMSNorm(hidden, eps)
        self.modality_router = Linear(hidden, STREAMS)
        self.prediction_coefs = Linear(STREAMS, STREAMS**2)
        self.correction_coefs = Linear(STREAMS, STREAMS)

    def router(self, coefficients: Linear) -> Router:
        return Router(self.router_norm.weight, self.modality_router.weight, coefficients.weight)


class Laurel(nn.Module):
    def __init__(self, hidden: int, rank: int, eps: float) -> None:
        super().__init__()
        self.linear_left, self.linear_right = Linear(hidden, rank), Linear(rank, hidden)
        self.post_laurel_norm = RMSNorm(hidden, eps)

    def forward(self, x: Tensor) -> Normed:
        return Normed(self.linear_right(self.linear_left(x)), self.post_laurel_norm.weight)


class SparseGeluMLP(GeluMLP):
    def __init__(self, hidden: int, width: int, sparsity: float) -> None:
        super().__init__(hidden, width)
        self.cutoff = NormalDist().inv_cdf(sparsity) if sparsity else None
        self.ranks = self.down_proj.ranks

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.cutoff is None or not self.ranks.joined:
            return gelu_gate(gate, up, self.cutoff)
        wide = gate.float()  # the mean and the deviation are those of every rank's gates together
        moments = torch.stack([wide, wide.square()]).mean(2, keepdim=True)
        mean, square = all_reduce_sum(self.ranks, moments) / self.ranks.count
        excess = (wide - mean - self.cutoff * (square - mean.square()).relu().sqrt()).relu()
        return gelu_gate(excess.to(gate.dtype), up)


class Layer(nn.Module):
    def __init__(self, config: Gemma3nConfig, index: int) -> None:
        super().__init__()
        hidden, eps, narrow = config.hidden_size, config.rms_norm_eps, config.hidden_size_per_layer_input
        self.eps = eps
        self.altup, self.laurel = AltUp(hidden, eps), Laurel(hidden, config.laurel_rank, eps)
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.self_attn = Attention(
            hidden, config.stream(index), config.owner(index), config.attention_bias, head_norm_eps=eps,
            scale=1.0, value_norm=True, queries_only=index >= config.owners,
        )  # fmt: skip
        self.pre_feedforward_layernorm = RMSNorm(hidden, eps)
        self.mlp = SparseGeluMLP(hidden, config.mlp_widths[index], config.activation_sparsity_pattern[index])
        self.post_feedforward_layernorm = RMSNorm(hidden, eps)
        self.per_layer_input_gate, self.per_layer_projection = Linear(hidden, narrow), Linear(narrow, hidden)
        self.post_per_layer_input_norm = RMSNorm(hidden, eps)

    def forward(
        self,
        streams: Tensor,
        pending: Normed | None,
        own_input: Tensor,
        cos_sin: Tensor,
        batch: Batch | Readers,
    ) -> tuple[Tensor, Normed]:
        """Returns the streams, and what is still to be injected into them: the next layer does that."""
        altup, eps = self.altup, self.eps
        router = altup.router(altup.prediction_coefs)
        streams, x = predict(streams, pending, router, self.input_layernorm.weight, eps)
        laurel = self.laurel(x)
        attended = Normed(self.self_attn(x, cos_sin, batch), self.post_attention_layernorm.weight)
        joined, x = join(streams, x, attended, laurel, self.pre_feedforward_layernorm.weight, eps)
        fed = Normed(self.mlp(x), self.post_feedforward_layernorm.weight)
        router = altup.router(altup.correction_coefs)
        streams, x = correct(streams, joined, fed, router, altup.correct_output_scale, eps)
        x = self.per_layer_projection(gelu_gate(self.per_layer_input_gate(x), own_input))
        return streams, Normed(x, self.post_per_layer_input_norm.weight)


class Gemma3n(PleDecoder):
    def __init__(self, config: Gemma3nConfig) -> None:
        super().__init__(config, (Layer(config, index) for index in range(config.num_hidden_layers)))
        hidden = config.hidden_size
        self.altup_projections = nn.ModuleList(Linear(hidden, hidden) for _ in range(1, STREAMS))
        self.altup_unembed_projections = nn.ModuleList(Linear(hidden, hidden) for _ in range(1, STREAMS))

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x, cos_sin = self.embed(tokens), self.cos_sin(batch.positions)
        inputs = self.per_layer_inputs(tokens, x)
        streams = match_norms(torch.stack([x, *(projection(x) for projection in self.altup_projections)], 1))
        pending: Normed | None = None
        view: Batch | Readers = batch
        for index, (layer, rotary) in enumerate(zip(self.layers, self.rotaries, strict=True)):
            if index == self.config.owners and pending:  # from here on a token leaves nothing for later ones
                view = batch.readers()
                if not view.count:
                    return torch.zeros_like(x)
                streams, inputs = view.select(streams), view.select(inputs)
                cos_sin = {each: view.select(values) for each, values in cos_sin.items()}
                pending = Normed(view.select(pending.x), pending.weight)
            streams, pending = layer(streams, pending, inputs[:, index], cos_sin[rotary], view)
        assert pending
        added, _ = self._blocks[-1].post_per_layer_input_norm(pending.x.float(), None)
        streams = inject(streams, added).to(x.dtype).transpose(0, 1).contiguous()
        others = [projection(streams[k]) for k, projection in enumerate(self.altup_unembed_projections, 1)]
        first, *rest = match_norms(torch.stack([streams[0], *others], 1)).float().unbind(1)
        hidden, _ = self.norm((sum(rest, first) / STREAMS).to(x.dtype), None)  # `mean` has no fixed order
        return view.spread(hidden) if isinstance(view, Readers) else hidden
