"""Choosing which compressed entries a query reads. The work follows each sequence's true length."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from arc.plugins.kernels import (
    PROGRAMS,
    Branch,
    Fp8Inputs,
    dependent_launch,
    kernel_for,
    load_vectors,
    padded,
    pdl_launch_dependents,
    pdl_wait,
    sortable_keys,
)
from arc.plugins.layers import Batch, Linear, VectorLayer
from arc_plugins.deepseek4.compressor import Compressor
from arc_plugins.deepseek4.config import INDEXED_RATIO, V4Config
from arc_plugins.deepseek4.precision import fp32_linear
from arc_plugins.deepseek4.rotary import apply_rope

REFERENCE_TOKENS = 32  # whose keys the reference gathers at once


class Prepared(NamedTuple):
    keys: Branch[VectorLayer]
    weights: Branch[Tensor]


class Indexer(nn.Module):
    def __init__(self, config: V4Config, stream: int) -> None:
        super().__init__()
        self.heads, self.dim, self.top_k = config.index_n_heads, config.index_head_dim, config.index_topk
        self.compressor = Compressor(config, INDEXED_RATIO, self.dim, stream)
        self.wq_b = Linear(config.q_lora_rank, self.heads * self.dim, role="dense")
        self.weights_proj = Linear(config.hidden_size, self.heads)

    def prepare(self, x: Tensor, batch: Batch) -> Prepared:
        """Starts what reads only the layer's input: writing the keys, and weighing each token's heads."""
        return Prepared(Branch(self.compressor, x, batch), Branch(self._head_weights, x))

    def _head_weights(self, x: Tensor) -> Tensor:
        # The published scale of these weights is positive, so it cannot change the order.
        return self.weights_proj.adapt(x, fp32_linear(x, self.weights_proj.weight))

    def forward(
        self, cos_sin: Tensor, low_rank_queries: Tensor | Fp8Inputs, prepared: Prepared, batch: Batch
    ) -> Tensor:
        """The entries [tokens, index_topk] that each token reads, oldest first, and then -1."""
        queries = apply_rope(self.wq_b(low_rank_queries).unflatten(1, (self.heads, self.dim)), cos_sin)
        keys, weights = prepared.keys.join(), prepared.weights.join()
        chosen = []
        for tile, max_entries in keys.tiles(entry_bytes=4):
            scores = weights.new_empty(tile.stop - tile.start, max_entries + 16 - max_entries % 16)
            score_entries(scores, queries[tile], weights[tile], keys, tile, self.top_k)
            chosen.append(choose_entries(scores, batch.positions[tile], self.top_k))
            del scores  # or the next tile's would be allocated beside it
        return chosen[0] if len(chosen) == 1 else torch.cat(chosen)


def score_entries_reference(
    scores: Tensor, queries: Tensor, weights: Tensor, keys: VectorLayer, tile: slice, top_k: int
) -> None:
    """Fills in the scores of each token's complete entries, if it has more than `top_k` to choose from."""
    for start in range(0, len(scores), REFERENCE_TOKENS):
        part = slice(start, min(start + REFERENCE_TOKENS, len(scores)))
        tokens = slice(tile.start + part.start, tile.start + part.stop)
        entries = keys.complete(tokens)
        logits = (queries[part].float() @ keys.read(tokens, entries).float().mT).relu_()
        wanted = (entries >= 0) & ((entries >= 0).sum(1, keepdim=True) > top_k)
        old = scores[part, : entries.shape[1]]
        old.copy_(torch.where(wanted, (weights[part, None] @ logits)[:, 0], old))


