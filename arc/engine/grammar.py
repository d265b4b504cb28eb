"""Token masks for constrained requests, computed beside the step loop.

A mask depends on the token before it, which the host sees a step late. So a constrained request sits out
until its mask is ready, and the others keep their overlap however slow its grammar is.

A thread cannot be stopped, so a grammar must first have passed `arc.frontend.grammar_check`.
"""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple
from weakref import WeakValueDictionary

import llguidance.numpy
from llguidance import LLMatcher, LLTokenizer

from arc.runner.logits import TokenMask
from arc.types.errors import RequestError
from arc.types.request import Limits
from arc.weights.checkpoint import Checkpoint

# Most masks take less, and the device is busy with the step in flight meanwhile.
PATIENCE_SECONDS = 0.002
DEADLINE_SECONDS = 60  # for any one mask


class _State(NamedTuple):
    matcher: LLMatcher
    mask: TokenMask


class _Pending(NamedTuple):
    state: Future[_State]
    deadline: float


class Grammars:
    """The matcher and the next mask of each constrained request."""

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self.masks: dict[str, TokenMask] = {}  # by request, for its next token
        self.tokenizer: LLTokenizer | None = None  # the frontend's, given by whoever starts the engine
        self._model_id, self._limits = checkpoint.model_id, limits
        # Requests with one grammar share its first state, and copy it when they have drawn a token.
        self._compiled: WeakValueDictionary[str, Future[_State]] = WeakValueDictionary()
        self._sharing: dict[str, Future[_State]] = {}
        self._matchers: dict[str, LLMatcher] = {}
        self._pending: dict[str, _Pending] = {}
        self._fresh: list[Future[_State]] = []
        # Separate threads, so that grammars that compile slowly delay no running request's masks.
        self._compilers, self._maskers = ThreadPoolExecutor(8), ThreadPoolExecutor(4)

    def load_tokenizer(self, source: str, size: int) -> None:
        """Builds the tokenizer of a frontend in another process, from the text that it read."""
        self.tokenizer = LLTokenizer(source, size, list(self._limits.eos_token_ids) or None)

    def start(self, request_id: str, grammar: str) -> None:
        compiled = self._compiled.get(grammar)
        if compiled is None or compiled.cancelled():
            compiled = self._compiled[grammar] = self._compilers.submit(self._compile, grammar)
        self._sharing[request_id] = compiled
        self._pending[request_id] = _Pending(compiled, time.monotonic() + DEADLINE_SECONDS)

    def advance(self, request_id: str, token: int) -> None:
        shared = self._sharing.pop(request_id, None) is not None
        state = self._maskers.submit(self._consume, self._matchers[request_id], token, shared)
        self._pending[request_id] = _Pending(state, time.monotonic() + DEADLINE_SECONDS)
        self._fresh.append(state)

    def forget(self, request_id: str) -> None:
        self._sharing.pop(request_id, None)
        self._matchers.pop(request_id, None)
        self.masks.pop(request_id, None)
        pending = self._pending.pop(request_id, None)
        if pending and pending.state not in self._sharing.values():
            pending.state.cancel()

    def finished(self, otherwise_idle: bool) -> Iterator[tuple[str, str | None]]:
        """The requests whose masks have come, each with None or the error that ends it."""
        if self._fresh:
            wait(self._fresh, PATIENCE_SECONDS)
            self._fresh = []
        elif otherwise_idle and self._pending:
            wait({pending.state for pending in self._pending.values()}, PATIENCE_SECONDS, FIRST_COMPLETED)
        for request_id, (state, deadline) in list(self._pending.items()):
            if not state.done():
                if time.monotonic() > deadline:
                    yield request_id, f"the grammar gave no mask within {DEADLINE_SECONDS} s"
                continue
            del self._pending[request_id]
            try:
                self._matchers[request_id], self.masks[request_id] = state.result()
            except (RequestError, ValueError) as error:
                yield request_id, str(error)
            else:
                yield request_id, None

    def close(self) -> None:
        for pool in (self._compilers, self._maskers):
            pool.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str) -> _State:
        if self.tokenizer is None:
            raise RequestError(f"a grammar needs a byte-level tokenizer, and {self._model_id} has none")
        return self._state(LLMatcher(self.tokenizer, grammar, log_level=0))

    def _consume(self, matcher: LLMatcher, token: int, shared: bool) -> _State:
        if shared:
            matcher = matcher.deep_copy()
        matcher.consume_token(token)
        return self._state(matcher)

    def _state(self, matcher: LLMatcher) -> _State:
        assert self.tokenizer is not None
        masks = llguidance.numpy.allocate_token_bitmask(1, self.tokenizer.vocab_size)
        llguidance.numpy.fill_next_token_bitmask(matcher, masks)
        if matcher.is_error():
            raise RequestError(f"the grammar failed: {matcher.get_error().splitlines()[0]}")
        return _State(matcher, masks[0])
