"""Builds a model on its device, and fills it."""

from collections.abc import Mapping

import torch

from arc.config.resolve import EngineConfig
from arc.models.causal_lm import CausalLM
from arc.plugins.family import Family
from arc.weights.checkpoint import Checkpoint
from arc.weights.load import fill_dummy, load_weights
from arc.weights.shard import StoredTensor, read_headers


def build_model(family: Family, checkpoint: Checkpoint, dtype: str, with_mtp: bool = False) -> CausalLM:
    """On the meta device."""
    # As a default, not a cast, so that a parameter that names its own type keeps it.
    usual = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        with torch.device("meta"):
            model = family.build(checkpoint.config)
            if with_mtp:
                model.attach_mtp()
    finally:
        torch.set_default_dtype(usual)
    return model.requires_grad_(False)


def match_headers(model: CausalLM, checkpoint: Checkpoint) -> Mapping[str, StoredTensor]:
    """Downloads the weights if need be, and fits the model, still on the meta device, to their forms."""
    stored = read_headers(checkpoint.weight_files(), model.usual_name)
    with torch.device("meta"):
        model.follow(stored)
    return stored


def load_model(
    config: EngineConfig, family: Family, checkpoint: Checkpoint, with_mtp: bool = False
) -> CausalLM:
    model = build_model(family, checkpoint, config.dtype, with_mtp)
    if config.options.dummy_weights:
        fill_dummy(model.to_empty(device=config.device).checkpoint_tensors(), config.options.seed or 0)
        model.finish_dummy()
    else:
        stored = match_headers(model, checkpoint)
        load_weights(stored, model.to_empty(device=config.device).loads(checkpoint.model_id, stored))
    return model
