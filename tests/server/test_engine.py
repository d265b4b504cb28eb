"""The real engine behind the real server, on a tiny random model."""

import json
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from safetensors.torch import load_file, save_file

from tests.chat.tiny_tokenizer import EOS, ids
from tests.server.harness import ROOT, model_folder

IDS = {"return_token_ids": True, "ignore_eos": True}


def prompt(length, seed):
    return random.Random(seed).choices(range(3, 250), k=length)


def tokens(server, prompt, extra=None, **fields):
    return server.complete(prompt, IDS | (extra or {}), **fields).choices[0].token_ids


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_the_pages_of_running_and_queued_sequences(tiny, stream):
    before = tiny.wait_idle()["counters"]
    body = {"prompt": prompt(8, 0), "max_tokens": 10000, "n": 64, "ignore_eos": True, "stream": stream}
    connection = tiny.send("/v1/completions", body)
    assert tiny.wait_for(idle=False)["waiting"] > 0
    connection.close()
    after = tiny.wait_idle()["counters"]
    assert after["cancellations"] - before["cancellations"] > 32


def test_the_context_limit(tiny):
    frame = tiny.chat("", max_tokens=1).usage.prompt_tokens
    answer = tiny.chat("x" * (319 - frame), {"ignore_eos": True})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (1, "length")
    for length in (320, 400):
        with pytest.raises(openai.BadRequestError, match=f"{length} tokens.*length is 320") as refusal:
            tiny.chat("x" * (length - frame))
        assert "max_tokens" not in refusal.value.message and refusal.value.code == "context_length_exceeded"


def test_choices_draw_separately_and_run_to_their_own_ends(tiny):
    fields = {"n": 3, "seed": 7, "temperature": 1, "max_tokens": 12}
    free = [choice.token_ids for choice in tiny.complete(prompt(20, 1), IDS, **fields).choices]
    assert len(set(map(tuple, free))) == 3
    stop = next(token for token in free[0] if token not in free[1] + free[2])
    extra = IDS | {"stop_token_ids": [stop]}
    *chunks, last = tiny.complete(
        prompt(20, 1), extra, stream=True, stream_options={"include_usage": True}, **fields
    )
    choices = [
        [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index] for index in range(3)
    ]
    made = [[token for choice in parts for token in choice.token_ids] for parts in choices]
    assert made == [free[0][: free[0].index(stop) + 1], free[1], free[2]]
    reasons = [[choice.finish_reason for choice in parts if choice.finish_reason] for parts in choices]
    assert reasons == [["stop"], ["length"], ["length"]]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (20, sum(map(len, made)))


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_answer_is_the_same_alone_in_a_crowd_and_from_the_cache(tiny, temperature):
    fields = {"temperature": temperature, "seed": 7, "max_tokens": 16}
    prompts = [prompt(40 - 3 * at, 10 * temperature + at + 20) for at in range(8)]
    alone = tiny.complete(prompts[0], IDS, **fields)
    crowd = tiny.complete(prompts[::-1], IDS | {"cache_salt": "crowd", "start_together": True}, **fields)
    again = tiny.complete(prompts[0], IDS, **fields)
    assert alone.choices[0].token_ids == crowd.choices[7].token_ids == again.choices[0].token_ids
    assert crowd.choices[0].token_ids != crowd.choices[7].token_ids
    assert (cached(alone), cached(crowd), cached(again)) == (0, 0, 32)


def test_echo_scores_every_prompt_token_also_when_it_is_cached(tiny):
    body = {"prompt": prompt(33, 2), "echo": True, "logprobs": 5, "top_k": 1, "max_tokens": 1}
    first, second = (tiny.fetch("/v1/completions", body).json["choices"][0]["logprobs"] for _ in range(2))
    assert cached(tiny.complete(body["prompt"], max_tokens=1)) == 32
    assert {len(column) for column in first.values()} == {34}
    assert first["token_logprobs"][0] is None and first["top_logprobs"][0] is None
    assert all(-50 < value < 0 for value in first["token_logprobs"][1:])
    assert second["token_logprobs"][1:] == pytest.approx(first["token_logprobs"][1:], abs=1e-4)
    assert first["token_logprobs"][-1] == max(first["top_logprobs"][-1].values())


