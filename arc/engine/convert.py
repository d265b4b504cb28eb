"""Saves a checkpoint with its experts requantised, one matrix at a time: the model need not fit in memory."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from arc.config.describe import target_context
from arc.config.resolve import EngineConfig
from arc.engine.build import build_model
from arc.models.causal_lm import CausalLM
from arc.models.loading import match_formats, on_meta_device, plan_loads, projections
from arc.models.stored import stored_tensors
from arc.quant import rotated
from arc.system.progress import progress_bar
from arc.system.textfile import replacing
from arc.weights.load import DTYPES, Reader, Source
from arc.weights.save import save_shards
from arc.weights.shard import StoredTensor


def convert(config: EngineConfig, folder: Path) -> None:
    """Writes `folder`, which appears only once it is whole."""
    checkpoint, model = config.checkpoint, build_model(config)
    # transformers saves a model without its MTP block, and leaves the block in config.json.
    if config.whole.mtp and any(name.startswith("mtp.") for name in stored_tensors(model, checkpoint)):
        with on_meta_device(config.dtype), target_context(config, config.checkpoint).active():
            model.attach_mtp()
    stored = match_formats(model, checkpoint)
    plan_loads(model, checkpoint.model_id, stored)  # refuses a checkpoint that could not be served
    files = [
        *checkpoint.tokenizer_files(),
        *filter(None, map(checkpoint.file, ("generation_config.json", "LICENSE"))),
    ]
    with replacing(folder) as draft:
        draft.mkdir(parents=True)
        for path in files:
            copy = draft / path.relative_to(checkpoint.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        saved = checkpoint.config | {
            rotated.CONFIG_KEY: {"format": rotated.FORMAT, "bits": config.expert_bits}
        }
        (draft / "config.json").write_text(json.dumps(saved, indent=2))
        save_shards(draft, _converted(model, stored, torch.device(config.device)))


def _converted(
    model: CausalLM, stored: Mapping[str, StoredTensor], device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Yields the experts in their new format, and then every other tensor as it is, skipped ones too."""
    reader, rest = Reader(stored), dict(stored)
    with progress_bar("Converting", sum(tensor.size for tensor in stored.values())) as advance:
        for part in projections(model):
            if part.method.requantises:
                old = part.stored_method(stored)
                sources = part.sources(old)
                weight = old.dequantise(*(reader.read(name, each, device) for name, each in sources.items()))
                saved = [tensor.cpu() for tensor in part.method.quantise(weight)]
                yield from zip(part.sources(part.method), saved, strict=True)
                advance(sum(rest.pop(name).size for name in sources))
                for name in (*old.unread, *old.implied(0, 0)):
                    rest.pop(part.name(name), None)
        for name, tensor in rest.items():
            yield (
                tensor.name,
                reader.read(name, Source(tensor.shape, DTYPES[tensor.dtype]), torch.device("cpu")),
            )
            advance(tensor.size)
