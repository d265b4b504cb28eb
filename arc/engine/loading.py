"""Builds a model on its device, and fills it."""

import torch

from arc.engine.config import EngineConfig
from arc.layers.model import CausalLM
from arc.plugins.family import Family
from arc.weights.checkpoint import Checkpoint
from arc.weights.load import fill_dummy, load_weights


def load_model(
    config: EngineConfig, family: Family, checkpoint: Checkpoint, with_mtp: bool = False
) -> CausalLM:
    # As a default, not a cast, so that a parameter that names its own type keeps it.
    usual = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, config.dtype))
    try:
        with torch.device("meta"):
            model = family.build(checkpoint.config)
            if with_mtp:
                model.attach_mtp()
    finally:
        torch.set_default_dtype(usual)
    model.to_empty(device=config.device).requires_grad_(False)
    if config.options.dummy_weights:
        fill_dummy(model.checkpoint_tensors(), config.options.seed or 0)
        model.finish_dummy()
    else:
        load_weights(checkpoint, model.checkpoint_tensors(), model.ignores, model.conversions)
    return model
