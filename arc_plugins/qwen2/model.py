from arc.plugins import SlidingConfig
from arc.plugins.layers import Attention, Decoder, DecoderLayer, GatedMLP


class Qwen2(Decoder):
    """Llama's decoder, with biases on the query, key and value projections."""

    def __init__(self, config: SlidingConfig) -> None:
        super().__init__(config, (_layer(config, index) for index in range(config.num_hidden_layers)))


def _layer(config: SlidingConfig, index: int) -> DecoderLayer:
    attention = Attention(config.hidden_size, config.stream(index), index, bias=True, output_bias=False)
    return DecoderLayer(config, attention, GatedMLP(config.hidden_size, config.intermediate_size))
