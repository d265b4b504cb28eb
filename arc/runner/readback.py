"""A step's results on their way to the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from arc.types.request import LOGPROB_FLOOR, Logprob, Request
from arc.types.step import StepResult


class _Scores(NamedTuple):
    requests: list[Request]  # one per row
    of_prompt: bool
    columns: list[Tensor]  # tokens, their logprobs, the top tokens, and theirs


class Readback:
    """Adding starts a copy and returns at once; only `wait` blocks."""

    def __init__(self) -> None:
        self._ids: list[str] = []
        self._tokens: Tensor | None = None
        self._scores: list[_Scores] = []
        self._done: torch.cuda.Event | None = None

    def add_tokens(self, ids: list[str], tokens: Tensor) -> None:
        self._ids, self._tokens = ids, tokens.to("cpu", non_blocking=True)

    def add_logprobs(
        self, requests: list[Request], tokens: Tensor, logprobs: Tensor, of_prompt: bool
    ) -> None:
        top = logprobs.topk(min(max(request.logprobs or 0 for request in requests), logprobs.shape[1]))
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        columns = (tokens, _finite(chosen), top.indices, _finite(top.values))
        self._scores.append(
            _Scores(requests, of_prompt, [column.to("cpu", non_blocking=True) for column in columns])
        )

    def seal(self, device: torch.device) -> "Readback":
        if device.type == "cuda":
            self._done = torch.cuda.current_stream().record_event()
        return self

    def wait(self) -> StepResult:
        if self._done is not None:
            self._done.synchronize()
        tokens = [] if self._tokens is None else self._tokens.tolist()
        result = StepResult(dict(zip(self._ids, tokens, strict=True)), {}, {})
        for requests, of_prompt, columns in self._scores:
            for request, token, value, *top in zip(
                requests, *(column.tolist() for column in columns), strict=True
            ):
                logprob = Logprob(token, value, list(zip(*top, strict=True))[: request.logprobs or 0])
                if of_prompt:
                    result.prompt_logprobs.setdefault(request.id, []).append(logprob)
                else:
                    result.logprobs[request.id] = logprob
        return result


def _finite(logprobs: Tensor) -> Tensor:
    return logprobs.nan_to_num(LOGPROB_FLOOR).clamp_min_(LOGPROB_FLOOR)
