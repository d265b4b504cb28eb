"""One module for each weight format. Importing them does not import torch."""

from arc.quant.fp8 import FP8, RowFp8
from arc.quant.int4 import INT4
from arc.quant.method import QuantMethod, Unquantised
from arc.quant.mxfp4 import Mxfp4
from arc.quant.nvfp4 import Nvfp4, Nvfp4PackQuantized
from arc.quant.rotated import EXPERT_CODES

_ROTATED = [method for by_bits in EXPERT_CODES.values() for method in by_bits.values()]
METHODS: dict[str | None, QuantMethod] = {
    method.name: method
    for method in (Unquantised(), *FP8, *INT4, Nvfp4(), Nvfp4PackQuantized(), Mxfp4(), *_ROTATED)
}
QUANTIZE = {"fp8": RowFp8.name}  # the format that each value of --quantize rounds to
