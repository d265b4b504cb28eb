"""Accepts drafts, by moving each row's length.

The model draws its own token at every drafted position, with the noise that plain decoding would use there,
and a draft is kept if it is that token. So speculation changes no draw: not its distribution, nor even
which token a seed gives.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from arc.distributed.collectives import broadcast_from_rank0
from arc.speculative.drafter import Drafter

Agreement = Callable[[Tensor, Tensor], Tensor]  # given the drafts and the model's draws, which may be kept


def simulated_agreement(rate: float) -> Agreement:
    """Keeps each draft by chance, so that a benchmark needs no trained drafter. The answers are wrong."""
    return lambda drafts, drawn: torch.rand(drafts.shape, device=drafts.device) < rate


class Verifier:
    def __init__(self, drafter: Drafter, max_depth: int, per_sequence: bool, agrees: Agreement) -> None:
        self.drafter, self.rows, self.cache = drafter, drafter.rows, drafter.cache
        self.max_depth, self.per_sequence, self.agrees = max_depth, per_sequence, agrees
        # The model's draws [row in the step, query]. A graph reads its input from a fixed place.
        self.drawn = self.rows.tokens.new_zeros(self.rows.padding, max_depth + 1)
        self._followed: list[int] = []  # the rows that decoded in the last step
        self._lag = 0  # the most of their newest positions that the drafter's cache lacks

    def needs_drafter(self, rows: list[int], drafts: int, admits: bool) -> bool:
        """Whether the drafter must run for a step's decoding rows. It is asked once in every step.

        Without drafts it runs just often enough that its cache never lacks more than it can feed again.
        """
        lookback = self.drafter.lookback
        behind = admits or rows != self._followed or self._lag >= lookback
        self._followed = rows
        self._lag = lookback if drafts else self.drafter.lookahead if behind else self._lag + 1
        return bool(rows and (drafts or (lookback and behind)))

    def propose(self, rows: Tensor, depth: int) -> Tensor:
        """Has the drafter write its drafts to the rows' table. Returns its confidence [rows, depth].

        A pass must return something: without a confidence, the rows.
        """
        confidence = self.drafter.propose(rows, depth)
        return rows if confidence is None else confidence

    def accept(self, rows: Tensor, depth: int) -> Tensor:
        """Returns each row's new tokens [rows, depth + 1], padded with -1. Its length already counts one."""
        tables, drawn = self.rows, self.drawn[: len(rows), : depth + 1]
        lengths, positions = tables.lengths[rows], tables.span(rows, 0, depth + 1)
        drafts = tables.tokens[rows[:, None], positions]
        agreed = self.agrees(drafts[:, :-1], drawn[:, :-1]).cumprod(1).sum(1)
        accepted = broadcast_from_rank0(tables.ranks, agreed.minimum(tables.draft_limits[rows]))
        if not self.per_sequence:
            accepted = accepted.masked_fill(lengths < 0, depth).min().expand_as(accepted)
        accepted = accepted.masked_fill(lengths < 0, 0)
        query = torch.arange(depth + 1, device=rows.device)
        tokens = torch.where(query < accepted[:, None], drafts, drawn)
        tables.write(rows[:, None], positions, tokens)
        tables.lengths.index_add_(0, rows, accepted)
        self.cache.commit(rows, lengths, lengths + accepted)
        self.drafter.commit(rows, lengths, lengths + accepted)
        return tokens.masked_fill(query > accepted[:, None], -1)
