"""Tiny checkpoints, and changes to them."""

import torch

from arc.testing.checkpoints import SHAPE, write

__all__ = ["SHAPE", "add_key_outliers", "write"]


def add_key_outliers(model, factor=30):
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
