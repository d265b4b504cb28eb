"""Rotary position embeddings."""

import functools
import math

import torch
from torch import Tensor

from arc.types.rope import Rope


def rotary_cos_sin(positions: Tensor, rope: Rope, dim: int, share: float = 1.0) -> Tensor:
    """The cosine and sine [tokens, dim / 2, 2] of each token's angles, once a step for all layers.

    Only the first `share` of the pairs turn, at the frequencies that they have when all do.
    """
    frequencies, magnitude = _constants(rope, dim, share, positions.device)
    return torch.view_as_real(torch.polar(magnitude, positions[:, None] * frequencies))


@functools.cache
def _constants(rope: Rope, dim: int, share: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each pair's frequency, and the factor on its cosine and sine."""
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    magnitude = 1.0
    if rope.rope_type == "linear":
        frequencies = frequencies / rope.factor
    elif rope.rope_type == "llama3":
        # Waves that turn often within the trained context stay; slow ones are stretched; between, a blend.
        cycles = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((cycles - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / rope.factor, frequencies, kept)
    elif rope.rope_type == "yarn":
        # The same idea, but the blend is linear in the channel's number.
        def channel_with(cycles: float) -> float:
            wavelength = rope.original_max_position_embeddings / (2 * math.pi * cycles)
            return dim / 2 * math.log(wavelength, rope.rope_theta)

        low, high = channel_with(rope.beta_fast), channel_with(rope.beta_slow)
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        stretched = ((torch.arange(dim // 2, dtype=torch.float32) - low) / max(high - low, 1e-3)).clamp(0, 1)
        frequencies = torch.lerp(frequencies, frequencies / rope.factor, stretched)
        magnitude = rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor, 1))
    frequencies[int(share * dim // 2) :] = 0
    return frequencies.to(device), torch.tensor(magnitude, dtype=torch.float32, device=device)
