"""One projection's way from the form in which it is stored to the form in which a model holds it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from arc.kernels.gemm.weight_layout import Matrix, pack_codes, pack_scales
from arc.quant.method import FORMS, Form
from arc.quant.rotated import requantise
from arc.types.ranks import Cut
from arc.weights.load import Load, Source
from arc.weights.shard import StoredTensor

_BY_WEIGHT_TYPE = {"F8_E4M3": FORMS["fp8"], "I8": FORMS["mxfp4"]}


@dataclass(frozen=True)
class Projection:
    name: Callable[[str], str]  # a checkpoint's name for its "weight", its "bias" and so on
    matrix: Matrix
    bias: Tensor | None
    cut: Cut | None  # of [rows, inputs]

    def stored_form(self, stored: Mapping[str, StoredTensor]) -> Form | None:
        """It follows from the tensors, since some configs do not say. None is plain floats."""
        if self.matrix.rotated and self.matrix.layout and self.name("codes") in stored:
            return FORMS[self.matrix.layout]
        if self.name("qweight") in stored:
            return FORMS["awq"]
        weight = stored.get(self.name("weight"))
        return _BY_WEIGHT_TYPE.get(weight.dtype) if weight else None

    def loads(self, stored: Mapping[str, StoredTensor]) -> list[Load]:
        rows = self.cut if self.cut and self.cut.axis == 0 else None
        bias = [] if self.bias is None else [Load.copy(self.name("bias"), self.bias, rows)]
        return [self._weight(self.stored_form(stored)), *bias]

    def sources(self, form: Form | None) -> dict[str, Source]:
        shape, cut = (self.matrix.rows, self.matrix.inputs), self.cut
        if form and form.transposed and cut:
            cut = cut._replace(axis=1 - cut.axis)
        sources = form.sources(*shape) if form else {"weight": Source(shape, torch.float32)}
        return {self.name(suffix): source._replace(cut=cut) for suffix, source in sources.items()}

    def requantised(self, form: Form | None, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return requantise(form.values(*tensors) if form else tensors[0], self.matrix.bits)

    def _weight(self, form: Form | None) -> Load:
        weight, scales, packing = self.matrix
        if packing is None or scales is None:
            if form is None:
                return Load.copy(self.name("weight"), weight, self.cut)
            return Load(self.sources(form), (weight,), lambda *tensors: [form.values(*tensors)])
        if form is FORMS[packing] or not self.matrix.rotated:  # only Arc's own formats are made by rounding
            return Load(self.sources(FORMS[packing]), (weight, scales), FORMS[packing].pack)

        def convert(*tensors: Tensor) -> tuple[Tensor, Tensor]:
            codes, sizes = self.requantised(form, *tensors)
            return pack_codes(codes, self.matrix.bits), pack_scales(sizes)

        return Load(self.sources(form), (weight, scales), convert)
