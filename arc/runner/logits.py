"""What requests may do to logits before the draw. A step in which none asks pays nothing."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arc.cache.transfer import upload
from arc.types.request import Limits
from arc.types.step import Segment

# Bit t % 32 of word t // 32 allows token t.
TokenMask = NDArray[np.int32]


def adjust(
    logits: Tensor, segments: list[Segment], tokens: Tensor, limits: Limits, masks: Mapping[str, TokenMask]
) -> Tensor:
    """Row i of `logits` belongs to segment i, and is left as it is. `tokens` is the rows' table."""
    biases: list[tuple[int, int, float]] = []
    penalised, masked = [], []
    for i, (request, _, start, size, _, _) in enumerate(segments):
        sampling = request.sampling
        biases += [(i, token, bias) for token, bias in sampling.logit_bias.items()]
        if start + size - len(request.prompt) < request.min_tokens:
            biases += [
                (i, token, -np.inf) for token in limits.stop_tokens(request) if token < limits.vocab_size
            ]
        if sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1:
            penalised.append(i)
        if request.id in masks:
            masked.append(i)
    if not (biases or penalised or masked):
        return logits

    logits, device = logits.to(torch.float32, copy=True), logits.device
    if biases:
        index, token, bias = zip(*biases, strict=True)
        where = upload(np.multiply(index, logits.shape[1]) + token, device)
        logits.view(-1).index_add_(0, where, upload(bias, device, np.float32))
    if penalised:
        rows = upload(penalised, device)
        logits[rows] = _penalise(logits[rows], [segments[i] for i in penalised], tokens)
    if masked:
        rows, words = (
            upload(masked, device),
            upload([masks[segments[i].request.id] for i in masked], device, np.int32),
        )
        allowed = (words[..., None] >> torch.arange(32, device=device, dtype=torch.int32) & 1).flatten(1)
        logits[rows] = logits[rows].masked_fill_(allowed[:, : logits.shape[1]] == 0, -torch.inf)
    return logits


def _penalise(logits: Tensor, segments: list[Segment], tokens: Tensor) -> Tensor:
    """Counts come from the device's own table, since the host has not yet seen the newest token."""
    spans = [(segment.row, len(segment.request.prompt), segment.start + segment.size) for segment in segments]
    samplings = [segment.request.sampling for segment in segments]
    penalties = [(s.presence_penalty, s.frequency_penalty, s.repetition_penalty) for s in samplings]
    rows, prompts, lengths = upload(np.transpose(spans), logits.device)
    presence, frequency, repetition = upload(np.transpose(penalties), logits.device, np.float32)[..., None]
    history = tokens[rows, : max(length for _, _, length in spans)].long()
    position = torch.arange(history.shape[1], device=logits.device)
    written = position < lengths[:, None]
    seen = torch.zeros_like(logits).scatter_add_(1, history, written.float()) > 0
    counts = torch.zeros_like(logits).scatter_add_(
        1, history, (written & (position >= prompts[:, None])).float()
    )
    logits = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - frequency * counts - presence * (counts > 0)
