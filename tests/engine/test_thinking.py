"""A thinking budget closes a thought at one position, whatever else the engine is doing."""

import pytest
from msgspec.structs import replace

from arc.testing.harness import engine_for, prompts_of
from arc.types.request import Request, Sampling, ThinkingBudget

OPENING, CLOSING = 10, 11
EXACT = {"dtype": "float32", "pa_cache_type": "auto"}
REPETITIVE = {3: 12.0, 4: 11.0, OPENING: -100.0, CLOSING: -100.0}  # so that prompt lookup's drafts are kept


def request(name, prompt, thinking, bias=REPETITIVE, **sampling):
    sampling = Sampling(temperature=1.0, seed=5, logit_bias=bias, **sampling)
    return Request(
        id=name, prompt=prompt, max_tokens=60, ignore_eos=True, sampling=sampling, thinking=thinking
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_tag_comes_at_the_budget_alone_and_among_drafts_and_preemptions(tiny_qwen3, device):
    budgets = [0, 1, 17, 18, 19, 20]
    prompts = [[*prompt, CLOSING] for prompt in prompts_of((1, 9, 30, 5, 70, 12))]  # as an earlier turn has
    requests = [
        request(str(budget), prompt, ThinkingBudget(budget, -1, CLOSING))
        for budget, prompt in zip(budgets, prompts, strict=True)
    ]
    plain = engine_for(tiny_qwen3, {"ARC_OVERLAP": "0"}, device=device, **EXACT)
    alone = [plain.generate([each])[0].tokens for each in requests]
    free = plain.generate([replace(each, thinking=None) for each in requests])
    for budget, tokens, unbounded in zip(budgets, alone, free, strict=True):
        assert tokens[: budget + 1] == [*unbounded.tokens[:budget], CLOSING]
        assert (tokens.count(CLOSING), unbounded.tokens.count(CLOSING)) == (1, 0)
    small = {"pa_context_len": 256, "pa_block_size": 16, "max_seq_len": 160}
    busy = engine_for(tiny_qwen3, device=device, draft="ngram", mtp_depth=3, **small, **EXACT)
    assert [output.tokens for output in busy.generate(requests)] == alone
    counters = busy.status().counters
    assert counters.accepted_tokens and counters.overlapped_steps and counters.preemptions


@pytest.mark.parametrize(
    "first, closings",
    [({OPENING: 100.0}, [6]), ({}, []), ({OPENING: 100.0, CLOSING: 60.0}, [1])],
    ids=["open", "never opened", "closed by itself"],
)
def test_only_a_thought_that_is_open_is_closed(tiny_qwen3, first, closings):
    thinking = ThinkingBudget(6, OPENING, CLOSING)
    # The penalty lets each biased token come once.
    asked = request(
        "a", [5, 6], thinking, {OPENING: -100.0, CLOSING: -100.0} | first, repetition_penalty=100.0
    )
    (output,) = engine_for(tiny_qwen3).generate([replace(asked, max_tokens=10)])
    assert [at for at, token in enumerate(output.tokens) if token == CLOSING] == closings
