"""`--draft MODEL`: a smaller model with the same vocabulary."""

from __future__ import annotations

from typing import TYPE_CHECKING

from arc.speculative.autoregressive import AutoregressiveDrafter
from arc.speculative.drafter import DraftPlan, DraftRequest, Loader
from arc.system.lazy import import_on_use
from arc.types.errors import UsageError
from arc.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from torch import Tensor

    from arc.cache.batch import Batch
    from arc.cache.inputs import Prefills
    from arc.models.causal_lm import CausalLM

import_on_use(__name__)


class DraftModel(AutoregressiveDrafter):
    name = "model"

    @staticmethod
    def plan(request: DraftRequest) -> DraftPlan:
        checkpoint = Checkpoint.open(request.name)
        spec, option = request.describe(checkpoint), f"--draft {request.name}"
        if spec.vocab_size != request.spec.vocab_size:
            raise UsageError(
                f"{option} has another vocabulary: {spec.vocab_size} tokens, not {request.spec.vocab_size}"
            )
        if not request.dummy_weights and _tokens_differ(request.target, checkpoint):
            raise UsageError(f"{option} has another vocabulary: its tokenizer gives other ids")
        if any(stream.ring or stream.recurrence for stream in spec.streams) or spec.shares_streams:
            raise UsageError(
                f"{option} cannot be a draft model: it has rings, recurrent state or shared streams"
            )
        return DraftPlan(spec=spec, checkpoint=checkpoint, lookback=1)

    def __init__(self, plan: DraftPlan, target: CausalLM, load: Loader) -> None:
        super().__init__(plan, target, load)
        assert plan.checkpoint
        self.network = load(plan.checkpoint)

    def key_balance(self, layer: int, first: int) -> Tensor:
        return self.network.key_balance(layer - first)

    def observe(self, batch: Batch, hidden: Tensor, chunks: Prefills | None) -> None:
        if chunks:
            self.run(Batch(self.cache, None, chunks, drafter=True), None)

    def run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        return self.network(self.tokens(batch), batch)


def _tokens_differ(first: Checkpoint, second: Checkpoint) -> bool:
    paths = [checkpoint.file("tokenizer.json") for checkpoint in (first, second)]
    if not all(paths):
        return False
    ours, theirs = (Tokenizer.from_file(str(path)).get_vocab(with_added_tokens=False) for path in paths)
    return ours != theirs
