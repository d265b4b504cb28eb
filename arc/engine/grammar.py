"""Token masks for constrained requests, computed in threads beside the step loop.

A thread cannot be stopped, so a grammar must first have passed `arc.frontend.grammar_check`.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask

from arc.engine.crew import Crew
from arc.runner.logits import TokenMasks
from arc.types.errors import RequestError
from arc.types.request import Limits
from arc.weights.checkpoint import Checkpoint

# Most masks take far less, and the device is busy with the step's pass meanwhile.
PATIENCE_SECONDS = 0.003
DEADLINE_SECONDS = 60  # for any one mask
MAX_FORCED = 32  # tokens at once


class Guidance(NamedTuple):
    """What a grammar says of a request's next tokens."""

    masks: TokenMasks  # for the next token, and after each leading draft that it allows
    forced: list[int]  # the only tokens that can come next, if they are as many as were asked for
    matcher: LLMatcher  # before the next token


class _Pending(NamedTuple):
    guidance: Future[Guidance]
    deadline: float


@dataclass
class _Progress:
    """A request's place in its grammar."""

    compiled: Future[Guidance]  # shared by the requests with this grammar
    matcher: LLMatcher | None = None  # its own copy, once it has drawn a token
    unconsumed: list[int] = field(default_factory=list)


class Grammars:
    """The matcher of each constrained request. A request has at most one computation pending."""

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self.tokenizer: LLTokenizer | None = None  # the frontend's, given by whoever starts the engine
        self._model_id, self._limits = checkpoint.model_id, limits
        self._compiled: WeakValueDictionary[str, Future[Guidance]] = WeakValueDictionary()
        self._progress: dict[str, _Progress] = {}
        self._pending: dict[str, _Pending] = {}
        # Separate threads, so that grammars that compile slowly delay no running request's masks.
        self._compilers, self._maskers = ThreadPoolExecutor(8), Crew[Guidance]()

    def load_tokenizer(self, source: str, size: int) -> None:
        """Builds the tokenizer of a frontend in another process, from the text that it read."""
        self.tokenizer = LLTokenizer(source, size, list(self._limits.eos_token_ids) or None)

    def start(self, request_id: str, grammar: str) -> None:
        compiled = self._compiled.get(grammar)
        if compiled is None or compiled.cancelled():
            compiled = self._compiled[grammar] = self._compilers.submit(self._compile, grammar)
        self._progress[request_id] = _Progress(compiled)
        self._expect(request_id, compiled)

    def advance(self, request_id: str, tokens: list[int]) -> None:
        if progress := self._progress.get(request_id):
            progress.unconsumed += tokens

    def ask(self, request_id: str, drafts: Sequence[int], least_forced: int) -> None:
        """Queues the request's next guidance. Forced tokens must be so many more than the drafts give."""
        progress = self._progress[request_id]
        if progress.matcher is None and not progress.unconsumed:
            self._expect(request_id, progress.compiled)
        else:
            tokens, progress.unconsumed = progress.unconsumed, []
            self._expect(
                request_id, self._maskers.add(partial(self._guide, progress, tokens, drafts, least_forced))
            )

    def forget(self, request_id: str) -> None:
        self._progress.pop(request_id, None)
        pending = self._pending.pop(request_id, None)
        if pending and all(each.compiled is not pending.guidance for each in self._progress.values()):
            pending.guidance.cancel()

    def await_masks(self, request_ids: Sequence[str]) -> None:
        """Starts on the guidance that was asked for, and waits for these for as long as more keeps coming."""
        self._maskers.work((self._pending[each].guidance for each in request_ids), PATIENCE_SECONDS)

    def await_any(self) -> None:
        wait({pending.guidance for pending in self._pending.values()}, PATIENCE_SECONDS, FIRST_COMPLETED)

    def finished(self, request_ids: Sequence[str] | None = None) -> Iterator[tuple[str, Guidance | str]]:
        """Of these requests, or of all, those whose guidance has come, or the error that ends them."""
        for request_id in list(self._pending) if request_ids is None else request_ids:
            future, deadline = self._pending[request_id]
            if not future.done():
                if time.monotonic() > deadline:
                    yield request_id, f"the grammar gave no mask within {DEADLINE_SECONDS} s"
                continue
            del self._pending[request_id]
            try:
                result: Guidance | str = future.result()
            except (RequestError, ValueError) as error:
                result = str(error)
            yield request_id, result

    def close(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)
        self._maskers.close()

    def _expect(self, request_id: str, guidance: Future[Guidance]) -> None:
        self._pending[request_id] = _Pending(guidance, time.monotonic() + DEADLINE_SECONDS)

    def _compile(self, grammar: str) -> Guidance:
        if self.tokenizer is None:
            raise RequestError(f"a grammar needs a byte-level tokenizer, and {self._model_id} has none")
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        return Guidance(self._masks(matcher, ()), [], matcher)

    def _guide(
        self, progress: _Progress, tokens: list[int], drafts: Sequence[int], least_forced: int
    ) -> Guidance:
        if progress.matcher is None:
            progress.matcher = progress.compiled.result().matcher.deep_copy()
        matcher = progress.matcher
        for token in tokens:
            matcher.consume_token(token)
        masks = self._masks(matcher, drafts)
        wanted = len(masks) + least_forced
        # llguidance's own list is only a hint. The answer must be the one that its masks give token by token.
        hinted = wanted <= MAX_FORCED and len(matcher.compute_ff_tokens()) >= wanted
        forced = self._forced(matcher.deep_copy(), masks[0]) if hinted else []
        return Guidance(masks, forced if len(forced) >= wanted else [], matcher)

    def _masks(self, matcher: LLMatcher, drafts: Sequence[int]) -> TokenMasks:
        """The matcher's mask, and the mask after each draft up to the first that it forbids."""
        assert self.tokenizer is not None
        masks = np.empty((1 + len(drafts), -(-self.tokenizer.vocab_size // 32)), np.int32)
        fill_next_token_bitmask(matcher, masks)
        if matcher.is_error():
            raise RequestError(f"the grammar failed: {matcher.get_error().splitlines()[0]}")
        for place, draft in enumerate(drafts):
            if not int(masks[place, draft // 32]) >> draft % 32 & 1:
                return masks[: place + 1]
            if place == 0:  # not every grammar can roll back, and a wrong draft must not be able to fail it
                matcher = matcher.deep_copy()
            matcher.consume_token(draft)
            fill_next_token_bitmask(matcher, masks, place + 1)
            if matcher.is_error():
                return masks[: place + 1]
        return masks

    def _forced(self, matcher: LLMatcher, first_mask: TokenMasks) -> list[int]:
        """Moves the matcher on while its mask allows only one token, and returns those."""
        mask, forced = first_mask[None].copy(), list[int]()
        while len(forced) < MAX_FORCED and not (matcher.is_error() or matcher.is_stopped()):
            words = np.flatnonzero(mask)
            if len(words) != 1 or (bits := int(mask[0, words[0]]) % 2**32).bit_count() != 1:
                break
            forced.append(32 * int(words[0]) + bits.bit_length() - 1)
            matcher.consume_token(forced[-1])
            fill_next_token_bitmask(matcher, mask)
        return forced
