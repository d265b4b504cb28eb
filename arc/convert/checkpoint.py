"""Saves a checkpoint with its experts requantised, a layer at a time: the model need not fit in memory."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import structlog
import torch
from torch import Tensor

from arc.config.describe import target_context
from arc.config.resolve import EngineConfig
from arc.convert.calibrate import calibrate
from arc.convert.draft import resuming
from arc.convert.layers import Layer, Report, Rounder
from arc.engine.build import build_model
from arc.layers.experts import Experts
from arc.models.causal_lm import CausalLM
from arc.models.loading import Stored, match_formats, on_meta_device, plan_loads
from arc.models.stored import stored_tensors
from arc.quant import rotated
from arc.system.progress import progress_bar
from arc.weights.load import DTYPES, Reader, Source
from arc.weights.save import save_shards


@torch.inference_mode()
def convert(config: EngineConfig, folder: Path, windows: Sequence[list[int]] = ()) -> list[Report]:
    """Writes `folder`, which appears only once it is whole. It calibrates on any `windows` of tokens."""
    checkpoint, model, method = config.checkpoint, build_model(config), config.experts
    assert method
    # transformers saves a model without its MTP block, and leaves the block in config.json.
    if config.whole.mtp and any(name.startswith("mtp.") for name in stored_tensors(model, checkpoint)):
        with on_meta_device(config.dtype), target_context(config, config.checkpoint).active():
            model.attach_mtp()
    stored = match_formats(model, checkpoint)
    plan_loads(model, checkpoint.model_id, stored)  # refuses a checkpoint that could not be served
    with resuming(folder, config, windows) as draft:
        layers = _layers(model, draft)
        others, pending = _other_tensors(layers, stored), [each for each in layers if not each.file.exists()]
        if len(pending) < len(layers):
            structlog.get_logger().info("resuming", layers_done=len(layers) - len(pending), of=len(layers))
        with progress_bar("Rounding experts", sum(layer.experts.count for layer in pending)) as advance:
            rounder = Rounder(method, stored, torch.device(config.device), advance)
            if windows and pending:
                calibrate(config, model, others, layers, rounder, windows)
            for layer in pending:  # the text does not reach an MTP block
                rounder.save(layer)
        save_shards(draft, _copied(others), [layer.file for layer in layers])
        _copy_small_files(config, draft)
        saved = checkpoint.config | {rotated.CONFIG_KEY: rotated.config_entry(method)}
        (draft / "config.json").write_text(json.dumps(saved, indent=2))
        return [layer.report() for layer in layers]


def _layers(model: CausalLM, draft: Path) -> list[Layer]:
    found = [(path, module) for path, module in model.named_modules() if isinstance(module, Experts)]
    return [
        Layer.of(model, path, experts, draft / f"model-experts-{number:05}.safetensors")
        for number, (path, experts) in enumerate(found, 1)
    ]


def _other_tensors(layers: Sequence[Layer], stored: Stored) -> Stored:
    """All that is not the experts', skipped tensors too."""
    replaced: set[str] = set()
    for part in (part for layer in layers for part in layer.parts):
        method = part.stored_method(stored)
        replaced |= {*part.sources(method), *map(part.name, (*method.unread, *method.implied(0, 0)))}
    return {name: tensor for name, tensor in stored.items() if name not in replaced}


def _copied(stored: Stored) -> Iterator[tuple[str, Tensor]]:
    reader, cpu = Reader(stored), torch.device("cpu")
    with progress_bar("Copying the rest", sum(tensor.size for tensor in stored.values())) as advance:
        for name, tensor in stored.items():
            yield tensor.name, reader.read(name, Source(tensor.shape, DTYPES[tensor.dtype]), cpu)
            advance(tensor.size)


def _copy_small_files(config: EngineConfig, draft: Path) -> None:
    checkpoint = config.checkpoint
    optional = map(checkpoint.file, ("generation_config.json", "LICENSE"))
    for path in (*checkpoint.tokenizer_files(), *filter(None, optional)):
        copy = draft / path.relative_to(checkpoint.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
