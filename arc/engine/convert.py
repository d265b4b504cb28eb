"""Saves a checkpoint with its experts requantised, one matrix at a time: the model need not fit in memory."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from arc.config.resolve import EngineConfig
from arc.models.causal_lm import CausalLM
from arc.models.loading import build_model, match_headers
from arc.quant.method import FORMS, Rotated
from arc.system.progress import progress_bar
from arc.system.textfile import replacing
from arc.types.packing import EXPERTS_KEY
from arc.weights.load import DTYPES, Reader, Source
from arc.weights.save import save_shards
from arc.weights.shard import StoredTensor

SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "LICENSE",
)


def convert(config: EngineConfig, folder: Path) -> None:
    checkpoint, own = config.checkpoint, config.own_checkpoint
    model = build_model(config.family, own, config.dtype, with_mtp=config.whole.mtp is not None)
    stored = match_headers(model, checkpoint)
    model.loads(checkpoint.model_id, stored)
    files = [path for name in SMALL_FILES if (path := checkpoint.file(name))]
    with replacing(folder) as draft:
        draft.mkdir(parents=True)
        for path in files:
            shutil.copyfile(path, draft / path.name)
        saved = checkpoint.config | {EXPERTS_KEY: own.config[EXPERTS_KEY]}
        (draft / "config.json").write_text(json.dumps(saved, indent=2))
        save_shards(draft, _converted(model, stored, torch.device(config.device)))


def _converted(
    model: CausalLM, stored: Mapping[str, StoredTensor], device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """The experts in their new form, and then every other tensor as it is, those that Arc skips too."""
    reader, rest = Reader(stored), dict(stored)
    with progress_bar("Converting", sum(tensor.size for tensor in stored.values())) as advance:
        for part in model.projections():
            if isinstance(new := part.matrix.layout and FORMS[part.matrix.layout], Rotated):
                old = part.stored_form(stored)
                sources = part.sources(old)
                tensors = [reader.read(name, source, device) for name, source in sources.items()]
                saved = new.store(*part.requantised(old, *tensors))
                yield from zip(part.sources(new), (tensor.cpu() for tensor in saved), strict=True)
                advance(sum(rest.pop(name).size for name in sources))
        for name, tensor in rest.items():
            yield (
                tensor.name,
                reader.read(name, Source(tensor.shape, DTYPES[tensor.dtype]), torch.device("cpu")),
            )
            advance(tensor.size)
