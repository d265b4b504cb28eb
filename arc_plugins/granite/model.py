import msgspec
from torch import Tensor

from arc.plugins.layers import Attention, Decoder, DecoderLayer, GatedMLP, SparseMLP
from arc_plugins.granite.config import GraniteConfig

# The mixture's tensors, as published and then as transformers 5 holds them.
RENAMED = {
    "block_sparse_moe.input_linear.weight": "mlp.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "mlp.experts.down_proj",
    "block_sparse_moe.router.layer.": "mlp.gate.",
    "block_sparse_moe.router.": "mlp.gate.",
    "block_sparse_moe.": "mlp.",
}


class Granite(Decoder):
    """Llama's decoder, with four multipliers.

    The residual stream is held divided by `residual_multiplier`, so that sublayers add to it unscaled. Only
    norms read it, and they give the same result if their epsilon is divided by the square.
    """

    def __init__(self, config: GraniteConfig) -> None:
        config = msgspec.structs.replace(
            config, rms_norm_eps=config.rms_norm_eps / config.residual_multiplier**2
        )
        super().__init__(config, (_layer(config, index) for index in range(config.num_hidden_layers)))
        self.embedding_scale = config.embedding_multiplier / config.residual_multiplier
        self.logits_scaling, self.residual_multiplier = config.logits_scaling, config.residual_multiplier

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens) * self.embedding_scale

    def residual_stream(self, output: tuple[Tensor, Tensor]) -> Tensor:
        return super().residual_stream(output).mul_(self.residual_multiplier)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden).div_(self.logits_scaling)

    def usual_name(self, name: str) -> str:
        for stored, usual in RENAMED.items():
            name = name.replace(stored, usual)
        return name


def _layer(config: GraniteConfig, index: int) -> DecoderLayer:
    hidden, mlp, scale = config.hidden_size, config.mlp(index), config.attention_multiplier
    attention = Attention(hidden, config.stream(index), index, config.attention_bias, scale=scale)
    if mlp.experts > 1:
        return DecoderLayer(config, attention, SparseMLP(hidden, *mlp, normalise=True))
    return DecoderLayer(config, attention, GatedMLP(hidden, mlp.width, config.mlp_bias))
