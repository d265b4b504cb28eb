"""Hyper-connections: residual streams [tokens, streams, hidden] that are mixed around each sublayer."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from arc_plugins.deepseek4.config import V4Config
from arc_plugins.deepseek4.precision import unit_rms, wide_parameter


class Collapse(nn.Module):
    """Weighs the streams into one. Its first `hc_mult` mixes and first scale do that."""

    def __init__(self, config: V4Config, more_mixes: int = 0, more_scales: int = 0) -> None:
        super().__init__()
        self.config = config
        self.fn = wide_parameter(config.hc_mult + more_mixes, config.hc_mult * config.hidden_size)
        self.base = wide_parameter(config.hc_mult + more_mixes)
        self.scale = wide_parameter(1 + more_scales)

    def collapse(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """The one stream, and the mixes. The streams may be flattened."""
        count = self.config.hc_mult
        streams = streams.view(len(streams), count, self.config.hidden_size)
        mixes = F.linear(unit_rms(streams.flatten(1), self.config.rms_norm_eps), self.fn)
        weights = (mixes[:, :count] * self.scale[0] + self.base[:count]).sigmoid() + self.config.hc_eps
        return (weights[..., None] * streams).sum(1).to(streams.dtype), mixes


class HyperConnection(Collapse):
    def __init__(self, config: V4Config) -> None:
        super().__init__(config, config.hc_mult + config.hc_mult**2, 2)

    def forward(self, streams: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        count = self.config.hc_mult
        x, mixes = self.collapse(streams)
        spread, carry = slice(count, 2 * count), slice(2 * count, None)
        gains = 2 * (mixes[:, spread] * self.scale[1] + self.base[spread]).sigmoid()
        flows = self._sinkhorn((mixes[:, carry] * self.scale[2] + self.base[carry]).view(-1, count, count))
        # flows[j, k] carries stream j into stream k.
        return (flows.mT @ streams.float()).addcmul_(gains[..., None], sublayer(x)[:, None]).to(streams.dtype)

    def _sinkhorn(self, logits: Tensor) -> Tensor:
        """Nearly doubly stochastic, so that mixing neither grows nor shrinks the residual."""
        eps = self.config.hc_eps
        flows = logits.softmax(2) + eps
        for axis in [1, *[2, 1] * (self.config.hc_sinkhorn_iters - 1)]:
            flows /= flows.sum(axis, keepdim=True).add_(eps)
        return flows
