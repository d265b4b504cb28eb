"""A step's one pass through the model, replayed from a graph if one holds it."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from arc.cache.batch import Batch
from arc.cache.inputs import Chunk, Decodes, Prefills
from arc.cache.manager import Cache
from arc.cache.transfer import upload
from arc.models.causal_lm import CausalLM
from arc.models.decoder import Decoder
from arc.runner.graphs import Graphs, buckets
from arc.runner.inputs import DRAFT, GENERATED, Inputs, Shape, padded_size
from arc.runner.rows import Rows
from arc.types.step import Segment

if TYPE_CHECKING:
    from arc.speculative.verifier import Verifier

RowPass = Callable[[Tensor, int], Tensor]  # takes the decoding rows, and their number of drafts
Depths = Mapping[int, Sequence[int]]  # for each of the `buckets`, the numbers of drafts that it may have


class Passes:
    """A pass advances the rows' lengths by all of its tokens but the drafts, which are not yet verified."""

    def __init__(self, model: CausalLM, cache: Cache, rows: Rows, verifier: "Verifier | None") -> None:
        self.model, self.cache, self.rows, self.verifier = model, cache, rows, verifier
        self.graphs: Graphs | None = None
        self._buckets = buckets(rows.padding)
        self._decoding = torch.full((rows.padding,), rows.padding, device=rows.device)  # the graphs' input
        self._loaded: list[int] = []
        self._buffers: dict[Shape, Tensor] = {}  # the inputs of the graphs with chunks, smallest first

    def capture(self, depths: Depths, shapes: Sequence[Shape]) -> None:
        graphs = Graphs()
        self._buffers = {shape: self._upload(Inputs([]), shape) for shape in shapes}
        for shape, buffer in reversed(self._buffers.items()):
            graphs.capture("mixed", shape.bounds.tokens, partial(self._mixed, buffer, shape))
        for drafts in sorted(set().union(*depths.values()), reverse=True):
            runs: list[RowPass] = [self.decode]
            if self.verifier and (drafts or self.verifier.drafter.lookback):
                runs.append(self.verifier.propose)
            if self.verifier and drafts:
                runs.append(self.verifier.accept)
            for run in runs:
                for size in reversed(self._buckets):
                    if drafts in depths[size]:
                        graphs.capture((run, drafts), size, partial(run, self._decoding[:size], drafts))
        self.graphs = graphs

    def load(self, rows: list[int]) -> Tensor:
        """Sets the decoding rows for the calls of `on_rows` that follow, and returns them on the device."""
        if rows != self._loaded:
            padding = [self.rows.padding] * (self._bucket(len(rows)) - len(rows))
            self._decoding[: len(rows) + len(padding)] = upload(rows + padding, self.rows.device)
            self._loaded = rows
        return self._decoding[: len(rows)]

    def on_rows(self, run: RowPass, drafts: int) -> Tensor:
        """Runs `decode`, or one of the verifier's passes, on the loaded rows."""
        count = len(self._loaded)
        if self.graphs is None:
            return run(self._decoding[:count], drafts)
        result = self.graphs.replay((run, drafts), self._bucket(count))
        return result[: len(result) // self._bucket(count) * count]

    def decode(self, rows: Tensor, drafts: int) -> Tensor:
        """Feeds the next token and the drafts of each row, and returns their hidden states."""
        decodes = self.rows.decodes(rows, 0, 1 + drafts)
        hidden = self._forward(Batch(self.cache, decodes, None), None)
        before = decodes.positions[:, 0]
        self._commit(rows, before, before + 1)
        self.rows.lengths.index_add_(0, rows, (before >= 0).long())
        return hidden

    def rehearse(self, drafts: int, rows: int = 1) -> None:
        """Decodes rows of padding, which changes nothing."""
        self.decode(torch.full((rows,), self.rows.padding, device=self.rows.device), drafts)

    def mixed(self, segments: Sequence[Segment]) -> tuple[Tensor, bool]:
        """Feeds any segments together. Returns their hidden states, and whether a graph served."""
        inputs, needed, shape = self._plan(segments)
        if self.graphs and shape:
            self._buffers[shape].copy_(self._upload(inputs, shape))
            return self.graphs.replay("mixed", shape.bounds.tokens)[: inputs.tokens], True
        return self._mixed(self._upload(inputs, needed), needed, inputs.chunks)[: inputs.tokens], False

    def leaves_graphs(self, segments: Sequence[Segment]) -> bool:
        """Whether steps are replayed, but `mixed` would have to launch this one from Python."""
        return self.graphs is not None and self._plan(segments)[2] is None

    def _plan(self, segments: Sequence[Segment]) -> tuple[Inputs, Shape, Shape | None]:
        """The segments' inputs, the least shape that holds them, and that of a graph that does."""
        inputs = Inputs(segments, drafter_prefills=bool(self.verifier and self.verifier.drafter.lookback))
        on_gpu = self.rows.device.type == "cuda"
        needed = inputs.shape(padded_size(inputs.tokens) if on_gpu else inputs.tokens)
        shape = next((shape for shape in self._buffers if shape.bounds.tokens >= needed.bounds.tokens), None)
        return inputs, needed, shape if shape and shape.holds(needed) else None

    def _mixed(self, buffer: Tensor, shape: Shape, chunks: Sequence[Chunk] = ()) -> Tensor:
        """Here each generated token attends as a sequence of its own, which gives the same bits."""
        (rows, offsets, kinds), model_chunks, drafter_chunks = shape.split(buffer)
        decodes, lengths = None, self.rows.lengths
        if count := shape.generated:
            absent = (kinds[:count] != DRAFT) & (kinds[:count] != GENERATED)
            positions = (lengths[rows[:count]] + offsets[:count]).masked_fill_(absent, -1)
            decodes = Decodes(rows[:count], positions[:, None], self.rows.last_prompt[rows[:count]])
        batch = Batch(self.cache, decodes, Prefills(model_chunks, rows, shape.bounds, chunks))
        wanted = padded_size(shape.generated + shape.bounds.logits)
        if 2 * wanted <= shape.bounds.tokens and not self.verifier:  # a drafter reads every hidden state
            batch.few_wanted = wanted
        hidden = self._forward(batch, partial(Prefills, drafter_chunks, rows, shape.bounds))
        if decodes:
            self._commit(decodes.rows, positions, positions + (kinds[:count] == GENERATED))
        lengths.index_add_(0, rows, (kinds >= GENERATED).long())
        return hidden

    def _forward(self, batch: Batch, drafter_chunks: Callable[[], Prefills] | None) -> Tensor:
        """Runs the model, and shows the drafter its states."""
        tokens = self.rows.tokens[batch.rows, batch.positions]
        if self.model.adapter_pool:
            self.model.adapter_pool.begin_pass(batch, self.rows.adapter_slots)
        if self.verifier is None:
            return self.model(tokens, batch)
        drafter = self.verifier.drafter
        if drafter.taps:
            hidden, states = cast(Decoder, self.model).forward_tapped(tokens, batch, drafter.taps)
        else:
            hidden = states = self.model(tokens, batch)
        drafter.observe(batch, states, drafter_chunks() if drafter_chunks else None)
        return hidden

    def _commit(self, rows: Tensor, before: Tensor, after: Tensor) -> None:
        self.cache.commit(rows, before, after)
        if self.verifier:
            self.verifier.drafter.commit(rows, before, after)

    def _bucket(self, rows: int) -> int:
        return self._buckets[bisect_left(self._buckets, rows)]

    def _upload(self, inputs: Inputs, shape: Shape) -> Tensor:
        return upload(inputs.pack(shape, self.rows.padding), self.rows.device)
