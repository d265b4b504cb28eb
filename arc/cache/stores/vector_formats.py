"""How each cache type holds a vector. `Footprint.vector_bytes` gives the sizes; zero bytes read as zeros."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from arc.kernels.attention.paged_vectors import VectorLayout
from arc.kernels.gemm.weight_layout import powers_of_two
from arc.kernels.kv_quant.page_format import hadamard
from arc.kernels.kv_quant.vectors import gather_packed, pack_vectors
from arc.types.footprint import Footprint
from arc.types.layouts import FP8_GROUP
from arc.types.stream import Stream

FP8_MAX = 448


class PlainVectors:
    """Unrounded, in the model's dtype."""

    def __init__(
        self, stream: Stream, footprint: Footprint, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.stream, self.dtype, self.device = stream, dtype, device
        self.size = footprint.vector_bytes(stream)
        self.layout = VectorLayout(stream.head_dim, self.size, footprint.page_size // stream.stride)

    def zeros(self, layers: int, slots: int) -> Tensor:
        return torch.zeros(layers, slots, self.size, dtype=torch.uint8, device=self.device)

    def encode(self, vectors: Tensor) -> Tensor:
        return vectors.to(self.dtype).contiguous().view(torch.uint8)

    def gather(self, pages: Tensor, slots: Tensor) -> Tensor:
        return pages.view(self.dtype)[slots]

    def to_basis(self, x: Tensor) -> Tensor:
        """`gather` may give vectors in another orthonormal basis: queries are taken there, and sums back."""
        return x

    def from_basis(self, x: Tensor) -> Tensor:
        return x


class Fp8Vectors(PlainVectors):
    """E4M3 channels, then the rotary ones in BF16, then an E8M0 scale for each group of the former."""

    def __init__(
        self, stream: Stream, footprint: Footprint, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(stream, footprint, dtype, device)
        self.layout = replace(self.layout, fp8_channels=stream.head_dim - stream.rotary_dim)

    def encode(self, vectors: Tensor) -> Tensor:
        rounded = self.layout.fp8_channels
        groups = F.pad(vectors[:, :rounded].float(), (0, -rounded % FP8_GROUP)).unflatten(1, (-1, FP8_GROUP))
        exponents = (groups.abs().amax(2).clamp_min(1e-4) / FP8_MAX).log2().ceil().add(127).byte()
        codes = (
            (groups / powers_of_two(exponents)[..., None]).clamp(-FP8_MAX, FP8_MAX).flatten(1)[:, :rounded]
        )
        sections = [
            codes.to(torch.float8_e4m3fn).view(torch.uint8),
            vectors[:, rounded:].bfloat16().contiguous().view(torch.uint8),
            exponents,
        ]
        packed = torch.cat(sections, 1)
        return F.pad(packed, (0, self.size - packed.shape[1]))

    def gather(self, pages: Tensor, slots: Tensor) -> Tensor:
        rounded = self.layout.fp8_channels
        codes, rotary, exponents = pages[slots].tensor_split(
            (rounded, rounded + 2 * self.stream.rotary_dim), -1
        )
        scales = powers_of_two(exponents)[..., torch.arange(rounded, device=self.device) // FP8_GROUP]
        values = codes.view(torch.float8_e4m3fn).float() * scales
        return torch.cat([values.to(self.dtype), rotary.view(torch.bfloat16).to(self.dtype)], -1)


class PackedVectors(PlainVectors):
    """TurboQuant: a fixed random rotation, Lloyd-Max codes at the key's bit width, and one scale."""

    def __init__(
        self, stream: Stream, footprint: Footprint, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(stream, footprint, dtype, device)
        self.layout = replace(self.layout, bits=footprint.cache_type.key_bits)
        # The same for every stream of this size, so that one softmax can run over several.
        signs = torch.randint(2, (stream.head_dim, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
        self.rotation = (signs.to(device) * hadamard(stream.head_dim, device)).to(dtype)

    def encode(self, vectors: Tensor) -> Tensor:
        return pack_vectors(self.to_basis(vectors.to(self.dtype)), self.layout.bits)

    def gather(self, pages: Tensor, slots: Tensor) -> Tensor:
        return gather_packed(pages, slots, self.layout.bits, self.dtype)

    def to_basis(self, x: Tensor) -> Tensor:
        return x @ self.rotation

    def from_basis(self, x: Tensor) -> Tensor:
        return x @ self.rotation.T


def format_of(stream: Stream, footprint: Footprint, dtype: torch.dtype, device: torch.device) -> PlainVectors:
    if stream.row == "plain" or footprint.cache_type.name == "auto":
        return PlainVectors(stream, footprint, dtype, device)
    return (PackedVectors if footprint.cache_type.packed else Fp8Vectors)(stream, footprint, dtype, device)
