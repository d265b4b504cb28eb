"""`--draft ngram`: a sequence is guessed to go on as it did the last time that it ended this way."""

from __future__ import annotations

from typing import TYPE_CHECKING

from arc.speculative.drafter import Drafter, DraftPlan, DraftRequest
from arc.system.lazy import import_on_use

if TYPE_CHECKING:
    from torch import Tensor

    from arc.kernels.sampling.lookup import look_up

import_on_use(__name__)


class PromptLookup(Drafter):
    name = "ngram"

    @staticmethod
    def plan(request: DraftRequest) -> DraftPlan | None:
        return DraftPlan() if request.name == "ngram" else None

    def propose(self, rows: Tensor, depth: int) -> None:
        drafts = look_up(self.rows.tokens, rows, self.rows.lengths, depth)
        self.rows.tokens[rows[:, None], self.rows.span(rows, 1, depth)] = drafts
