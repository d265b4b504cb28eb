"""Prefix hits, drafts and chunks together. Where a test cites a report, another engine got that wrong."""

import random
from collections import Counter

import pytest
import torch
from msgspec.structs import replace

from arc.testing import checkpoints, harness
from arc.testing.conformance import SAME
from arc.testing.harness import config_for, prompts_of, requests_for, worst_error
from arc.types.errors import UsageError
from arc.types.request import Output, Sampling
from tests.qwen3_5.support import DENSE, forget_slowly

MTP = {"draft": "mtp", "mtp_depth": 3}
HOT = Sampling(temperature=3, seed=0)  # the noise decides most draws, so a random MTP block is often right
TEXT, OTHER = prompts_of([600, 100])


def engine_for(folder, **options):
    return harness.engine_for(folder, **{"pa_block_size": 32} | options)


def hits(folder, engine, *prompts, new=4, together=False):
    """Runs the prompts, checks their answers against transformers, and returns each one's cached tokens."""
    requests = requests_for(prompts, new, sampling=HOT)
    outputs = engine.generate(requests) if together else [engine.generate([each])[0] for each in requests]
    assert worst_error(folder, requests, outputs) < SAME
    return [output.cached_tokens for output in outputs]


def test_a_budget_off_the_grid_poisons_no_snapshot_under_mtp(dense):
    """vLLM 43559."""
    engine = engine_for(dense, max_step_tokens=45, **MTP)
    assert hits(dense, engine, OTHER[:5], TEXT[:150], TEXT[:150], TEXT[:170], together=True) == [
        0,
        0,
        128,
        128,
    ]
    assert engine.status().counters.mixed_steps


def test_turns_that_follow_rejected_drafts_resume_from_clean_state(dense):
    """vLLM 53912 and 47194."""
    engine, history = engine_for(dense, **MTP), TEXT[:45]
    for cached in (0, 32, 64):
        [request] = requests_for([history], 25, sampling=HOT)
        [output] = engine.generate([request])
        assert worst_error(dense, [request], [output]) < SAME and output.cached_tokens == cached
        history = history + output.tokens + OTHER[:7]
    assert 0 < engine.status().counters.accepted_tokens < engine.status().counters.draft_tokens


@pytest.mark.parametrize(("options", "cached"), [({}, [32, 64, 64]), (MTP, [32, 32, 64])])
def test_the_first_token_after_a_hit_near_the_prompt_s_end(dense, options, cached):
    """vLLM pull request 43650."""
    prompts = prompts_of([64, 65, 69])
    assert hits(dense, engine_for(dense, **options), *prompts * 2, new=1) == [0, 0, 0, *cached]


def test_logits_do_not_drift_under_the_deepest_drafts(dense):
    """vLLM pull request 51812."""
    engine = engine_for(dense, draft="mtp", mtp_depth=16)
    hits(dense, engine, TEXT[:2], OTHER[:40], new=40, together=True)
    assert engine.status().counters.accepted_tokens > 20


def test_state_crosses_chunks_without_nans_even_if_it_decays_at_once(tmp_path):
    """syv-ai/qwen38-27b-rtx3090, pull request 43."""

    def edit(model):
        forget_slowly(model)
        model.model.layers[0].linear_attn.A_log[-3:] = 6

    folder = checkpoints.write(tmp_path, "qwen3_5_text", edit=edit, **DENSE)
    engine = engine_for(folder, max_step_tokens=32)
    hits(folder, engine, [7] * 100)  # equal keys are the hardest for a block's inverse
    assert engine.status().counters.partial_chunks == 3


@pytest.mark.parametrize(("page_size", "cached"), [(8, 96), (64, 64)])
def test_snapshots_lie_on_both_the_pages_grid_and_the_blocks(dense, page_size, cached):
    """SGLang pull request 35086."""
    assert hits(dense, engine_for(dense, pa_block_size=page_size), TEXT[:120], TEXT[:140]) == [0, cached]


