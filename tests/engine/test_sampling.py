import math
from collections import Counter

import pytest
import torch

from arc.kernels.sampling.sample import sample
from arc.testing.harness import engine_for, oracle, prompts_of, requests_for
from arc.types.errors import RequestError
from arc.types.request import Request, Sampling

PROBABILITIES = [0.4, 0.25, 0.2, 0.1, 0.05]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ((1, 0, 1, 0), PROBABILITIES),
        ((0.5, 0, 1, 0), [p**2 for p in PROBABILITIES]),
        ((1, 2, 1, 0), PROBABILITIES[:2]),
        ((1, 0, 0.7, 0), PROBABILITIES[:3]),
        ((1, 3, 0.7, 0), PROBABILITIES[:2]),  # top-p weighs only what top-k kept
        ((1, 0, 1, 0.2), PROBABILITIES[:4]),
    ],
)
def test_draws_follow_the_filtered_distribution(settings, weights):
    count = 1500
    rows = torch.arange(count)
    logits = torch.tensor(PROBABILITIES).log().expand(count, -1)
    # Half differ in their seed and half in their position.
    tokens = sample(logits, rows, torch.tensor([settings] * count), rows * (rows % 2), rows * (1 - rows % 2))
    drawn = Counter(tokens.tolist())
    assert set(drawn) == set(range(len(weights)))
    for token, weight in enumerate(weights):
        expected = count * weight / sum(weights)
        assert abs(drawn[token] - expected) < 4 * math.sqrt(expected)


def test_a_seeded_request_draws_the_same_alone_in_a_batch_and_preempted(tiny_qwen3):
    prompts = prompts_of(range(3, 11))
    requests = requests_for(prompts, 40, sampling=Sampling(temperature=1, seed=7))
    [alone] = engine_for(tiny_qwen3).generate(requests[-1:])
    tight = engine_for(tiny_qwen3, pa_context_len=160, pa_block_size=8)
    assert tight.generate(requests)[-1].tokens == alone.tokens
    assert tight.status().counters.preemptions > 0
    [other] = tight.generate(requests_for(prompts[-1:], 40, sampling=Sampling(temperature=1, seed=8)))
    assert other.tokens != alone.tokens


def test_the_engines_seed_decides_unseeded_requests(tiny_qwen3):
    requests = requests_for(prompts_of([5]) * 2, sampling=Sampling(temperature=1))
    first, again, other = (
        [o.tokens for o in engine_for(tiny_qwen3, seed=s).generate(requests)] for s in (1, 1, 2)
    )
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.flag("ARC_OVERLAP", "on", "off")
@pytest.mark.flag("ARC_RAGGED_ADMISSION", "on", "off")
@pytest.mark.parametrize(
    ("flag", "counter"), [("ARC_OVERLAP", "overlapped_steps"), ("ARC_RAGGED_ADMISSION", "ragged_steps")]
)
def test_control_arms_change_no_token(tiny_qwen3, flag, counter):
    on, off = (engine_for(tiny_qwen3, {flag: state}) for state in "10")
    requests = requests_for(prompts_of())
    assert [o.tokens for o in on.generate(requests)] == [o.tokens for o in off.generate(requests)]
    assert getattr(on.status().counters, counter) > 0 == getattr(off.status().counters, counter)


def test_penalties_and_bias_count_the_token_still_in_flight(tiny_qwen3):
    [prompt] = prompts_of([30])
    bias = {7: 3.0, 9: 2.5}
    sampling = Sampling(presence_penalty=0.3, frequency_penalty=0.2, repetition_penalty=1.1, logit_bias=bias)
    engine = engine_for(tiny_qwen3)
    [output] = engine.generate(requests_for([prompt], 40, sampling=sampling))

    with torch.no_grad():
        rows = oracle(str(tiny_qwen3))(torch.tensor([prompt + output.tokens])).logits[0, 29:-1]
    for i, logits in enumerate(rows):
        assert output.logprobs[i].logprob == pytest.approx(
            logits.log_softmax(0)[output.tokens[i]].item(), abs=1e-3
        )
        logits[list(bias)] += torch.tensor(list(bias.values()))
        for token in {*prompt, *output.tokens[:i]}:
            logits[token] *= 1 / 1.1 if logits[token] > 0 else 1.1
        for token, count in Counter(output.tokens[:i]).items():
            logits[token] -= 0.3 + 0.2 * count
        assert logits.argmax() == output.tokens[i]
    assert (
        output.tokens
        != engine.generate(requests_for([prompt], 40, sampling=Sampling(logit_bias=bias)))[0].tokens
    )


@pytest.mark.parametrize(
    ("fields", "length", "reason"),
    [({}, 1, "stop"), ({"min_tokens": 4}, 5, "stop"), ({"ignore_eos": True}, 9, "length")],
)
def test_stopping(tiny_qwen3, fields, length, reason):
    request = Request(id="a", prompt=[5], max_tokens=9, sampling=Sampling(logit_bias={2: 100}), **fields)
    [output] = engine_for(tiny_qwen3).generate([request])
    assert (len(output.tokens), output.tokens[-1], output.finish_reason) == (length, 2, reason)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [512]}, "prompt"),
        ({"prompt": [5] * 2048}, "prompt"),
        ({"stop_token_ids": (-1,)}, "stop_token_ids"),
        ({"sampling": Sampling(top_p=math.nan)}, "top_p"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_nothing_behind(tiny_qwen3, fields, param):
    engine = engine_for(tiny_qwen3)
    with pytest.raises(RequestError) as refusal:
        engine.submit(Request(**{"id": "a", "prompt": [5], "max_tokens": 1} | fields))
    assert refusal.value.param == param
    assert engine.idle
