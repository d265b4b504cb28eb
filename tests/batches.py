"""Batches made by hand."""

import torch

from arc.cache.batch import Batch
from arc.cache.inputs import Bounds, Chunk, Decodes, Prefills, chunk_table


def batch_of(cache, decoding=(), positions=None, chunks=(), padded=False, drafter=False, last_prompt=0):
    """`positions` [rows, queries] are the decoding rows', and `chunks` are (row, start, end).

    A `padded` batch has room to spare, as a graph's has.
    """
    device, decodes, rows, listed = cache.tables.device, None, [], []
    if len(decoding):
        decoding = torch.as_tensor(decoding, device=device)
        decodes = Decodes(decoding, positions, torch.full_like(decoding, last_prompt))
        rows = decoding.repeat_interleave(positions.shape[1]).tolist()
    for row, start, end in chunks:
        listed.append(Chunk(row, start, end, len(rows), end - 1))
        rows += [row] * (end - start)
    if not chunks:
        return Batch(cache, decodes, None, drafter)
    rows += [cache.tables.shape[1] - 1] * 3 * padded
    bounds = Bounds.of(listed, len(rows))
    if padded:
        bounds = bounds._replace(chunks=bounds.chunks + 1, context=bounds.context + 70)
    table, rows = (torch.as_tensor(x, device=device) for x in (chunk_table(listed, bounds.chunks), rows))
    return Batch(cache, decodes, Prefills(table, rows, bounds), drafter)
