"""A checkpoint's tensors as a model names them, however the tool that saved them arranged them."""

import re
from dataclasses import replace
from functools import partial

import structlog
import torch

from arc.layers.experts import Experts
from arc.models.causal_lm import Loadable
from arc.types.errors import ArcError
from arc.weights.checkpoint import Checkpoint
from arc.weights.shard import StoredTensor, are_identical, read_headers

# What torch.compile, DDP, FSDP and activation checkpointing add to the names of the modules that they wrap.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def usual_name(model: Loadable, name: str) -> str:
    """The model's name for a tensor that some tool has saved under this one."""
    return model.usual_name(_WRAPPERS.sub("", name).removeprefix("module."))


def stored_tensors(model: Loadable, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Reads the weights' headers, after any download. Unties the model's head if the tensors say so."""
    stored = read_headers(checkpoint.weight_files(), partial(usual_name, model))
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            _unstack_experts(stored, model, path, module)
    if names := model.tied_names():
        embedding, head = names
        if embedding not in stored and head in stored:
            stored[embedding] = stored.pop(head)
        elif _has_own_head(stored, embedding, head):
            structlog.get_logger().warning(
                f"config.json ties {head} to {embedding}, but it differs, and is used"
            )
            with torch.device("meta"):
                model.untie()
    return stored


def _has_own_head(stored: dict[str, StoredTensor], embedding: str, head: str) -> bool:
    if head in stored:
        return not are_identical(stored[embedding], stored[head])
    return any(name.rpartition(".")[0] == head.rpartition(".")[0] for name in stored)  # a quantised one


def _unstack_experts(stored: dict[str, StoredTensor], model: Loadable, path: str, experts: Experts) -> None:
    """Replaces transformers 5's tensors [experts, rows, inputs] by a view of each expert's projection."""
    for stack, linear in (("gate_up_proj", experts.gate_up), ("down_proj", experts.down)):
        projections = dict.fromkeys(part.partition(".")[2] for part in linear.parts)
        for ending, suffix in (("", "weight"), ("_scale_inv", "weight_scale_inv")):
            name = model.stored_name(f"{path}.{stack}{ending}")
            if (tensor := stored.get(name)) is None or len(tensor.shape) != 3:
                continue
            count, rows, inputs = stored.pop(name).shape
            if count != experts.count or rows % len(projections):
                raise ArcError(f"{tensor.name} has shape {list(tensor.shape)}: not {experts.count} experts")
            parts = [
                model.stored_name(f"{path}.{i}.{each}.{suffix}") for i in range(count) for each in projections
            ]
            shape, size = (rows // len(projections), inputs), tensor.size // len(parts)
            for index, part in enumerate(parts):
                if part in stored:
                    raise ArcError(f"{part} is stored twice: on its own, and in {tensor.name}")
                stored[part] = replace(
                    tensor, name=part, shape=shape, offset=tensor.offset + index * size, size=size
                )
