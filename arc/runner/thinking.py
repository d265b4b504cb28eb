"""Closes a thought that has used up its budget, by leaving the closing tag as the only token to draw.

The decision reads the device's own table of tokens. So it needs no token that the host lacks, holds for
drafted positions too, and is the same in any batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from arc.cache.transfer import upload
from arc.types.request import Request
from arc.types.step import Segment

# A grammar forbids the tag in the middle of a character, so it is forced at this many positions in a row.
ATTEMPTS = 32
OPENING_WINDOW = 4  # a thought opens within a reply's first tokens, after white space at most


def may_close(segment: Segment, lag: int) -> bool:
    """Whether a draw of the segment can be at its budget's end. Its true start is at most `lag` later."""
    if (thinking := segment.request.thinking) is None:
        return False
    deadline = len(segment.request.prompt) + thinking.tokens
    return segment.start < deadline + ATTEMPTS and deadline <= segment.end + lag


def close_thoughts(logits: Tensor, requests: Sequence[Request], history: Tensor, positions: Tensor) -> Tensor:
    """Masks all but the closing tag for each draw, at `positions`, whose thought is open and over budget."""
    budgets = [(len(each.prompt), *each.thinking) for each in requests if each.thinking]
    prompt, budget, opening, closing = upload(np.transpose(budgets), logits.device)[..., None]
    place = torch.arange(history.shape[1], device=logits.device)
    generated = (place >= prompt) & (place < positions[:, None])
    opens = generated & (place < prompt + OPENING_WINDOW) & (history == opening)
    opened = (opening < 0) | opens.any(1, keepdim=True)
    closed = (generated & (history == closing)).any(1, keepdim=True)
    overdue = positions[:, None] - prompt - budget
    allowed = logits.gather(1, closing.long()) > -torch.inf
    forced = opened & ~closed & (overdue >= 0) & (overdue < ATTEMPTS) & allowed
    others = torch.arange(logits.shape[1], device=logits.device) != closing
    return logits.masked_fill(forced & others, -torch.inf)
