"""The host's record of one request."""

import hashlib
import time
from array import array

from arc.scheduler.group import BlockTable
from arc.scheduler.host_tier import Swap
from arc.types.request import Limits, Logprob, Output, Request
from arc.types.step import NOT_FINITE

NOT_FINITE_MESSAGE = (
    "the model's logits are not finite: its weights may be damaged, or overflow in this dtype"
)


class Sequence:
    """A request's progress. The device runs ahead: `tokens` has only those that the host has read."""

    def __init__(self, request: Request, limits: Limits) -> None:
        self.request = request
        self.parent = request.parent or f"own:{request.id}"
        self.tokens = request.prompt  # shared with the request's siblings until it has tokens of its own
        self.limit = min(len(request.prompt) + request.max_tokens, limits.max_seq_len)
        self.stop_tokens = limits.stop_tokens(request)
        self.adapter = request.adapter if request.adapter in limits.adapters else None
        self._adapter_digest = limits.adapters.get(request.adapter, "")
        self.row = -1  # while waiting
        self.adapter_slot = 0  # which it holds with its row
        self.block_tables: list[BlockTable] = []
        self.scheduled = 0  # positions whose keys and values the launched steps leave in the cache
        self.awaited = 0  # the number of the transfer that brings its pages, while it stands aside for them
        self.snapshot: int | None = None  # the slot that it will resume from, which it holds until then
        self.swap: Swap | None = None  # from its preemption until it is back on the device
        self.inflight_tokens = 0  # tokens that those steps draw, and any that are forced after them
        self.inflight_drafts = 0  # their drafts, each of which may add one to both
        self.junction = 0  # where its tokens part from those in the cache's pages, as of its admission
        self.last_decoded = 0  # the number of the step
        # The positions whose logits are still wanted for prompt logprobs.
        self.unscored = range((request.score_from or len(self.tokens)) - 1, len(self.tokens) - 1)
        # The tokens from here on get the arithmetic of decoding, so their pages serve no other request.
        self.prefill_end = (
            self.unscored.start if request.score_as_decoding and self.unscored else len(self.tokens)
        )
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens: int | None = None  # set at the first admission
        self.queued_seconds = 0.0
        self.arrived = time.monotonic()
        self._keys: list[bytes] = []

    @property
    def length(self) -> int:
        return len(self.tokens) + self.inflight_tokens

    @property
    def length_bounds(self) -> tuple[int, int]:
        """The least and the most that its row's length may be, now or after the launched steps."""
        return min(self.scheduled, len(self.tokens) - 1), self.scheduled + self.inflight_drafts

    @property
    def decoding(self) -> bool:
        return len(self.request.prompt) <= self.scheduled == self.length - 1

    def page_keys(self, count: int, page_size: int, lookahead: int) -> list[bytes]:
        """At least `count` pages' hashes: of the salt, the adapter, and all tokens to `lookahead` beyond."""
        while (done := len(self._keys)) < count:
            salt = self.request.cache_salt.encode(errors="surrogatepass")
            tokens = self.tokens[done * page_size : (done + 1) * page_size + lookahead]
            parent = self._keys[-1] if done else _digest(_digest(salt) + self._adapter_digest.encode())
            self._keys.append(_digest(parent + array("i", tokens).tobytes()))
        return self._keys

    def accept(self, tokens: list[int], logprobs: list[Logprob]) -> Output:
        """Takes one step's tokens. Those past a stop or the limit appear nowhere."""
        output = Output(id=self.request.id)
        if len(self.tokens) == len(self.request.prompt):
            self.tokens = list(self.tokens)
            output.prompt_logprobs, output.queued_seconds = self.prompt_logprobs, self.queued_seconds
            output.cached_tokens = self.cached_tokens or 0
        self.inflight_tokens -= 1
        for token in tokens:
            if token == NOT_FINITE:
                output.finish_reason, output.error, output.fault = "error", NOT_FINITE_MESSAGE, "engine"
                break
            self.tokens.append(token)
            output.tokens.append(token)
            if token in self.stop_tokens or len(self.tokens) >= self.limit:
                output.finish_reason = "stop" if token in self.stop_tokens else "length"
                break
        output.logprobs = logprobs[: len(output.tokens)]
        return output


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
