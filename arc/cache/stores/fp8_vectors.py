"""Pages of latent vectors in FP8."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from arc.cache.stores.base import Shared
from arc.cache.stores.vectors import VectorStore
from arc.system.lazy import import_on_use
from arc.types.layouts import FP8_GROUP
from arc.types.stream import CacheType, Stream

if TYPE_CHECKING:
    import torch
    import torch.nn.functional as F
    from torch import Tensor

    from arc.kernels.formats.weight_layout import powers_of_two

import_on_use(__name__)

FP8_MAX = 448


class Fp8VectorStore(VectorStore):
    """Holds E4M3 channels, then the rotary ones in BF16, then an E8M0 scale for each group of the former."""

    @staticmethod
    def holds(stream: Stream, cache_type: CacheType) -> bool:
        return stream.row == "latent" and cache_type.name == "f8e4m3"

    @property
    def entry_bytes(self) -> int:
        rounded = self.stream.head_dim - self.stream.rotary_dim
        size = rounded + 2 * self.stream.rotary_dim + math.ceil(rounded / FP8_GROUP)
        return size + -size % 8

    def open(self, shared: Shared) -> None:
        super().open(shared)
        self.layout = replace(self.layout, fp8_channels=self.stream.head_dim - self.stream.rotary_dim)

    def encode(self, vectors: Tensor) -> Tensor:
        rounded = self.layout.fp8_channels
        groups = F.pad(vectors[:, :rounded].float(), (0, -rounded % FP8_GROUP)).unflatten(1, (-1, FP8_GROUP))
        exponents = (groups.abs().amax(2).clamp_min(1e-4) / FP8_MAX).log2().ceil().add(127).byte()
        scaled = (groups / powers_of_two(exponents)[..., None]).clamp(-FP8_MAX, FP8_MAX)
        codes = scaled.flatten(1)[:, :rounded].to(torch.float8_e4m3fn)
        rotary = vectors[:, rounded:].bfloat16().contiguous()
        entries = torch.cat([codes.view(torch.uint8), rotary.view(torch.uint8), exponents], 1)
        return F.pad(entries, (0, self.entry_bytes - entries.shape[1]))

    def gather(self, pages: Tensor, slots: Tensor) -> Tensor:
        rounded, rotary_bytes = self.layout.fp8_channels, 2 * self.stream.rotary_dim
        codes, rotary, exponents = pages[slots].tensor_split((rounded, rounded + rotary_bytes), -1)
        scales = powers_of_two(exponents)[..., torch.arange(rounded, device=pages.device) // FP8_GROUP]
        values = codes.view(torch.float8_e4m3fn).float() * scales
        return torch.cat([values.to(self.dtype), rotary.view(torch.bfloat16).to(self.dtype)], -1)
