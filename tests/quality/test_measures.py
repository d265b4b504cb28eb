import math
import random
from decimal import Decimal

import pytest
import torch

from arc.eval.corpus import Corpus
from arc.eval.divergence import compare
from arc.eval.gsm8k import final_number
from arc.eval.retrieval import repeat_trials
from arc.types.errors import ArcError, UsageError


def counting(tokens, start=()):
    return Corpus(
        name="text", tokens=list(range(tokens)), start=list(start), vocab_size=10**6, tokenizer=None
    )


def test_divergence_against_figures_worked_by_hand():
    reference = torch.tensor([0.75, 0.25, 0.0]).log().expand(2, 100, 3)
    candidate = torch.stack([reference[0], torch.tensor([0.25, 0.5, 0.25]).log().expand(100, 3)])
    result = compare(reference, candidate, [[1] * 100 + [0] * 100] * 2)
    kl = 0.75 * math.log(3) + 0.25 * math.log(0.5)
    assert result.kl_per_window == pytest.approx([0, kl])
    assert (result.kl.mean, result.kl.error) == pytest.approx((kl / 2, kl / 2))
    assert result.top1.mean == 0.5
    assert result.perplexity == pytest.approx(math.sqrt(4 / 3 * 4))
    assert result.perplexity_change.mean == pytest.approx(math.sqrt(3) - 1)


def test_nan_is_an_error_and_not_a_figure():
    reference = torch.full((1, 2, 2), math.log(0.5))
    with pytest.raises(ArcError, match="not finite"):
        compare(reference, reference * math.nan, [[0] * 4])


@pytest.mark.parametrize(("tokens", "count"), [(99, 1), (149, 2), (300, 5), (5000, 8)])
def test_no_token_is_scored_twice(tokens, count):
    windows = counting(tokens, start=[-1]).windows(100, None)
    assert len(windows) == count and all(len(window) == 100 and window[0] == -1 for window in windows)
    assert len({token for window in windows for token in window[50:]}) == 50 * count


def test_a_text_that_is_too_short_is_refused():
    with pytest.raises(UsageError, match="enough for 2 windows"):
        counting(160).windows(100, 3)


@pytest.mark.parametrize(
    ("window", "longest", "length"), [(1024, 8191, 1116), (8191, 8191, 8191), (1023, 1023, 1023)]
)
def test_a_passage_is_repeated_once_and_far_back(window, longest, length):
    (trial,) = repeat_trials(counting(9000), 1, window, longest, random.Random(0), random_tokens=False)
    assert (len(trial.prompt), trial.scored) == (length, 192)
    assert trial.prompt[16:216] == trial.prompt[-200:]
    assert len(set(trial.prompt)) == length - 200


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("9 * 2 = 18\n#### 18", "18"),
        ("#### $1,250.00 for 3 days", "1250"),
        ("so 5-3", "3"),
        ("it falls to -4.", "-4"),
        ("that is 7\n####", "7"),
        ("no idea", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and Decimal(number))
