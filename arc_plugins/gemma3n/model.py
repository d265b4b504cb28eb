from statistics import NormalDist

import torch
from torch import Tensor, nn

from arc.plugins.layers import (
    Attention,
    Batch,
    CausalLM,
    GatedMLP,
    Head,
    Linear,
    Readers,
    RMSNorm,
    all_reduce_sum,
    rotary_cos_sin,
    tied_logits,
)
from arc_plugins.gemma3n.altup import Normed, Router, correct, inject, join, match_norms, predict
from arc_plugins.gemma3n.config import STREAMS, Gemma3nConfig
from arc_plugins.gemma3n.gelu import gelu_gate

TOWERS = ("model.vision_tower.", "model.audio_tower.", "model.embed_vision.", "model.embed_audio.")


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


class GeluMLP(GatedMLP):
    def __init__(self, hidden: int, width: int, sparsity: float) -> None:
        super().__init__(hidden, width)
        self.cutoff = NormalDist().inv_cdf(sparsity) if sparsity else None
        self.ranks = self.down_proj.ranks

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, 1)
        if self.cutoff is None or not self.ranks.joined:
            return self.down_proj(gelu_gate(gate, up, self.cutoff))
        wide = gate.float()  # the mean and the deviation are those of every rank's gates together
        moments = torch.stack([wide, wide.square()]).mean(2, keepdim=True)
        mean, square = all_reduce_sum(self.ranks, moments) / self.ranks.count
        excess = (wide - mean - self.cutoff * (square - mean.square()).relu().sqrt()).relu()
        return self.down_proj(gelu_gate(excess.to(gate.dtype), up))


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
        self.mlp = GeluMLP(hidden, config.mlp_widths[index], config.activation_sparsity_pattern[index])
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


class Gemma3n(CausalLM):
    def __init__(self, config: Gemma3nConfig) -> None:
        super().__init__()
        self.config = config
        hidden, narrow = config.hidden_size, config.hidden_size_per_layer_input
        all_layers = config.num_hidden_layers * narrow
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, hidden))
        self.embed_tokens_per_layer = nn.Embedding.from_pretrained(
            torch.empty(config.vocab_size_per_layer_input, all_layers)
        )
        self.per_layer_model_projection = Linear(hidden, all_layers)
        self.per_layer_projection_norm = RMSNorm(narrow, config.rms_norm_eps)
        self.altup_projections = nn.ModuleList(Linear(hidden, hidden) for _ in range(1, STREAMS))
        self._blocks = [Layer(config, index) for index in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(self._blocks)
        self.altup_unembed_projections = nn.ModuleList(Linear(hidden, hidden) for _ in range(1, STREAMS))
        self.norm = RMSNorm(hidden, config.rms_norm_eps)
        self.lm_head: Head | None = None

    def tied_names(self) -> tuple[str, str] | None:
        return None if self.lm_head else (self.stored_name("embed_tokens.weight"), "lm_head.weight")

    def untie(self) -> None:
        with self.config.build_context.active():
            head = Head(self.config.hidden_size, self.config.vocab_size)
        self.lm_head = head.to(self.embed_tokens.weight.dtype)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        config = self.config
        x = self.embed_tokens(tokens) * config.hidden_size**0.5
        inputs = self._per_layer_inputs(tokens, x)
        streams = match_norms(torch.stack([x, *(projection(x) for projection in self.altup_projections)], 1))
        cos_sin = [
            rotary_cos_sin(batch.positions, rope, config.head_dim)
            for rope in (config.rope, config.local_rope)
        ]
        pending: Normed | None = None
        view: Batch | Readers = batch
        for index, layer in enumerate(self._blocks):
            if index == config.owners and pending:  # from here on a token leaves nothing for later ones
                view = batch.readers()
                if not view.count:
                    return torch.zeros_like(x)
                streams, inputs, *cos_sin = map(view.select, (streams, inputs, *cos_sin))
                pending = Normed(view.select(pending.x), pending.weight)
            layer_cos_sin = cos_sin[config.window(index) is not None]
            streams, pending = layer(streams, pending, inputs[:, index], layer_cos_sin, view)
        assert pending
        added, _ = self._blocks[-1].post_per_layer_input_norm(pending.x.float(), None)
        streams = inject(streams, added).to(x.dtype).transpose(0, 1).contiguous()
        others = [projection(streams[k]) for k, projection in enumerate(self.altup_unembed_projections, 1)]
        first, *rest = match_norms(torch.stack([streams[0], *others], 1)).float().unbind(1)
        hidden, _ = self.norm((sum(rest, first) / STREAMS).to(x.dtype), None)  # `mean` has no fixed order
        return view.spread(hidden) if isinstance(view, Readers) else hidden

    def _per_layer_inputs(self, tokens: Tensor, x: Tensor) -> Tensor:
        """[tokens, layers, width]"""
        width = self.config.hidden_size_per_layer_input
        projected = self.per_layer_model_projection(x) * x.shape[1] ** -0.5
        normed = self.per_layer_projection_norm(projected.view(-1, width), None)[0].view_as(projected)
        total = torch.add(normed, self.embed_tokens_per_layer(tokens), alpha=width**0.5)
        return (total * 0.5**0.5).unflatten(1, (-1, width))

    def logits(self, hidden: Tensor) -> Tensor:
        served = self.config.text_vocab_size
        if self.lm_head:
            logits = self.lm_head(hidden)[:, :served].contiguous()
        else:
            logits = tied_logits(hidden, self.embed_tokens.weight[:served], self.config.ranks)
        cap = self.config.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def key_balance(self, layer: int) -> Tensor:
        block = self._blocks[layer]
        return block.self_attn.key_balance(block.input_layernorm.weight)

    def stored_name(self, path: str) -> str:
        if path.startswith("lm_head"):
            return path
        return f"model.language_model.{path}" if self.config.multimodal else f"model.{path}"

    def ignores(self, name: str) -> bool:
        shared = range(self.config.owners, self.config.num_hidden_layers)
        unused = (f"layers.{i}.self_attn.{part}." for i in shared for part in ("k_proj", "v_proj", "k_norm"))
        return name.startswith((*TOWERS, "lm_head.", *map(self.stored_name, unused)))
