"""Pages of latent vectors under TurboQuant. Each is packed as it is written."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from arc.cache.stores.base import Shared
from arc.cache.stores.vectors import VectorStore
from arc.system.lazy import import_on_use
from arc.types.stream import CacheType, Stream

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.kernels.gemm.linear import linear
    from arc.kernels.kv_quant.page_format import hadamard
    from arc.kernels.kv_quant.vectors import gather_packed, pack_vectors

import_on_use(__name__)

DIMS = (64, 128, 256, 512, 1024)


class PackedVectorStore(VectorStore):
    """Holds Lloyd-Max codes at the keys' bit width, after a fixed random rotation, and one float32 scale."""

    @staticmethod
    def holds(stream: Stream, cache_type: CacheType) -> bool:
        return stream.row == "latent" and cache_type.packed

    def obstacle(self) -> str | None:
        dim = self.stream.head_dim
        return None if dim in DIMS else f"TurboQuant needs a row size in {DIMS}, not {dim}"

    @property
    def entry_bytes(self) -> int:
        return self.stream.head_dim * self.settings.cache_type.key_bits // 8 + 4

    def open(self, shared: Shared) -> None:
        super().open(shared)
        dim, device = self.stream.head_dim, shared.table.device
        self.layout = replace(self.layout, bits=self.settings.cache_type.key_bits)
        # The same for every stream of this size, so that one softmax can run over several.
        signs = torch.randint(2, (dim, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
        self.rotation = (signs.to(device) * hadamard(dim, device)).to(self.dtype)
        self.inverse = self.rotation.T.contiguous()

    def encode(self, vectors: Tensor) -> Tensor:
        return pack_vectors(self.to_basis(vectors.to(self.dtype)), self.layout.bits)

    def gather(self, pages: Tensor, slots: Tensor) -> Tensor:
        return gather_packed(pages, slots, self.layout.bits, self.dtype)

    def to_basis(self, x: Tensor) -> Tensor:
        return _times(x, self.inverse)

    def from_basis(self, x: Tensor) -> Tensor:
        return _times(x, self.rotation)


def _times(x: Tensor, weight: Tensor) -> Tensor:
    return linear(x.reshape(-1, x.shape[-1]), weight).view(x.shape)
