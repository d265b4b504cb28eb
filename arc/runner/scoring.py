"""Logprobs of prompt tokens."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from arc.cache.transfer import upload
from arc.runner.readback import Readback
from arc.types.step import Segment

SCORE_BLOCK = 256  # prompt positions whose logits exist at once
# Is shown whole distributions, as (request id, first, logprobs [n, vocab]) for prompt[first : first + n].
Observer = Callable[[str, int, Tensor], None]


def score_prompts(
    to_logits: Callable[[Tensor], Tensor],
    hidden: Tensor,
    segments: list[Segment],
    readback: Readback,
    observer: Observer | None,
) -> None:
    """Adds the logprobs of each segment's scored positions. `hidden` has the segments' tokens in order."""
    scored, offset = [], 0  # (request, the position that is predicted, the token that predicts it)
    for segment in segments:
        for at in segment.scored:
            scored.append((segment.request, at + 1, offset + at - segment.start))
        offset += segment.size
    for first in range(0, len(scored), SCORE_BLOCK):
        requests, positions, places = zip(*scored[first : first + SCORE_BLOCK], strict=True)
        targets = [request.prompt[at] for request, at in zip(requests, positions, strict=True)]
        index, tokens = upload(np.stack([places, targets]), hidden.device)
        logits = to_logits(hidden[index])
        log_total = readback.add_logprobs(list(requests), tokens, logits, of_prompt=True)
        if observer:
            logprobs = logits - log_total[:, None]
            ids = [request.id for request in requests]
            for request_id in dict.fromkeys(ids):
                start = ids.index(request_id)
                observer(request_id, positions[start], logprobs[start : start + ids.count(request_id)])
