"""Gated DeltaNet: a layer that keeps a recurrent state in the place of keys and values."""

from functools import cached_property

import torch
from torch import Tensor, nn

from arc.plugins import Cut
from arc.plugins.kernels import Branch
from arc.plugins.layers import Batch, ColumnParallelLinear, DeltaInputs, RMSNorm, RowParallelLinear
from arc_plugins.qwen3_5.config import Qwen35Config


class Convolution(nn.Module):
    """The weights of a depthwise convolution, which the state's kernels apply."""

    def __init__(self, channels: int, taps: int, cut: Cut) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(cut.ranks.share(channels), 1, taps))
        self.cuts = {"weight": cut}

    @cached_property
    def by_tap(self) -> Tensor:
        return self.weight[:, 0].T.contiguous()


class GatedDeltaNet(nn.Module):
    """Number `layer` in the model's spec. Ranks share out the heads."""

    def __init__(self, config: Qwen35Config, layer: int) -> None:
        super().__init__()
        self.layer, hidden, shape, ranks = layer, config.hidden_size, config.recurrence, config.ranks
        qkv = Cut(0, ranks, (shape.key_channels, shape.key_channels, shape.value_channels))
        parts = {"in_proj_qkv": sum(qkv.sections), "in_proj_z": shape.value_channels}
        self.qkvz_proj = ColumnParallelLinear(hidden, parts)
        self.qkvz_proj.part_cuts["in_proj_qkv"] = qkv
        gates = dict.fromkeys(("in_proj_b", "in_proj_a"), shape.value_heads)
        self.ba_proj = ColumnParallelLinear(hidden, gates, role=None)
        self.conv1d = Convolution(sum(qkv.sections), config.linear_conv_kernel_dim, qkv)
        self.A_log = nn.Parameter(torch.empty(ranks.share(shape.value_heads), dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty_like(self.A_log))
        self.cuts = dict.fromkeys(("A_log", "dt_bias"), Cut(0, ranks))
        self.norm = RMSNorm(shape.value_dim, config.rms_norm_eps)  # the only one with a plain weight
        self.out_proj = RowParallelLinear(shape.value_channels, hidden)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        state, gates = batch.state(self.layer), Branch(self.ba_proj, x)
        weights = (self.conv1d.by_tap, self.A_log, self.dt_bias, self.norm.weight)
        return self.out_proj(
            state.advance(DeltaInputs(self.qkvz_proj(x), gates.join(), *weights, self.norm.eps))
        )
