"""Reading V4's checkpoints: transformers' names beside DeepSeek's, and FP8 and MXFP4 matrices, expanded."""

import functools
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from arc.weights.load import DTYPES, Conversion
from arc.weights.shard import StoredTensor

FP8_TILE, FP4_GROUP = 128, 32
FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# What is left of transformers' own names in a folder that `save_pretrained` wrote.
_RENAMES = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
    r"\.weight_scale_inv$": ".scale",
}


def conversions(targets: Mapping[str, Tensor], stored: Mapping[str, StoredTensor]) -> dict[str, Conversion]:
    """A matrix's format follows from its stored type, since some configs do not say."""
    published = {_published_name(name): tensor for name, tensor in stored.items()}
    like = functools.cache(lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta"))
    found = {}
    for name, target in targets.items():
        if (tensor := published.get(name)) is None:
            continue
        if tensor.dtype in ("F8_E4M3", "I8") and target.dim() == 2 and name.endswith(".weight"):
            rows, columns = target.shape
            if tensor.dtype == "I8":
                expand, shapes = expand_fp4, [(rows, columns // 2), (rows, columns // FP4_GROUP)]
            else:
                expand, shapes = (
                    expand_fp8,
                    [(rows, columns), (-(-rows // FP8_TILE), -(-columns // FP8_TILE))],
                )
            scale_name = name.removesuffix("weight") + "scale"
            scales = published.get(scale_name)
            scale_type = torch.float32 if scales and scales.dtype == "F32" else torch.float8_e8m0fnu
            sources = {
                tensor.name: like(shapes[0], DTYPES[tensor.dtype]),
                scales.name if scales else scale_name: like(shapes[1], scale_type),
            }
            found[name] = Conversion(sources, expand)
        elif tensor.name != name:
            found[name] = Conversion({tensor.name: like(target.shape, target.dtype)}, lambda x: x)
    return found


def expand_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    rows, columns = codes.shape
    tiles = scales.float().repeat_interleave(FP8_TILE, 0).repeat_interleave(FP8_TILE, 1)
    return codes.float() * tiles[:rows, :columns]


def expand_fp4(codes: Tensor, scales: Tensor) -> Tensor:
    """A byte's low nibble is the earlier column. A nibble is a sign bit over a magnitude's index."""
    magnitudes, pairs = torch.tensor(FP4_MAGNITUDES, device=codes.device), codes.view(torch.uint8).int()
    values = torch.cat([magnitudes, -magnitudes])[torch.stack([pairs & 15, pairs >> 4], -1)]
    return (values.view(len(codes), -1, FP4_GROUP) * scales.float()[..., None]).flatten(1)


def _published_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
