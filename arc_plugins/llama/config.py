from arc.models.config import DecoderConfig


class LlamaConfig(DecoderConfig, frozen=True, kw_only=True):
    mlp_bias: bool = False
