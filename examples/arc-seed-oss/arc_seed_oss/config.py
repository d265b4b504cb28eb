from arc.plugins import DecoderConfig


class SeedOssConfig(DecoderConfig, frozen=True, kw_only=True):
    attention_bias: bool = True  # on the query, key and value projections
    attention_out_bias: bool = False
    mlp_bias: bool = False
