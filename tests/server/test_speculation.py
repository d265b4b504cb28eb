"""A real engine that drafts with its own weights, so that every draft is kept, on a packed cache."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import Server, model_folder
from tests.server.test_engine import IDS, prompt

SAMPLED = {"temperature": 1, "seed": 3}


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("drafting"))
    cache = ["--pa-cache-type", "turboquant", "--pa-block-size", 32, "--pa-context-len", 512]
    options = ["--dummy-weights", "--draft", folder, "--mtp-depth", 4, "--max-step-tokens", 100, *cache]
    with Server(folder, *options, "--max-seq-len", 512, logs=folder) as server:
        yield server.ready()


@pytest.mark.parametrize(("max_tokens", "reason"), [(4, "stop"), (2, "length")])
def test_nothing_past_a_stop_or_the_limit_leaves_an_accepted_run(drafting, max_tokens, reason):
    free = drafting.complete(prompt(9, 0), IDS, max_tokens=6, **SAMPLED).choices[0].token_ids
    assert free[2] not in free[:2]
    before = drafting.wait_idle()["counters"]["accepted_tokens"]
    extra, kept = IDS | {"stop_token_ids": [free[2]]}, free[: min(3, max_tokens)]
    answer = drafting.complete(prompt(9, 0), extra, max_tokens=max_tokens, logprobs=1, **SAMPLED)
    [choice] = answer.choices
    assert (choice.token_ids, choice.finish_reason) == (kept, reason)
    assert answer.usage.completion_tokens == len(choice.logprobs.tokens) == len(kept)
    assert drafting.wait_idle()["counters"]["accepted_tokens"] == before + 4


def test_a_grammar_holds_while_its_neighbour_accepts_drafts(drafting):
    schema = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 3, "maxItems": 3}
    constraint = {"type": "json_schema", "json_schema": {"name": "colours", "schema": schema}}
    before = drafting.wait_idle()["counters"]["accepted_tokens"]
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(drafting.complete, prompt(5, 1), IDS, max_tokens=150, **SAMPLED)
        answer = drafting.chat("x", response_format=constraint, max_tokens=200, **SAMPLED)
    colours = json.loads(answer.choices[0].message.content)
    assert len(colours) == 3 and set(colours) <= {"red", "green"}
    assert neighbour.result().usage.completion_tokens == 150
    assert drafting.wait_idle()["counters"]["accepted_tokens"] > before


def test_a_prompt_that_nearly_fills_the_packed_cache_is_scored_in_chunks(drafting):
    before = drafting.wait_idle()["counters"]["partial_chunks"]
    [choice] = drafting.complete(prompt(511, 2), IDS, echo=True, logprobs=1, max_tokens=1).choices
    assert len(choice.logprobs.token_logprobs) == 512
    assert all(-50 < logprob < 0 for logprob in choice.logprobs.token_logprobs[1:])
    assert drafting.wait_idle()["counters"]["partial_chunks"] == before + 5
