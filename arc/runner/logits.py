"""What requests may do to logits before the draw. A step in which none asks pays nothing."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arc.cache.transfer import upload
from arc.kernels.sampling.masks import apply_masks
from arc.runner.thinking import close_thoughts, may_close
from arc.types.request import Limits, Request
from arc.types.step import Segment

# A request's masks [draws, words], for its next token and then for the token after each draft. Bit t % 32 of
# word t // 32 allows token t. A draft is kept only if a mask follows it.
TokenMasks = NDArray[np.int32]
NO_MASKS = np.empty((0, 0), np.int32)  # for a draw that will be thrown away


class Draws(NamedTuple):
    """The tokens that a step draws, one per row of logits: several for a segment with drafts."""

    segments: list[Segment]
    rows: Tensor
    positions: Tensor  # of the tokens drawn
    longest: int  # a bound on those positions


def adjust(
    logits: Tensor, draws: Draws, tokens: Tensor, limits: Limits, masks: Mapping[str, TokenMasks]
) -> Tensor:
    """Applies biases, penalties, masks and thinking budgets to a copy. `tokens` is the rows' table."""
    biases: list[tuple[int, int, int]] = []  # (draw, token, the position from which it no longer applies)
    values: list[float] = []
    masked: list[int] = []
    segments, penalised, words = draws.segments, [], []
    for i, segment in enumerate(segments):
        request, sampling = segment.request, segment.request.sampling
        if sampling.logit_bias:
            biases += [(i, token, draws.longest + 1) for token in sampling.logit_bias]
            values += sampling.logit_bias.values()
        if request.min_tokens and segment.start < (shortest := len(request.prompt) + request.min_tokens):
            stops = [token for token in limits.stop_tokens(request) if token < limits.vocab_size]
            biases += [(i, token, shortest) for token in stops]
            values += [-np.inf] * len(stops)
        if sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1:
            penalised.append(i)
        if len(masks.get(request.id, NO_MASKS)) and (i == 0 or segments[i - 1] is not segment):
            words.append(masks[request.id])
            masked += range(i, i + len(words[-1]))
    lag = draws.longest - max(segment.end for segment in segments)
    closing = [i for i, segment in enumerate(segments) if may_close(segment, lag)]
    if not (biases or penalised or masked or closing):
        return logits

    logits, device = logits.to(torch.float32, copy=True), logits.device
    if biases:
        index, token, until = upload(np.transpose(biases), device)
        bias = upload(values, device, np.float32).masked_fill(draws.positions[index] >= until, 0)
        logits.view(-1).index_add_(0, index * logits.shape[1] + token, bias)
    if penalised:
        index = upload(penalised, device)
        history = tokens[draws.rows[index], : draws.longest].long()
        requests = [segments[i].request for i in penalised]
        logits[index] = _penalise(logits[index], requests, history, draws.positions[index])
    if masked:
        apply_masks(logits, upload(masked, device), upload(np.concatenate(words), device, np.int32))
    if closing:
        index = upload(closing, device)
        history, requests = tokens[draws.rows[index], : draws.longest], [segments[i].request for i in closing]
        logits[index] = close_thoughts(logits[index], requests, history, draws.positions[index])
    return logits


def _penalise(logits: Tensor, requests: list[Request], history: Tensor, lengths: Tensor) -> Tensor:
    """Applies the penalties. They count the device's own table, since the host lacks the newest tokens."""
    samplings = [request.sampling for request in requests]
    penalties = [(s.presence_penalty, s.frequency_penalty, s.repetition_penalty) for s in samplings]
    presence, frequency, repetition = upload(np.transpose(penalties), logits.device, np.float32)[..., None]
    prompts = upload([len(request.prompt) for request in requests], logits.device)
    position = torch.arange(history.shape[1], device=logits.device)
    written = position < lengths[:, None]
    seen = torch.zeros_like(logits).scatter_add_(1, history, written.float()) > 0
    counts = torch.zeros_like(logits).scatter_add_(
        1, history, (written & (position >= prompts[:, None])).float()
    )
    logits = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - frequency * counts - presence * (counts > 0)
