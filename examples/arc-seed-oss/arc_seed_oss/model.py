from arc.plugins.layers import Attention, Decoder, DecoderLayer, GatedMLP
from arc_seed_oss.config import SeedOssConfig


class SeedOss(Decoder):
    def __init__(self, config: SeedOssConfig) -> None:
        super().__init__(config, (layer(config, index) for index in range(config.num_hidden_layers)))


def layer(config: SeedOssConfig, index: int) -> DecoderLayer:
    hidden, stream = config.hidden_size, config.stream(index)
    attention = Attention(hidden, stream, index, config.attention_bias, output_bias=config.attention_out_bias)
    return DecoderLayer(config, attention, GatedMLP(hidden, config.intermediate_size, config.mlp_bias))
