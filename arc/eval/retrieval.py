"""Copying from far back. KL hides damage there, since most predictions lean on the exact recent tokens."""

import random
import statistics
from collections.abc import Sequence

from arc.engine.engine import Engine
from arc.eval.corpus import Corpus, random_ids
from arc.eval.forcing import Progress, Trial, teacher_force
from arc.eval.record import Estimate, Recall

LEAD_TOKENS = 16  # keeps the passage clear of the exact sink tokens
PASSAGE_TOKENS = 200


def repeat_trials(
    corpus: Corpus, count: int, window: int, longest: int, rng: random.Random, *, random_tokens: bool
) -> list[Trial]:
    """A passage, other text, and the passage again: 200 tokens after 700 others, or a long window's worth."""
    size = min(PASSAGE_TOKENS, window // 5)
    around = len(corpus.start) + LEAD_TOKENS + 2 * size
    between = min(max(size * 7 // 2, window - around), longest - around)
    trials = []
    for _ in range(count):
        # One cut, so that even in a short text the passage does not turn up among the others.
        cut = corpus.passage(size + LEAD_TOKENS + between, rng)
        passage = random_ids(size, corpus.vocab_size, rng) if random_tokens else cut[:size]
        lead, others = cut[size : size + LEAD_TOKENS], cut[size + LEAD_TOKENS :]
        # The first few tokens only show the model that a repeat has begun.
        trials.append(Trial(corpus.start + lead + passage + others + passage, size - size // 25))
    return trials


def pass_key_trials(corpus: Corpus, count: int, window: int, rng: random.Random) -> list[Trial]:
    """A five-digit key at depths spread over the first three quarters of a window, asked for at its end."""

    def encode(text: str) -> list[int]:
        assert corpus.tokenizer is not None
        return corpus.tokenizer.encode(text, add_special_tokens=False)

    trials = []
    for index in range(count):
        key = rng.randrange(10_000, 100_000)
        statement = encode(f"\nThe pass key is {key}. Remember it.\n")
        question = "\nWhat is the pass key? The pass key is"
        ending = encode(f"{question} {key}")
        text = corpus.passage(window - len(corpus.start) - len(statement) - len(ending), rng)
        depth = round(len(text) * 0.75 * (index + 0.5) / count)
        prompt = corpus.start + text[:depth] + statement + text[depth:] + ending
        trials.append(Trial(prompt, len(ending) - len(encode(question))))
    return trials


def recall(engine: Engine, trials: Sequence[Trial], progress: Progress) -> Recall:
    """Scores how well the engine predicts the end of each trial."""
    results = teacher_force(engine, trials, progress)
    losses = [-statistics.fmean(entry.logprob for entry in entries) for entries in results]
    exact = [all(entry.top[0][0] == entry.token for entry in entries) for entries in results]
    return Recall(loss=Estimate.of(losses), exact=Estimate.of(exact), loss_per_trial=losses)
