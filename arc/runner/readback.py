"""A step's results on their way to the host."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from arc.cache.transfer import upload
from arc.kernels.sampling.logprobs import score_tokens
from arc.types.request import LOGPROB_FLOOR, Logprob, Request
from arc.types.step import StepResult


class _Scores(NamedTuple):
    requests: list[Request]  # one per row
    of_prompt: bool
    columns: list[Tensor]  # tokens, their logprobs, the top tokens, and theirs


class Readback:
    """Copies results to the host. Adding starts a copy and returns at once; only `wait` blocks."""

    def __init__(self) -> None:
        self._ids: list[str] = []
        self._tokens: Tensor | None = None
        self._scores: list[_Scores] = []
        self._experts_used: Tensor | None = None
        self._confidence: Tensor | None = None
        self._done: torch.cuda.Event | None = None

    def add_draws(self, requests: list[Request], tokens: Tensor, logits: Tensor) -> None:
        """Takes one request per token. A negative token follows a rejected draft, and is dropped."""
        self._ids, self._tokens = [request.id for request in requests], tokens.to("cpu", non_blocking=True)
        if asking := [i for i, request in enumerate(requests) if request.logprobs is not None]:
            index = upload(asking, tokens.device)
            self.add_logprobs([requests[i] for i in asking], tokens[index], logits[index], of_prompt=False)

    def add_logprobs(
        self, requests: list[Request], tokens: Tensor, logits: Tensor, of_prompt: bool
    ) -> Tensor:
        """Scores one token for each request. Returns what each logit exceeds its logprob by."""
        scores = score_tokens(
            logits, tokens, min(max(each.logprobs or 0 for each in requests), logits.shape[1])
        )
        columns = (tokens, _finite(scores.chosen), scores.top_tokens, _finite(scores.top))
        copies = [column.to("cpu", non_blocking=True) for column in columns]
        self._scores.append(_Scores(requests, of_prompt, copies))
        return scores.log_total

    def add_experts(self, used: Tensor) -> None:
        self._experts_used = used.to("cpu", non_blocking=True, copy=True)

    def add_confidence(self, confidence: Tensor) -> None:
        """Takes each decoding row's chance to keep each draft, if it keeps those before."""
        self._confidence = confidence.to("cpu", non_blocking=True, copy=True)

    def seal(self, device: torch.device) -> "Readback":
        if device.type == "cuda":
            self._done = torch.cuda.current_stream().record_event()
        return self

    def wait(self) -> StepResult:
        if self._done is not None:
            self._done.synchronize()
        tokens = [] if self._tokens is None else self._tokens.tolist()
        used = self._experts_used
        result = StepResult({}, {}, {}, 0 if used is None else int(np.count_nonzero(used.numpy())))
        if self._confidence is not None:
            chances = np.nan_to_num(self._confidence.numpy())
            result = result._replace(survivors=(len(chances), *chances.cumprod(1).sum(0).tolist()))
        for request_id, token in zip(self._ids, tokens, strict=True):
            if token >= 0:
                result.tokens.setdefault(request_id, []).append(token)
        for requests, of_prompt, columns in self._scores:
            for request, token, value, *top in zip(
                requests, *(column.tolist() for column in columns), strict=True
            ):
                logprob = Logprob(token, value, list(zip(*top, strict=True))[: request.logprobs or 0])
                scores = result.prompt_logprobs if of_prompt else result.logprobs
                scores.setdefault(request.id, []).append(logprob)
        return result


class Drafts:
    """A step's drafts on their way to the host, which has them long before the model has verified them."""

    def __init__(self, rows: list[int], drafts: Tensor) -> None:
        self._rows, self._drafts = rows, drafts.to("cpu", non_blocking=True)
        self._done = torch.cuda.current_stream().record_event() if drafts.is_cuda else None

    def wait(self) -> dict[int, list[int]]:
        """By row."""
        if self._done is not None:
            self._done.synchronize()
        return dict(zip(self._rows, self._drafts.tolist(), strict=True))


def _finite(logprobs: Tensor) -> Tensor:
    return logprobs.nan_to_num(LOGPROB_FLOOR).clamp_min_(LOGPROB_FLOOR)
