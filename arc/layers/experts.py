"""A mixture of gated MLPs. A family chooses among them in the usual way, or in its own."""

import torch
from torch import Tensor, nn

from arc.compat import released
from arc.distributed.collectives import all_reduce_sum
from arc.kernels.formats.fp8_inputs import Fp8Inputs, unrounded
from arc.kernels.moe.experts import Mixture, Term, choose_experts, run_experts
from arc.layers.linear import Linear
from arc.types.context import current_context


@released
class Experts(nn.Module):
    """Gated experts. A checkpoint calls expert N's gate, up and down projections `N.<name>`, by `names`.

    With a `limit`, each computes silu(min(gate, limit)) * clamp(up, -limit, limit); with `gelu`, it computes
    gelu(gate) * up. Each rank holds its own span of the experts, and all ranks see every token.
    """

    def __init__(
        self,
        count: int,
        hidden: int,
        width: int,
        limit: float | None = None,
        *,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        gelu: bool = False,
    ) -> None:
        super().__init__()
        self.count, self.limit, self.gelu, self.ranks = count, limit, gelu, current_context().ranks
        self.held = range(count)[self.ranks.span(count)]
        self.on_other_ranks = [f"{i}.{name}" for i in range(count) if i not in self.held for name in names]
        gate, up, down = names
        stacked = {f"{i}.{name}": width for i in self.held for name in (gate, up)}
        self.gate_up = Linear(hidden, stacked, role="expert")
        self.down = Linear(width, {f"{i}.{down}": hidden for i in self.held}, role="expert")
        self.used: Tensor  # see `track_use`
        self.register_buffer("used", torch.zeros(len(self.held), dtype=torch.int8), persistent=False)

    def forward(self, x: Tensor | Fp8Inputs, chosen: Tensor, weights: Tensor, plus: Term = None) -> Tensor:
        """The sum of each token's `chosen` experts [tokens, k], times their `weights` [tokens, k].

        `plus` is this rank's term of another sum, such as a shared expert's, which then needs no exchange.
        """
        if self.ranks.count > 1:
            # Those below this rank's wrap round to beyond it, and all that are beyond become "none".
            chosen = ((chosen - self.held.start) % self.count).clamp_max_(len(self.held))
        mixture = Mixture(
            self.gate_up.matrix, self.down.matrix, self.limit, self.used, self.ranks.count, self.gelu
        )
        return all_reduce_sum(self.ranks, run_experts(x, chosen, weights, mixture, plus))


class SparseMLP(nn.Module):
    """Experts behind a softmax router. With `normalise`, the weights of the `active` ones sum to 1."""

    def __init__(self, hidden: int, width: int, count: int, active: int, *, normalise: bool) -> None:
        super().__init__()
        self.active, self.normalise = active, normalise
        self.gate, self.experts = Linear(hidden, count), Experts(count, hidden, width)

    def forward(self, x: Tensor | Fp8Inputs) -> Tensor:
        return self.experts(x, *choose_experts(self.gate(unrounded(x)), self.active, self.normalise))


def track_use(model: nn.Module) -> Tensor | None:
    """Returns flags [layers, experts], which each pass sets for the experts that it reads.

    The caller clears them. An MTP block is left out, and a model with no experts gives None. Call this before
    capturing graphs.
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
