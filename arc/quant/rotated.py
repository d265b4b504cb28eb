"""Rounding a matrix to 3 or 2 bits a weight, with no calibration data."""

import torch
from torch import Tensor

from arc.kernels.gemm.weight_layout import rotation
from arc.kernels.kv_quant.page_format import quantise_reference
from arc.types.packing import BLOCK

REFITS = 3


def requantise(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """uint8 codes [rows, inputs], and bfloat16 scales [rows, inputs / 128].

    The rotation makes any group of weights nearly Gaussian, which is what the codebook is made for.
    """
    turned = weight.float().unflatten(1, (-1, BLOCK)) @ rotation(weight.device, torch.float32) * BLOCK**-0.5
    codes, scales = quantise_reference(turned, bits, REFITS)
    return codes.flatten(1), scales.bfloat16()
