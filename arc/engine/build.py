"""Builds and loads the models that a configuration names."""

import torch

from arc.config.describe import build_context, family_of, target_context
from arc.config.resolve import EngineConfig
from arc.models.adapters import load_adapters
from arc.models.causal_lm import CausalLM
from arc.models.loading import load_checkpoint, load_dummy, on_meta_device
from arc.plugins.discovery import all_drafters
from arc.weights.checkpoint import Checkpoint


def build_model(config: EngineConfig, draft: Checkpoint | None = None) -> CausalLM:
    """Builds, on the meta device, this rank's share of the model, or the whole of a `draft` model."""
    checkpoint = draft or config.checkpoint
    context = build_context(draft, config.flags) if draft else target_context(config, checkpoint)
    with on_meta_device(config.dtype), context.active():
        model = family_of(checkpoint).build(checkpoint.config, context)
        if config.drafting and not draft:
            all_drafters()[config.drafting.drafter].extend_target(model)
    return model.requires_grad_(False)


def load_model(config: EngineConfig, draft: Checkpoint | None = None) -> CausalLM:
    model = build_model(config, draft)
    if not draft and (adapters := config.checkpoint.adapters):
        dtype = getattr(torch, config.dtype)
        model.adapter_pool = load_adapters(model, adapters, config.max_loras, dtype, config.device)
    if config.options.dummy_weights:
        load_dummy(model, config.options.seed or 0, config.device)
    else:
        load_checkpoint(model, draft or config.checkpoint, config.device)
    return model
