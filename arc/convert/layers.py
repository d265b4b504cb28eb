"""One layer's experts at a time: from the checkpoint, through the rounding, into a file of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import torch
from safetensors import safe_open
from torch import Tensor

from arc.kernels.moe.experts import gate_reference
from arc.layers.experts import Experts
from arc.models.causal_lm import CausalLM
from arc.models.loading import Stored
from arc.quant.calibration import Traffic, round_experts
from arc.quant.projection import Projection
from arc.quant.rotated import Rotated
from arc.system.progress import Advance
from arc.system.textfile import replacing
from arc.weights.load import Reader
from arc.weights.save import save_tensors

BATCH_WEIGHTS = 2**27  # of the experts that are rounded together, each with its moments
REPORT_KEY = "arc_report"


class Report(msgspec.Struct):
    """What rounding did to a layer. The errors are relative root mean squares, over all its projections."""

    layer: str
    weight_error: float
    output_error: float | None = None  # on the calibration's inputs
    tokens: int = 0
    fewest_tokens: int = 0  # that reached any one expert


@dataclass(frozen=True)
class Layer:
    path: str
    experts: Experts
    projections: list[tuple[Projection, Projection, Projection]]  # each expert's gate, up and down
    file: Path  # it exists only once it is whole

    @classmethod
    def of(cls, model: CausalLM, path: str, experts: Experts, file: Path) -> "Layer":
        gate_up = list(experts.gate_up.projections(f"{path}.gate_up", model.stored_name))
        down = experts.down.projections(f"{path}.down", model.stored_name)
        return cls(path, experts, list(zip(gate_up[::2], gate_up[1::2], down, strict=True)), file)

    @property
    def parts(self) -> list[Projection]:
        return [part for expert in self.projections for part in expert]

    def report(self) -> Report:
        with safe_open(self.file, "pt") as file:
            return msgspec.json.decode(file.metadata()[REPORT_KEY], type=Report)


class Rounder:
    """Writes layers' files. `advance` is given the number of experts as they are done."""

    def __init__(self, method: Rotated, stored: Stored, device: torch.device, advance: Advance) -> None:
        self._method, self._stored, self._device, self._advance = method, stored, device, advance
        self._reader = Reader(stored)

    def save(self, layer: Layer, traffic: Traffic | None = None) -> None:
        """Rounds the layer, for its `traffic` if there is any; unless an earlier run has."""
        if layer.file.exists():
            return
        tensors: dict[str, Tensor] = {}
        weight_squares, output_squares = torch.zeros(2, 2, dtype=torch.float64, device=self._device)
        for numbers in self._batches(layer):
            parts = [part for number in numbers for part in layer.projections[number]]
            weights = [self._read(part) for part in parts]
            if traffic:
                rounded, squares = self._calibrated(layer, numbers, weights, traffic)
                output_squares += squares
            else:
                rounded = [self._method.quantise(weight) for weight in weights]
            for part, weight, stored in zip(parts, weights, rounded, strict=True):
                tensors |= zip(part.sources(self._method), (each.cpu() for each in stored), strict=True)
                error = self._method.dequantise(*stored) - weight
                weight_squares += torch.stack([error.square().sum(), weight.square().sum()])
            self._advance(len(numbers))
        report = Report(layer.path, _relative(weight_squares))
        if traffic:
            counts = traffic.chosen.flatten().bincount(minlength=layer.experts.count)
            report.output_error, report.tokens = _relative(output_squares), len(traffic.x)
            report.fewest_tokens = int(counts.min())
        with replacing(layer.file) as draft:
            save_tensors(draft, tensors, {"format": "pt", REPORT_KEY: msgspec.json.encode(report).decode()})

    def _batches(self, layer: Layer) -> Iterator[range]:
        each = sum(part.matrix.rows * part.matrix.inputs for part in layer.projections[0])
        numbers, size = range(layer.experts.count), max(1, BATCH_WEIGHTS // each)
        return (numbers[start : start + size] for start in numbers[::size])

    def _read(self, part: Projection) -> Tensor:
        method = part.stored_method(self._stored)
        sources = part.sources(method).items()
        return method.dequantise(*(self._reader.read(name, each, self._device) for name, each in sources))

    def _calibrated(
        self, layer: Layer, numbers: range, weights: Sequence[Tensor], traffic: Traffic
    ) -> tuple[list[tuple[Tensor, ...]], Tensor]:
        """The stored tensors of each expert's three `weights` in turn, and the sum of `output_squares`."""
        gates, ups, downs = (torch.stack(list(weights[i::3])) for i in range(3))
        gate = partial(gate_reference, limit=layer.experts.limit, gelu=layer.experts.gelu)
        first, second = round_experts(self._method, torch.cat([gates, ups], 1), downs, numbers, traffic, gate)
        codes = [*first.codes.chunk(2, 1), second.codes]
        scales = [*first.scales.chunk(2, 1), second.scales]
        stored = [
            self._method.stored(codes[part][expert], scales[part][expert].clone())
            for expert in range(len(numbers))
            for part in range(3)
        ]
        return stored, first.output_squares + second.output_squares


def _relative(squares: Tensor) -> float:
    return float((squares[0] / squares[1].clamp_min(1e-30)).sqrt())
