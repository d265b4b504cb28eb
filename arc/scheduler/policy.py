"""The settings by which the scheduler plans. They never change after start-up."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Policy:
    max_seqs: int
    step_tokens: int
    mixed_tokens: int | None = None  # the most prefill tokens in a step while any sequence is decoding
    padded_to: int = 1  # a step with chunks costs as much as the next multiple of so many tokens
    scratch_tokens: int  # the most that the contexts of one step's prefill chunks may add up to
    adapter_slots: int = 0
    ragged: bool = True  # off: only sequences of one length decode together
    eager: bool = False  # reserve every page at admission, so nothing is preempted
    prefix_cache: bool = True
    resume_multiple: int = 1  # a prefix hit ends at a multiple of so many tokens
    chunk_multiple: int = 1  # so does every chunk of a prompt but its last
    length_bounds: bool = False  # fill in `Step.length_bounds`
    score_span: int | None = None  # a chunk that scores its prompt stays within one aligned span of this size
    # Of a drafter with a cache: how many of a row's newest positions it feeds again, and how many tokens
    # past a position its entry there depends on.
    lookback: int = 0
    lookahead: int = 0