def test_echo_gives_the_prompt_back_with_offsets_into_it(tiny):
    bias = {ids("!")[0]: 100}
    choice = tiny.complete("aé", echo=True, logprobs=0, max_tokens=2, logit_bias=bias).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("aé!!", [0, 0, 1, 1, 2, 3])
    chunks = tiny.complete("aé", echo=True, max_tokens=2, logit_bias=bias, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "aé!!"
    scored = tiny.complete("aé", echo=True, logprobs=0, max_tokens=0)
    assert (scored.choices[0].text, scored.usage.completion_tokens) == ("aé", 0)
    assert scored.choices[0].logprobs.token_logprobs[1:] == pytest.approx(choice.logprobs.token_logprobs[1:4])


def test_a_cache_salt_shares_no_pages(tiny):
    hits = [
        cached(tiny.complete(prompt(40, 3), {"cache_salt": salt}, max_tokens=1))
        for salt in ("a", "b", "", "a")
    ]
    assert hits == [0, 0, 0, 32]


def test_preempted_requests_lose_and_repeat_nothing(tiny):
    prompts = [prompt(10 + at, at + 40) for at in range(4)]
    alone = [tokens(tiny, each, temperature=1, seed=1, max_tokens=200) for each in prompts[2:]]
    before = tiny.wait_idle()["counters"]["preemptions"]
    together = [[] for _ in prompts]
    for chunk in tiny.complete(prompts, IDS, temperature=1, seed=1, max_tokens=200, stream=True):
        together[chunk.choices[0].index] += chunk.choices[0].token_ids
    assert together[2:] == alone and [len(each) for each in together] == [200] * 4
    assert 0 < tiny.wait_idle()["counters"]["preemptions"] - before < 10


def test_ids_outside_the_vocabulary_are_refused_while_another_request_streams(tiny):
    expected = tokens(tiny, prompt(5, 4), temperature=0, max_tokens=100)
    stream = tiny.complete(prompt(5, 4), IDS, temperature=0, max_tokens=100, stream=True)
    for bad in ({"logit_bias": {"9999999": 5}}, {"prompt": [9999999]}, {"stop_token_ids": [9999999]}):
        with pytest.raises(openai.BadRequestError, match="9999999") as refusal:
            tiny.complete(extra=bad)
        assert refusal.value.param in bad
    assert [token for chunk in stream for token in chunk.choices[0].token_ids] == expected


def test_bias_min_tokens_and_penalties_act(tiny):
    eager = {"logit_bias": {EOS: 100}, "return_token_ids": True}
    assert tiny.complete(extra=eager).choices[0].token_ids == [EOS]
    assert tiny.complete(extra=eager | {"min_tokens": 3}).choices[0].token_ids.index(EOS) == 3
    plain = tokens(tiny, [5], temperature=0, max_tokens=100)
    assert len(set(tokens(tiny, [5], temperature=0, max_tokens=100, frequency_penalty=2))) > len(set(plain))


SCHEMA = {
    "type": "object",
    "properties": {
        "sky": {"enum": ["clear", "grey", None]},
        "wind": {"type": "integer", "minimum": 0, "maximum": 12},
    },
    "required": ["sky", "wind"],
    "additionalProperties": False,
}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def test_a_schema_holds_a_random_model_and_leaves_its_neighbour_alone(tiny):
    expected = tokens(tiny, [9], temperature=0, max_tokens=40)
    response_format = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
    with ThreadPoolExecutor() as pool:
        held = pool.submit(tiny.chat, "x", NO_THINKING, response_format=response_format, n=4, seed=1)
        assert tokens(tiny, [9], temperature=0, max_tokens=40) == expected
    for choice in held.result().choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_a_slow_grammar_holds_up_no_other_request(tiny):
    schema = {"type": "object", "patternProperties": {f"^k{at}_.*$": {"type": "null"} for at in range(120)}}
    response_format = {"type": "json_schema", "json_schema": {"name": "wide", "schema": schema}}
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(tiny.chat, "x", NO_THINKING, response_format=response_format, max_tokens=1)
        answered = 0
        while not slow.done():
            answered += len(tokens(tiny, [9], max_tokens=1))
    assert slow.result().choices[0].message.content.startswith("{") and answered >= 8


def test_a_long_chain_of_references_overflows_no_stack(tiny):
    chain = {f"{at}": {"allOf": [{"$ref": f"#/$defs/{at + 1}"}, {}]} for at in range(5000)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {"5000": {"type": "null"}}}
    response_format = {"type": "json_schema", "json_schema": {"name": "deep", "schema": schema}}
    assert tiny.chat("x", NO_THINKING, response_format=response_format).choices[0].message.content == "null"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "f"}}])
def test_a_forced_call_follows_its_schema(tiny, choice):
    schema = {"properties": {"b": {"type": "boolean"}}, "required": ["b"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    fields = {"tools": tools, "tool_choice": choice, "seed": 3, "logit_bias": {EOS: 100}}
    _, content, calls, reason = tiny.chat_both_ways("", NO_THINKING, **fields)
    assert (content, [name for name, _ in calls], reason) == ("", ["f"], "tool_calls")
    jsonschema.validate(json.loads(calls[0][1]), schema)


def test_logits_that_are_not_finite_are_a_500_for_that_request_alone(launch, tiny_qwen3, tmp_path):
    folder = shutil.copytree(tiny_qwen3, tmp_path / "damaged")
    (path,) = folder.glob("*.safetensors")
    weights = load_file(path)
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"].clone())
    weights["model.embed_tokens.weight"][7] = float("nan")
    save_file(weights, path)
    server = launch("--max-seq-len", 64, "--pa-context-len", 256, model=folder, scripted=False).ready()
    with pytest.raises(openai.InternalServerError, match="not finite"):
        server.complete([5, 7], {"top_k": 3})
    with pytest.raises(openai.APIError, match="not finite"):
        list(server.complete([5, 7], stream=True))
    assert len(tokens(server, [5, 6], max_tokens=1)) == 1
    assert server.metric("arc:nonfinite_logits_total") == 2


def test_a_small_soak(tiny):
    command = [
        sys.executable,
        ROOT / "scripts/soak.py",
        "--url",
        tiny.url,
        "--requests",
        "240",
        "--queue",
        "8",
    ]
    command += ["--scale", "0.02", "--max-peak-mb", "512"]
    result = subprocess.run([*command, "--pid", str(tiny.process.pid)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in tiny.log


def test_token_ids_are_served_without_a_tokenizer(launch, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    options = ["--dummy-weights", "--max-seq-len", 64, "--pa-context-len", 256]
    server = launch(*options, model=model_folder(bare, tokenizer=False), scripted=False).ready()
    chunks = [
        chunk.choices[0] for chunk in server.complete([1, 2], IDS, max_tokens=5, logprobs=1, stream=True)
    ]
    assert sum(len(chunk.token_ids) for chunk in chunks) == 5 and {chunk.text for chunk in chunks} == {""}
    for refused in (server.complete, server.chat, lambda: server.complete([1], stop="x")):
        with pytest.raises(openai.BadRequestError, match="no tokenizer"):
            refused()
