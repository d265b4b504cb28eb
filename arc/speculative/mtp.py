"""`--draft mtp`: the checkpoint's own block for multi-token prediction."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.speculative.autoregressive import AutoregressiveDrafter
from arc.speculative.drafter import DraftPlan, DraftRequest
from arc.system.lazy import import_on_use
from arc.types.errors import UsageError
from arc.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from arc.cache.batch import Batch
    from arc.cache.transfer import upload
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

    def __init__(self, plan: DraftPlan, target: CausalLM, load: Callable[[Checkpoint], CausalLM]) -> None:
        super().__init__(plan, target, load)
        self.target, self.network = target, target.get_submodule("mtp")
        self.ring_slots = 2 * self.lookback  # the positions that are fed again, and the rejected ones after
        self.states: Tensor | None = None  # the model's, in a ring for each row; sized by the first pass

    def key_balance(self, layer: int, first: int) -> Tensor:
        return self.target.key_balance(layer)

    def observe(self, batch: Batch, hidden: Tensor) -> None:
        if self.states is None:
            self.states = hidden.new_zeros(len(self.rows.lengths), self.ring_slots, hidden.shape[1])
        kept: Tensor | slice = slice(None)
        if batch.prefills:
            end = decoding = batch.tokens.num_decoding
            ranges = [np.arange(decoding)]
            for chunk in batch.chunks:  # a long one would lap the ring
                end += chunk.size
                ranges.append(np.arange(end - min(self.ring_slots, chunk.size), end))
            kept = upload(np.concatenate(ranges), hidden.device)
            # A prompt's last position gets a wrong next token here; `propose` feeds it again.
            self.run(Batch(self.cache, None, batch.prefills, drafter=True), hidden[decoding:])
        self.states[batch.rows[kept], batch.positions[kept] % self.ring_slots] = hidden[kept]

    def run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        assert self.states is not None
        if hidden is None:
            hidden = self.states[batch.rows, batch.positions % self.ring_slots]
        return self.network(self.tokens(batch), hidden, batch)
