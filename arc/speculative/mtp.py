"""`--draft mtp`: the checkpoint's own block for multi-token prediction."""

from __future__ import annotations

from typing import TYPE_CHECKING

from arc.speculative.autoregressive import AutoregressiveDrafter
from arc.speculative.drafter import DraftPlan, DraftRequest, Loader
from arc.system.lazy import import_on_use
from arc.types.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

    from arc.cache.batch import Batch
    from arc.cache.inputs import Prefills
    from arc.models.causal_lm import CausalLM

import_on_use(__name__)


class MtpDrafter(AutoregressiveDrafter):
    """Predicts the token at p + 2 from the model's hidden state at p and the token at p + 1."""

    name = "mtp"

    @staticmethod
    def plan(request: DraftRequest) -> DraftPlan | None:
        if request.name != "mtp":
            return None
        if request.spec.mtp is None:
            model_id = request.target.model_id
            raise UsageError(
                f"{model_id} has no MTP block to draft with; give --draft ngram or --draft MODEL"
            )
        return DraftPlan(spec=request.spec.mtp, lookback=request.depth + 1, lookahead=1)

    @staticmethod
    def extend_target(model: CausalLM) -> None:
        model.attach_mtp()

    def __init__(self, plan: DraftPlan, target: CausalLM, load: Loader) -> None:
        super().__init__(plan, target, load)
        self.target, self.network = target, target.get_submodule("mtp")
        self.ring_slots = 2 * self.lookback  # the positions that are fed again, and the rejected ones after
        self.states: Tensor | None = None  # the model's, in a ring for each row; sized by the first pass

    def key_balance(self, layer: int, first: int) -> Tensor:
        return self.target.key_balance(layer)

    def row_views(self) -> list[Tensor]:
        assert self.states is not None
        return [self.states]

    def propose(self, rows: Tensor, depth: int) -> None:
        if self.states is not None:  # before the model's first pass there is nothing to catch up with
            super().propose(rows, depth)

    def observe(self, batch: Batch, hidden: Tensor, chunks: Prefills | None) -> None:
        if self.states is None:
            self.states = hidden.new_zeros(len(self.rows.lengths), self.ring_slots, hidden.shape[1])
        rows = batch.rows
        if chunks:
            # A prompt's last position gets a wrong next token here; `propose` feeds it again.
            self.run(Batch(self.cache, None, chunks, drafter=True), hidden)
            _, ends = batch.tokens.extents(len(self.states))
            lapped = batch.positions < ends - self.ring_slots
            rows = rows.masked_fill(lapped, self.rows.padding)
        self.states[rows, batch.positions % self.ring_slots] = hidden

    def run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        assert self.states is not None
        if hidden is None:
            hidden = self.states[batch.rows, batch.positions % self.ring_slots]
        return self.network(self.tokens(batch), hidden, batch)
