"""Each request's row of device-resident tables."""

import numpy as np
import torch
from torch import Tensor

from arc.cache.inputs import Decodes
from arc.cache.manager import Cache
from arc.cache.transfer import upload
from arc.distributed.collectives import broadcast_from_rank0
from arc.kernels.sampling.sample import sample
from arc.types.ranks import ALONE, Ranks
from arc.types.step import NOT_FINITE, Admission, Step


class Rows:
    """The tables from which a step reads its inputs, so that it can be launched before the last is read."""

    def __init__(self, count: int, max_seq_len: int, device: torch.device, ranks: Ranks = ALONE) -> None:
        self.device, self.ranks = device, ranks
        self.padding = count  # the row that fills a graph's unused places; its length stays -1
        self.tokens = torch.zeros(count + 1, max_seq_len, dtype=torch.int32, device=device)
        self.lengths = torch.full((count + 1,), -1, device=device)  # tokens whose keys are cached
        self.last_prompt = torch.zeros_like(self.lengths)  # the last position that is prefilled
        self.seeds = torch.zeros_like(self.lengths)
        self.adapter_slots = torch.zeros_like(self.lengths)
        self.settings = torch.zeros(count + 1, 4, device=device)  # as `sample` reads them
        self.draft_limits = torch.zeros_like(self.lengths)  # the most that a row may keep in a step

    def span(self, rows: Tensor, first: int, count: int) -> Tensor:
        """`count` positions of each row, from its length plus `first`. A padding row's are -1."""
        lengths = self.lengths[rows, None]
        if (first, count) == (0, 1):
            return lengths
        return (lengths + torch.arange(first, first + count, device=self.device)).masked_fill_(
            lengths < 0, -1
        )

    def decodes(self, rows: Tensor, first: int, count: int) -> Decodes:
        return Decodes(rows, self.span(rows, first, count), self.last_prompt[rows])

    def draw(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """The token that each row's settings and seed give at that position."""
        return broadcast_from_rank0(self.ranks, sample(logits, rows, self.settings, self.seeds, positions))

    def write(self, rows: Tensor, positions: Tensor, drawn: Tensor) -> None:
        """Puts drawn tokens in the table. `NOT_FINITE` becomes token 0, which the step in flight can feed."""
        self.tokens[rows, positions] = drawn % NOT_FINITE

    def apply(self, step: Step, cache: Cache) -> None:
        """Copies to the device what the step changes: new pages, tokens that the host chose, new requests."""
        if step.page_writes:
            groups, rows, columns, pages = upload(np.transpose(step.page_writes), self.device)
            cache.tables[groups, rows, columns] = pages.int()
        for row, position, tokens in step.token_writes:
            self.tokens[row, position : position + len(tokens)] = upload(tokens, self.device, np.int32)
        if step.admissions:
            rows, lengths = self.admit(step.admissions)
            for store in cache.stores.values():
                store.resume(rows, lengths)

    def admit(self, admissions: list[Admission]) -> tuple[Tensor, Tensor]:
        """Fills the rows of these requests. Returns the rows, and their lengths."""
        numbers, settings = [], []
        for request, row, tokens, cached, prefill_end, adapter_slot in admissions:
            sampling = request.sampling
            self.tokens[row, : len(tokens)] = upload(tokens, self.device, np.int32)
            seed = ((sampling.seed or 0) + 2**63) % 2**64 - 2**63
            numbers.append((row, cached, max(0, prefill_end - 1), seed, adapter_slot))
            # Below this, dividing by the temperature would overflow, and the draw is greedy anyway.
            temperature = sampling.temperature if sampling.temperature > 1e-6 else 0
            settings.append(
                (temperature, min(sampling.top_k, 2**30), max(sampling.top_p, 1e-30), sampling.min_p)
            )
        rows, lengths, last_prompt, seeds, adapter_slots = upload(np.transpose(numbers), self.device)
        self.lengths[rows], self.last_prompt[rows], self.seeds[rows] = lengths, last_prompt, seeds
        self.adapter_slots[rows] = adapter_slots
        self.draft_limits.index_fill_(0, rows, self.tokens.shape[1])
        self.settings[rows] = upload(settings, self.device, np.float32)
        return rows, lengths

    def limit_drafts(self, limits: dict[int, int]) -> None:
        """Sets the most drafts that each of these rows may keep, from now on."""
        rows, counts = upload([list(limits), list(limits.values())], self.device)
        self.draft_limits[rows] = counts
