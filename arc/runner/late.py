"""Draws from logits that were put aside, because their masks came too late for their step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from arc.runner.logits import Draws, TokenMasks, adjust
from arc.runner.readback import Readback
from arc.runner.rows import Rows
from arc.types.request import Limits, Request
from arc.types.step import Admission, Segment


class LateDraw(NamedTuple):
    request: Request
    tokens: list[int]  # all that come before it
    logits: Tensor
    masks: TokenMasks


@torch.inference_mode()
def draw_late(late: Sequence[LateDraw], limits: Limits) -> Readback:
    """Draws as the step would have. It uses tables of its own, since a request may have lost its row."""
    logits, longest = torch.stack([each.logits for each in late]), max(len(each.tokens) for each in late)
    tables, admissions, segments = Rows(len(late), longest, logits.device), [], []
    for row, (request, tokens, _, _) in enumerate(late):
        admissions.append(Admission(request, row, tokens, len(tokens), len(request.prompt)))
        segments.append(Segment(request, row, len(tokens) - 1, 1, True, kind="decode"))
    draws = Draws(segments, *tables.admit(admissions), longest)
    adjusted = adjust(logits, draws, tables.tokens, limits, {each.request.id: each.masks for each in late})
    readback, drawn = Readback(), tables.draw(adjusted, draws.rows, draws.positions)
    readback.add_draws([each.request for each in late], drawn, logits)
    return readback.seal(logits.device)
