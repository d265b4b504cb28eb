"""A mixture of gated MLPs. Choosing among them is the family's job."""

import torch
from torch import Tensor, nn

from arc.distributed.collectives import all_reduce_sum
from arc.kernels.moe.experts import Mixture, run_experts
from arc.layers.linear import Linear
from arc.types.packing import QuantFormat
from arc.types.ranks import ALONE, Ranks


class Experts(nn.Module):
    """A checkpoint calls expert N's gate, up and down projections `N.<name>`, by `names`.

    With a `limit`, each computes silu(min(gate, limit)) * clamp(up, -limit, limit). Each of the `ranks` holds
    its own span of the experts, and all of them see every token.
    """

    def __init__(
        self,
        count: int,
        hidden: int,
        width: int,
        limit: float | None = None,
        packing: QuantFormat | None = None,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        ranks: Ranks = ALONE,
    ) -> None:
        super().__init__()
        self.limit, self.ranks, self.held = limit, ranks, range(count)[ranks.span(count)]
        self.elsewhere = [
            f"{expert}.{name}" for expert in range(count) if expert not in self.held for name in names
        ]
        firsts = {f"{expert}.{name}": width for expert in self.held for name in names[:2]}
        self.gate_up = Linear(hidden, firsts, packing=packing)
        self.down = Linear(width, {f"{expert}.{names[2]}": hidden for expert in self.held}, packing=packing)
        self.used: Tensor  # see `track_use`
        self.register_buffer("used", torch.zeros(len(self.held), dtype=torch.int8), persistent=False)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, plus: Tensor | None = None) -> Tensor:
        """The sum of each token's `chosen` experts [tokens, k], times their `weights` [tokens, k].

        `plus` is this rank's term of another sum, such as a shared expert's, which then needs no exchange.
        """
        if self.ranks.count > 1:
            # Those below this rank's wrap round to beyond it, and all that are beyond become "none".
            chosen = ((chosen - self.held.start) % (len(self.held) * self.ranks.count)).clamp_max_(
                len(self.held)
            )
        mixture = Mixture(self.gate_up.matrix, self.down.matrix, self.limit, self.used, self.ranks.count)
        return all_reduce_sum(self.ranks, run_experts(x, chosen, weights, mixture, plus))


def track_use(model: nn.Module) -> Tensor | None:
    """Flags [layers, experts], which each pass sets for the experts that it reads. The caller clears them.

    An MTP block is left out, and a model with no experts gives None. Call this before capturing graphs.
    """
    layers = [
        m for path, m in model.named_modules() if isinstance(m, Experts) and not path.startswith("mtp.")
    ]
    if not layers:
        return None
    used = torch.stack([torch.zeros_like(layer.used) for layer in layers])
    for layer, row in zip(layers, used, strict=True):
        layer.used = row
    return used
