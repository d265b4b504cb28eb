from arc.plugins import SlidingConfig
from arc.plugins.layers import Attention, Decoder, DecoderLayer, GatedMLP


class Mistral(Decoder):
    """Llama's decoder, with a sliding window and never a bias."""

    def __init__(self, config: SlidingConfig) -> None:
        super().__init__(config, (_layer(config, index) for index in range(config.num_hidden_layers)))


def _layer(config: SlidingConfig, index: int) -> DecoderLayer:
    attention = Attention(config.hidden_size, config.stream(index), index)
    return DecoderLayer(config, attention, GatedMLP(config.hidden_size, config.intermediate_size))
