"""The settings of a rotary embedding, as config.json spells them."""

from typing import Annotated, Literal

import msgspec


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: float
    factor: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    partial_rotary_factor: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    # YaRN multiplies cosines and sines by this; by default it follows from `factor`.
    attention_factor: float | None = None
    mscale: None = None  # a variant of that, which is refused
