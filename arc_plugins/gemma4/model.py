import torch
from torch import Tensor, nn

from arc.plugins import Mlp
from arc.plugins.kernels import Branch, add_rms_norm, choose_experts, gelu_gate
from arc.plugins.layers import Attention, Batch, Experts, GeluMLP, Linear, PleDecoder, Readers, RMSNorm
from arc_plugins.gemma4.config import Gemma4Config
from arc_plugins.gemma4.sandwich import sandwich


class Layer(nn.Module):
    def __init__(self, config: Gemma4Config, index: int) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.eps, self.narrow = eps, config.hidden_size_per_layer_input
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.self_attn = Attention(
            hidden, config.stream(index), config.owner(index), config.attention_bias, head_norm_eps=eps,
            scale=1.0, value_norm=True, keys_as_values=config.keys_as_values(index),
            queries_only=index >= config.owners,
        )  # fmt: skip
        self.pre_feedforward_layernorm = RMSNorm(hidden, eps)
        self.mlp = GeluMLP(hidden, config.mlp(index).width)
        self.post_feedforward_layernorm = RMSNorm(hidden, eps)
        if self.narrow:
            self.per_layer_input_gate = Linear(hidden, self.narrow)
            self.per_layer_projection = Linear(self.narrow, hidden)
            self.post_per_layer_input_norm = RMSNorm(hidden, eps)
        self.layer_scalar = nn.Parameter(torch.empty(1))

    def forward(
        self,
        x: Tensor,
        stream: Tensor,
        own_input: Tensor,
        cos_sin: Tensor,
        batch: Batch | Readers,
        next_norm: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Takes the stream's norm `x` and the stream, and returns both anew, the norm with `next_norm`."""
        x, post_norm = self.self_attn(x, cos_sin, batch), self.post_attention_layernorm.weight
        x, stream = sandwich(x, post_norm, stream, None, self.pre_feedforward_layernorm.weight, self.eps)
        x, post_norm = self.feed_forward(x, stream), self.post_feedforward_layernorm.weight
        if self.narrow:  # this sublayer reads the stream itself
            _, stream = sandwich(x, post_norm, stream, None, next_norm, self.eps)
            x = self.per_layer_projection(gelu_gate(self.per_layer_input_gate(stream), own_input))
            post_norm = self.post_per_layer_input_norm.weight
        return sandwich(x, post_norm, stream, self.layer_scalar, next_norm, self.eps)

    def feed_forward(self, x: Tensor, stream: Tensor) -> Tensor:
        return self.mlp(x)


class Router(nn.Module):
    def __init__(self, hidden: int, mixture: Mlp, eps: float) -> None:
        super().__init__()
        self.active, self.eps = mixture.active, eps
        self.scale, self.proj = nn.Parameter(torch.empty(hidden)), Linear(hidden, mixture.experts)
        self.per_expert_scale = nn.Parameter(torch.empty(mixture.experts))

    def forward(self, stream: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        x, _ = add_rms_norm(stream, None, self.scale, self.eps)
        chosen, weights = choose_experts(self.proj(x) * x.shape[1] ** -0.5, self.active, normalise=True)
        return chosen, weights * self.per_expert_scale[chosen]


class MixtureLayer(Layer):
    """A layer with experts beside its dense MLP. Each of the two has its own norms."""

    def __init__(self, config: Gemma4Config, index: int) -> None:
        super().__init__(config, index)
        hidden, eps, mixture = config.hidden_size, config.rms_norm_eps, config.mixture
        assert mixture
        self.router = Router(hidden, mixture, eps)
        self.experts = Experts(mixture.experts, hidden, mixture.width, gelu=True)
        self.pre_feedforward_layernorm_2 = RMSNorm(hidden, eps)
        self.post_feedforward_layernorm_1 = RMSNorm(hidden, eps)
        self.post_feedforward_layernorm_2 = RMSNorm(hidden, eps)

    def feed_forward(self, x: Tensor, stream: Tensor) -> Tensor:
        routing = Branch(self.router, stream)
        dense, _ = self.post_feedforward_layernorm_1(self.mlp(x), None)
        x, _ = self.pre_feedforward_layernorm_2(stream, None)
        routed, _ = self.post_feedforward_layernorm_2(self.experts(x, *routing.join()), None)
        return dense + routed


class Gemma4(PleDecoder):
    def __init__(self, config: Gemma4Config) -> None:
        layer = MixtureLayer if config.mixture else Layer
        super().__init__(config, (layer(config, index) for index in range(config.num_hidden_layers)))

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        norms = [*(layer.input_layernorm for layer in self._blocks), self.norm]
        stream, cos_sin = self.embed(tokens), self.cos_sin(batch.positions)
        inputs, (x, _) = self.per_layer_inputs(tokens, stream), norms[0](stream, None)
        view: Batch | Readers = batch
        for index, (layer, rotary) in enumerate(zip(self.layers, self.rotaries, strict=True)):
            if index == self.config.owners:  # from here on a token leaves nothing for later ones
                view = batch.readers()
                if not view.count:
                    return torch.zeros_like(x)
                x, stream, inputs = map(view.select, (x, stream, inputs))
                cos_sin = {each: view.select(values) for each, values in cos_sin.items()}
            x, stream = layer(x, stream, inputs[:, index], cos_sin[rotary], view, norms[index + 1].weight)
        return view.spread(x) if isinstance(view, Readers) else x

    def residual_stream(self, output: tuple[Tensor, Tensor]) -> Tensor:
        return output[1]

    def finish_dummy(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith(("scalar", "scale")):
                parameter.data.fill_(1)
