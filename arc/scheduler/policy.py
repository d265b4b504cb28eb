"""The settings by which the scheduler plans. They never change after start-up."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Policy:
    max_seqs: int
    step_tokens: int
    mixed_tokens: int | None = None  # the most prefill tokens in a step while any sequence is decoding
    scratch_tokens: int  # the most that the contexts of one step's prefill chunks may add up to
    ragged: bool = True  # off: only sequences of one length decode together
    eager: bool = False  # reserve every page at admission, so nothing is preempted
    prefix_cache: bool = True
    replayed_pages: int = 0  # full pages that a prefix hit computes again, to refill a store's state
    length_bounds: bool = False  # fill in `Step.length_bounds`
    # A chunk that scores its prompt stays within one aligned span: of this size always, and of that
    # size if it must read the cache as decoding does.
    score_span: int | None = None
    decoding_score_span: int | None = None
    # Of a drafter with a cache: how many of a row's newest positions it feeds again, and how many tokens
    # past a position its entry there depends on.
    lookback: int = 0
    lookahead: int = 0
