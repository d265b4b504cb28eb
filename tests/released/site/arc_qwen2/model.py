from arc.layers.attention import Attention
from arc.layers.decoder import Decoder, DecoderLayer
from arc.layers.linear import GatedMLP
from arc_qwen2.config import Qwen2Config


class Qwen2(Decoder):
    def __init__(self, config: Qwen2Config) -> None:
        super().__init__(config, (layer(config, index) for index in range(config.num_hidden_layers)))


def layer(config: Qwen2Config, index: int) -> DecoderLayer:
    hidden, packing, ranks = config.hidden_size, config.packing, config.ranks
    attention = Attention(
        hidden, config.stream(index), index, bias=True, output_bias=False, packing=packing, ranks=ranks
    )
    mlp = GatedMLP(hidden, config.intermediate_size, packing=packing, ranks=ranks)
    return DecoderLayer(config, attention, mlp)
