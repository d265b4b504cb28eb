"""What ranks exchange within a step. Every rank must make the same calls in the same order."""

import torch.distributed as dist
from torch import Tensor

from arc.types.ranks import Ranks


def all_reduce_sum(ranks: Ranks, x: Tensor) -> Tensor:
    """Sums `x` over the ranks, in place."""
    if ranks.joined:
        dist.all_reduce(x)
    return x


def all_gather_columns(ranks: Ranks, x: Tensor) -> Tensor:
    """Gathers each rank's [tokens, n], side by side."""
    if not ranks.joined:
        return x
    stacked = x.new_empty(ranks.count * len(x), x.shape[1])
    dist.all_gather(list(stacked.chunk(ranks.count)), x.contiguous())
    return stacked.view(ranks.count, *x.shape).transpose(0, 1).flatten(1)


def broadcast_from_rank0(ranks: Ranks, x: Tensor) -> Tensor:
    """Overwrites `x` with the first rank's, so that no rounding or chance can set the ranks apart."""
    if ranks.joined:
        dist.broadcast(x, 0)
    return x