@triton.jit(
    do_not_specialize=["width", "table_width"],
    do_not_specialize_on_alignment=["Weights", "Table", "Rows", "Positions"],
)
def _score_entries(
    Scores: tl.tensor, Queries: tl.tensor, Weights: tl.tensor, Pages: tl.tensor, Table: tl.tensor,
    Rows: tl.tensor, Positions: tl.tensor, width: int, table_width: int, HEADS: tl.constexpr,
    RATIO: tl.constexpr, TOP_K: tl.constexpr, LAYOUT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    head, channel = tl.arange(0, padded(HEADS))[None, :], tl.arange(0, padded(LAYOUT.dim))[:, None]
    pdl_wait()
    pdl_launch_dependents()
    count = (tl.load(Positions + token).to(tl.int32) + 1) // RATIO
    if (count <= TOP_K) | (count <= first):
        return
    Query = Queries + (token * HEADS + head) * LAYOUT.dim + channel
    queries = tl.load(Query, (head < HEADS) & (channel < LAYOUT.dim), 0.0)
    weights = tl.load(Weights + token * HEADS + head, head < HEADS, 0.0)
    Row = Table + tl.load(Rows + token) * table_width
    for start in range(first, count, tl.num_programs(1) * BLOCK):
        entries = start + tl.arange(0, BLOCK)
        keys = load_vectors(Pages, Row, entries, entries < count, queries.dtype, LAYOUT)
        logits = tl.maximum(tl.dot(keys, queries, input_precision="ieee"), 0.0)
        tl.store(Scores + token * width + entries, tl.sum(logits * weights, 1), entries < count)


@kernel_for(score_entries_reference)
def score_entries(
    scores: Tensor, queries: Tensor, weights: Tensor, keys: VectorLayer, tile: slice, top_k: int
) -> None:
    tokens, width = scores.shape
    store, block = keys.store, 64
    # Several programs a token even in a large batch, so that one long sequence does not hold it up.
    programs = min(triton.cdiv(width, 4 * block), max(8, PROGRAMS // tokens))
    _score_entries[tokens, programs](
        scores, queries, weights, keys.pages, store.table, keys.tokens.rows[tile],
        keys.tokens.positions[tile], width, store.table.stride(0), queries.shape[1], store.stride, top_k,
        store.layout, block, launch_pdl=dependent_launch(),
    )  # fmt: skip


def choose_entries_reference(scores: Tensor, positions: Tensor, top_k: int) -> Tensor:
    """Chooses each token's `top_k` best entries, oldest first. Of equal scores the older is the better."""
    counts = (positions[:, None] + 1) // INDEXED_RATIO
    scores = torch.nn.functional.pad(scores[:, : int(counts.max())], (0, top_k))
    complete = torch.arange(scores.shape[1], device=scores.device) < counts
    scores = scores.masked_fill(counts <= top_k, 0).masked_fill(~complete, -torch.inf)
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort().values
    return best.masked_fill(best >= counts, -1).int()


@triton.jit
def _leading_bits(Scores: tl.tensor, mask: tl.tensor, dropped: tl.tensor) -> tl.tensor:
    """Loads scores as unsigned keys in the same order, without their `dropped` lowest bits."""
    keys = sortable_keys(tl.load(Scores, mask, 0.0)) ^ -(2**31)
    return keys.to(tl.uint32, bitcast=True) >> dropped.to(tl.uint32)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["Positions"])
def _choose_entries(
    Scores: tl.tensor, Positions: tl.tensor, Chosen: tl.tensor, width: int, RATIO: tl.constexpr,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    Scores, Chosen = Scores + token * width, Chosen + token * TOP_K
    pdl_wait()
    pdl_launch_dependents()
    count = (tl.load(Positions + token).to(tl.int32) + 1) // RATIO
    if count <= TOP_K:
        place = tl.arange(0, triton.next_power_of_2(TOP_K))
        tl.store(Chosen + place, tl.where(place < count, place, -1), place < TOP_K)
        return
    # A radix select: four bits at a time, the highest cutoff that TOP_K scores still reach.
    cutoff, dropped, digits = tl.full([], 0, tl.uint32), tl.full([], 32, tl.int32), tl.arange(0, 16)
    tied = count  # the scores at the cutoff
    room = tl.full([], TOP_K, tl.int32)  # how many of them are wanted
    while (tied > room) & (dropped > 0):
        dropped -= 4
        counts = tl.zeros([16], tl.int32)
        for start in range(0, count, BLOCK):
            entries = start + tl.arange(0, BLOCK)
            keys = _leading_bits(Scores + entries, entries < count, dropped)
            counts += tl.histogram((keys & 15).to(tl.int32), 16, (entries < count) & (keys >> 4 == cutoff))
        digit = tl.sum((tl.sum(counts) - tl.cumsum(counts, 0) >= room).to(tl.int32))
        cutoff = cutoff << 4 | digit.to(tl.uint32)
        tied = tl.sum(tl.where(digits == digit, counts, 0))
        room -= tl.sum(tl.where(digits > digit, counts, 0))
    for start in range(0, count, BLOCK):
        entries = start + tl.arange(0, BLOCK)
        keys = _leading_bits(Scores + entries, entries < count, dropped)
        ties = ((entries < count) & (keys == cutoff)).to(tl.int32)
        taken = (entries < count) & (keys > cutoff) | (ties > 0) & (tl.cumsum(ties, 0) <= room)
        tl.store(Chosen + tl.cumsum(taken.to(tl.int32), 0) - 1, entries, taken)
        Chosen, room = Chosen + tl.sum(taken.to(tl.int32)), room - tl.sum(ties)


@kernel_for(choose_entries_reference)
def choose_entries(scores: Tensor, positions: Tensor, top_k: int) -> Tensor:
    chosen = scores.new_empty(len(scores), top_k, dtype=torch.int32)
    _choose_entries[(len(scores),)](
        scores, positions, chosen, scores.shape[1], INDEXED_RATIO, top_k, 2048, num_warps=8,
        launch_pdl=dependent_launch(),
    )  # fmt: skip
    return chosen
