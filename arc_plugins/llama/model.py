from arc.layers.attention import Attention
from arc.layers.linear import GatedMLP
from arc.models.decoder import Decoder, DecoderLayer
from arc_plugins.llama.config import LlamaConfig


class Llama(Decoder):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config, (_layer(config, index) for index in range(config.num_hidden_layers)))


def _layer(config: LlamaConfig, index: int) -> DecoderLayer:
    hidden, packing, ranks = config.hidden_size, config.packing, config.ranks
    attention = Attention(
        hidden, config.stream(index), index, config.attention_bias, packing=packing, ranks=ranks
    )
    mlp = GatedMLP(hidden, config.intermediate_size, config.mlp_bias, packing, ranks)
    return DecoderLayer(config, attention, mlp)
