"""The host's record of one request."""

import hashlib
import time
from array import array

from arc.scheduler.group import Holding
from arc.types.request import FinishReason, Limits, Logprob, Output, Request


class Sequence:
    """The device runs ahead: `scheduled` and `unread` count launched steps, `tokens` only those read."""

    def __init__(self, request: Request, limits: Limits) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.limit = min(len(request.prompt) + request.max_tokens, limits.max_seq_len)
        self.stop_tokens = limits.stop_tokens(request)
        self.row = -1  # while waiting
        self.holdings: list[Holding] = []
        self.scheduled = 0  # positions whose keys and values the launched steps leave in the cache
        self.unread = 0  # tokens that those steps draw
        self.last_decoded = 0  # the number of the step
        # The positions whose logits are still wanted for prompt logprobs.
        self.unscored = range((request.score_from or len(self.tokens)) - 1, len(self.tokens) - 1)
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens: int | None = None  # set at the first admission
        self.queued_seconds = 0.0
        self.arrived = time.monotonic()
        self._keys: list[bytes] = []

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unread

    @property
    def decoding(self) -> bool:
        return len(self.request.prompt) <= self.scheduled == self.length - 1

    def page_keys(self, count: int, page_size: int) -> list[bytes]:
        """At least `count` keys. Each covers the salt and every token up to its page's end."""
        while (done := len(self._keys)) < count:
            parent = (
                self._keys[-1] if done else _digest(self.request.cache_salt.encode(errors="surrogatepass"))
            )
            self._keys.append(
                _digest(parent + array("i", self.tokens[done * page_size : (done + 1) * page_size]).tobytes())
            )
        return self._keys

    def accept(self, token: int, logprob: Logprob | None) -> Output:
        self.unread -= 1
        self.tokens.append(token)
        finish: FinishReason | None = None
        if token in self.stop_tokens:
            finish = "stop"
        elif len(self.tokens) >= self.limit:
            finish = "length"
        output = Output(
            id=self.request.id, tokens=[token], logprobs=[logprob] if logprob else [], finish_reason=finish
        )
        if len(self.tokens) == len(self.request.prompt) + 1:
            output.prompt_logprobs, output.queued_seconds = self.prompt_logprobs, self.queued_seconds
            output.cached_tokens = self.cached_tokens or 0
        return output


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
