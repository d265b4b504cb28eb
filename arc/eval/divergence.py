"""How far one engine's next-token distributions lie from another's on the same windows of text."""

import math
import os
import tempfile
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from arc.engine.engine import Engine
from arc.eval.forcing import Progress, Trial, teacher_force
from arc.eval.record import Divergence, Estimate
from arc.types.errors import ArcError

CHUNK_TOKENS = 64


def distributions(engine: Engine, windows: Sequence[list[int]], progress: Progress) -> Tensor:
    """Logprobs over the vocabulary for the second half of each window, as [window, position, token].

    The windows have one length. The result is backed by a temporary file: it can be many gigabytes.
    """
    length = len(windows[0])
    first = length // 2
    result = _file_backed((len(windows), length - first, engine.limits.vocab_size))
    seen = torch.zeros(result.shape[:2], dtype=torch.bool)

    def observe(request_id: str, start: int, logprobs: Tensor) -> None:
        rows = (int(request_id), slice(start - first, start - first + len(logprobs)))
        result[rows].copy_(logprobs)
        seen[rows] = True

    engine.runner.observer = observe
    try:
        teacher_force(engine, [Trial(window, length - first) for window in windows], progress)
    finally:
        engine.runner.observer = None
    assert seen.all(), "the engine left some positions unscored"
    return result


def compare(reference: Tensor, candidate: Tensor, windows: Sequence[list[int]]) -> Divergence:
    """Compares two results of `distributions`. Each window is one sample for the standard errors."""
    scored = reference.shape[1]
    means = []
    for ours, theirs, window in zip(candidate, reference, windows, strict=True):
        targets = torch.tensor(window[-scored:])
        chunks = zip(*(tensor.split(CHUNK_TOKENS) for tensor in (theirs, ours, targets)), strict=True)
        means.append(torch.cat([_per_token(*chunk) for chunk in chunks]).double().mean(0))
    if not torch.stack(means).isfinite().all():
        raise ArcError("the model's logprobs are not finite; if --dtype is float16, try bfloat16")
    kl, top1, loss, extra_loss = torch.stack(means).T.tolist()
    change = Estimate.of(extra_loss)
    change_error = None if change.error is None else change.error * math.exp(change.mean)
    return Divergence(
        kl=Estimate.of(kl),
        top1=Estimate.of(top1),
        perplexity=math.exp(Estimate.of(loss).mean),
        perplexity_change=Estimate(math.expm1(change.mean), change_error),
        kl_per_window=kl,
    )


def _per_token(reference: Tensor, candidate: Tensor, targets: Tensor) -> Tensor:
    """A row for each token: KL, agreement, the candidate's loss, and its excess over the reference's."""
    probability = reference.exp()
    kl = torch.where(probability == 0, 0, probability * (reference - candidate)).sum(-1)
    loss, reference_loss = (-rows.gather(1, targets[:, None])[:, 0] for rows in (candidate, reference))
    agree = (reference.argmax(-1) == candidate.argmax(-1)).float()
    return torch.stack([kl, agree, loss, loss - reference_loss], 1)


def _file_backed(shape: tuple[int, int, int]) -> Tensor:
    size = 4 * math.prod(shape)
    with tempfile.TemporaryFile() as file:
        try:
            # Reserved now, since a full disk under a mapping kills the process without a word.
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise ArcError(
                f"cannot keep {size / 1e9:.1f} GB of logprobs in {tempfile.gettempdir()} ({error.strerror}): "
                "set TMPDIR to a larger disk, or ask for fewer --windows"
            ) from None
        return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=shape))
