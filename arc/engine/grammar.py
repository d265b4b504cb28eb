"""Token masks for constrained requests, computed beside the step loop.

A mask depends on the token before it, which the host sees a step late. So a constrained request sits out
until its mask is ready, and the others keep their overlap however slow its grammar is.
"""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from threading import Lock

import llguidance
import llguidance.numpy

from arc.chat.tokenizer import Tokenizer
from arc.runner.logits import TokenMask
from arc.types.errors import ArcError, RequestError
from arc.types.request import Limits
from arc.weights.checkpoint import Checkpoint

# Most masks take less, and the device is busy with the step in flight meanwhile.
PATIENCE_SECONDS = 0.002


class Grammars:
    """The matcher and the next mask of each constrained request."""

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self.masks: dict[str, TokenMask] = {}  # by request, for its next token
        self._checkpoint, self._limits = checkpoint, limits
        self._matchers: dict[str, Future[llguidance.LLMatcher]] = {}
        self._pending: dict[str, Future[TokenMask]] = {}
        self._fresh: list[Future[TokenMask]] = []
        # Separate threads, so that grammars that compile slowly delay no running request's masks.
        self._compilers, self._maskers = ThreadPoolExecutor(2), ThreadPoolExecutor(4)
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._tokenizer_lock = Lock()

    def start(self, request_id: str, grammar: str) -> None:
        matcher = self._matchers[request_id] = Future()
        self._pending[request_id] = self._compilers.submit(self._compile, grammar, matcher)

    def advance(self, request_id: str, token: int) -> None:
        self._pending[request_id] = self._maskers.submit(
            self._mask, self._matchers[request_id].result(), token
        )
        self._fresh.append(self._pending[request_id])

    def forget(self, request_id: str) -> None:
        self._matchers.pop(request_id, None)
        self.masks.pop(request_id, None)
        if pending := self._pending.pop(request_id, None):
            pending.cancel()

    def finished(self, otherwise_idle: bool) -> Iterator[tuple[str, str | None]]:
        """The requests whose masks have come, each with None or the error that ends it."""
        if self._fresh:
            wait(self._fresh, PATIENCE_SECONDS)
            self._fresh = []
        elif otherwise_idle and self._pending:
            wait(self._pending.values(), PATIENCE_SECONDS, FIRST_COMPLETED)
        for request_id in [request_id for request_id, mask in self._pending.items() if mask.done()]:
            try:
                self.masks[request_id] = self._pending.pop(request_id).result()
            except (ArcError, RequestError, ValueError) as error:
                yield request_id, str(error)
            else:
                yield request_id, None

    def close(self) -> None:
        for pool in (self._compilers, self._maskers):
            pool.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str, matcher: "Future[llguidance.LLMatcher]") -> TokenMask:
        with self._tokenizer_lock:
            if self._tokenizer is None:
                self._tokenizer = self._load_tokenizer()
        matcher.set_result(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0))
        return self._mask(matcher.result(), None)

    def _load_tokenizer(self) -> llguidance.LLTokenizer:
        if path := self._checkpoint.file("tokenizer.json"):
            source, limits = path.read_text("utf-8-sig"), self._limits
            if guidance := Tokenizer(source, limits.vocab_size, limits.eos_token_ids).guidance:
                return guidance
        raise RequestError("a grammar needs a byte-level tokenizer.json, and this model has none")

    def _mask(self, matcher: llguidance.LLMatcher, token: int | None) -> TokenMask:
        assert self._tokenizer is not None
        if token is not None:
            matcher.consume_token(token)
        masks = llguidance.numpy.allocate_token_bitmask(1, self._tokenizer.vocab_size)
        llguidance.numpy.fill_next_token_bitmask(matcher, masks)
        if matcher.is_error():
            raise RequestError(f"the grammar failed: {matcher.get_error().splitlines()[0]}")
        return masks[0]
