from arc.plugins import DecoderConfig


class LlamaConfig(DecoderConfig, frozen=True, kw_only=True):
    mlp_bias: bool = False
