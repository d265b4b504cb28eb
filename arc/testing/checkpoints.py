"""Tiny checkpoints, written by transformers, in which every parameter is random."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

SHAPE = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write(
    folder: Path,
    model_type: str,
    sharpness: float = 2.0,
    edit: Callable[[Any], object] | None = None,
    shard_size: str = "1GB",
    **config: Any,
) -> Path:
    """`sharpness` is the deviation of attention scores: near 0 attention is a mean, and any cache passes.

    `config` adds to `SHAPE`, and `edit` may change transformers' model before it is saved.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | config))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() >= 2:
                parameter.normal_(0, parameter.shape[-1] ** -0.5, generator=generator)
            else:
                parameter.normal_(1 if "norm" in name else 0, 0.2, generator=generator)
            if "q_proj" in name or "q_norm" in name:
                parameter *= sharpness
        if edit:
            edit(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def add_key_outliers(model: Any, factor: float = 30) -> None:
    """Makes two rotary pairs of every key head loud and their queries quiet, which changes no score."""
    for layer in model.model.layers:
        attention = layer.self_attn
        gain = torch.ones(2, attention.head_dim // 2)
        gain[:, [3, -2]] = factor
        if hasattr(attention, "k_norm"):
            attention.k_norm.weight.data *= gain.flatten()
            attention.q_norm.weight.data /= gain.flatten()
        else:
            attention.k_proj.weight.data.view(-1, attention.head_dim, model.config.hidden_size).mul_(
                gain.view(-1, 1)
            )
            attention.q_proj.weight.data.view(-1, attention.head_dim, model.config.hidden_size).div_(
                gain.view(-1, 1)
            )