@pytest.mark.parametrize(("length", "dropped", "cached"), [(110, 0, 96), (97, 0, 96), (97, 2, 64)])
def test_the_second_turn_resumes_where_the_first_prompt_ended(dense, length, dropped, cached):
    """llama.cpp 20225 and 22746. Qwen3.5's template drops the <think> that ended the first prompt."""
    assert hits(dense, engine_for(dense), TEXT[:length], TEXT[: length - dropped] + OTHER) == [0, cached]


def test_under_turboquant_it_resumes_at_the_grid_point_before(dense):
    engine = engine_for(dense, pa_cache_type="turboquant")
    first, second, cold = requests_for([TEXT[:330], TEXT[:400], TEXT[:400]], 4)
    outputs = [engine.generate([each])[0] for each in (first, second, replace(cold, cache_salt="cold"))]
    assert [each.cached_tokens for each in outputs] == [0, 256, 0] and outputs[1].tokens == outputs[2].tokens


@pytest.mark.parametrize("together", [False, True])
def test_prompts_that_part_leave_a_snapshot_for_the_next(dense, together):
    prompts = [TEXT[:70] + OTHER[at:] for at in range(4)]
    assert hits(dense, engine_for(dense), *prompts, new=1, together=together) == [0, 0, 64, 64]


def test_the_least_recently_used_snapshot_goes(dense):
    a, b, c = prompts_of([45] * 3)
    engine = engine_for(dense, prefix_cache_n=2)
    assert hits(dense, engine, a, b, a, c, a, b, new=1) == [0, 0, 32, 0, 32, 0]
    assert engine.status().cache.snapshots == 2


def test_a_request_whose_logits_are_not_finite_leaves_no_snapshot(dense):
    engine = engine_for(dense)
    with torch.inference_mode():
        engine.model.embed_tokens.weight[2] = float("nan")
    [output] = engine.generate(requests_for([[*TEXT[:44], 2]], 2))
    assert output.error and engine.status().counters.saved_snapshots
    assert not engine.scheduler.snapshots.pool.index


@pytest.mark.parametrize("option", ["max_step_tokens", "max_mixed_tokens"])
def test_steps_that_cannot_hold_a_block_are_refused(dense, option):
    with pytest.raises(UsageError, match="blocks of 32"):
        config_for(dense, **{option: 31})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_mix_of_hits_chunks_drafts_preemption_and_cancellation_matches_a_cold_run(dense, device):
    """On a GPU, bit for bit."""
    rng, counts = random.Random(0), Counter()
    common = {
        "device": device,
        "dtype": "bfloat16" if device == "cuda" else "float32",
        "pa_cache_type": "auto",
    }
    prompts = [TEXT[: rng.choice([0, 40, 70])] + OTHER[: rng.randint(1, 50)] for _ in range(10)]
    requests = requests_for(prompts, 30, sampling=HOT)
    cold = engine_for(dense, prefix_cache_n=0, **common).generate(requests)
    for options in (
        {**MTP, "max_step_tokens": 70},
        {"draft": "ngram", "mtp_depth": 2, "max_step_tokens": 41},
    ):
        engine = engine_for(dense, pa_context_len=256, prefix_cache_n=3, **common | options)
        arriving, merged = (
            rng.sample(requests, len(requests)),
            {each.id: Output(id=each.id) for each in requests},
        )
        while arriving or not engine.idle:
            if arriving and rng.random() < 0.5:
                engine.submit(arriving.pop())
            if engine.scheduler.running and rng.random() < 0.03:
                engine.cancel(rng.choice(engine.scheduler.running).request.id)
            for output in engine.step():
                merged[output.id].extend(output)
        for got, expected in zip(merged.values(), cold, strict=True):
            assert got.tokens == expected.tokens[: None if got.finish_reason else len(got.tokens)]
            for ours, theirs in zip(got.logprobs, expected.logprobs, strict=False):
                assert abs(ours.logprob - theirs.logprob) <= (SAME if device == "cpu" else 0)
        counts.update(engine.status().counters)
    mechanisms = ("prefix_hit_tokens", "partial_chunks", "mixed_steps", "preemptions", "cancellations")
    assert [name for name in mechanisms if not counts[name]] == []
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]
