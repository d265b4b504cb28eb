"""V4's rotary embedding: adjacent pairs of a vector's last channels."""

import torch
from torch import Tensor

from arc.cache.tokens import Tokens
from arc.layers.rotary import rotary_turns
from arc_plugins.deepseek4.config import V4Config


def turns_of(tokens: Tokens, config: V4Config, ratio: int, stride: int = 1) -> Tensor:
    """Unit complex numbers [closing tokens, pairs] for a layer of this ratio, at each group's start."""
    rotary = config.compressed_rotary if ratio else config.plain_rotary

    def compute() -> Tensor:
        firsts = tokens.closing(stride).positions - (stride - 1)
        return torch.view_as_complex(rotary_turns(firsts, rotary, config.qk_rope_head_dim))

    return tokens.once((rotary, stride), compute)


def turn(x: Tensor, turns: Tensor) -> Tensor:
    kept, pairs = x.tensor_split([-2 * turns.shape[-1]], -1)
    turned = torch.view_as_complex(pairs.float().unflatten(-1, (-1, 2)).contiguous()) * turns
    return torch.cat([kept, torch.view_as_real(turned).flatten(-2).to(x.dtype)], -1)
