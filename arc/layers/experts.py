"""A mixture of gated MLPs. Choosing among them is the family's job."""

from torch import Tensor, nn

from arc.kernels.experts import run_experts
from arc.layers.linear import Linear
from arc.types.packing import Packing


class Experts(nn.Module):
    """A checkpoint calls expert N's gate, up and down projections `N.<name>`, by `names`.

    With a `limit`, each computes silu(min(gate, limit)) * clamp(up, -limit, limit).
    """

    def __init__(
        self,
        count: int,
        hidden: int,
        width: int,
        limit: float | None = None,
        packing: Packing | None = None,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        super().__init__()
        self.limit = limit
        firsts = {f"{expert}.{name}": width for expert in range(count) for name in names[:2]}
        self.gate_up = Linear(hidden, firsts, packing=packing)
        self.down = Linear(
            width, {f"{expert}.{names[2]}": hidden for expert in range(count)}, packing=packing
        )

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The sum of each token's `chosen` experts [tokens, k], times their `weights` [tokens, k]."""
        return run_experts(x, chosen, weights, self.gate_up.matrix, self.down.matrix, self.limit)
