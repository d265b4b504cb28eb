from typing import Literal

from arc.plugins import DecoderConfig


class Qwen2Config(DecoderConfig, frozen=True, kw_only=True):
    # A field that would change the model is declared even if it is not supported, so that it is refused.
    use_sliding_window: Literal[False] = False
