"""The fields, wordings and options that clients of other servers rely on."""

import json
import re

import openai
import pytest

from arc.server.openai.listings import openrouter_models
from tests.chat.tiny_tokenizer import EOS, ids, text_of
from tests.config.support import arc
from tests.server.harness import user
from tests.server.test_defaults import TURNS, service_with
from tests.server.test_requests import CHAT, MINIMAL, TEXT, sent
from tests.server.test_responses import says

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("first", "second", "third")]
THINK, END_THINK = ids("<think></think>")


@pytest.mark.parametrize("size", [40_000, 1_000_000])
def test_an_overflow_has_the_words_that_agents_look_for(scripted, size):
    error = scripted.fetch(CHAT, {"messages": user("x " * size)}).json["error"]
    assert error["message"].startswith("prompt is too long") and error["code"] == "context_length_exceeded"
    assert "This model's maximum context length is 32768 tokens" in error["message"]


@pytest.mark.parametrize(
    "last, end, reply",
    [
        ({"content": "It is "}, "assistant\nIt is ", ("", " so</think>ok")),
        ({"content": "<think>Wait"}, "assistant\n<think>Wait", (" so", "ok")),
        ({"content": "", "reasoning_content": "Wait"}, "assistant\n<think>Wait", (" so", "ok")),
    ],
)
def test_the_last_message_can_be_continued(scripted, last, end, reply):
    def history(**more):
        return [*user("x"), {"role": "assistant", **last, **more}]

    (request,) = sent(scripted, CHAT, messages=history(), continue_final_message=True)
    assert text_of(request["prompt"]).endswith(end)
    assert scripted.fetch("/tokenize", {"messages": history(prefix=True)}).json["tokens"] == request["prompt"]
    assert scripted.chat_both_ways(history(prefix=True), says(scripted, " so</think>ok"))[:2] == reply


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    "kind, value, pattern",
    [
        ("regex", r"\d{3}/[ab]", r"\d{3}/[ab]"),
        ("choice", ['say "a"', "é|."], r'say "a"|é\|\.'),
        ("grammar", 'root ::= "(" [xy] [xy] ")"', r"\([xy]{2}\)"),
        ("grammar", 'start: value "!"\nvalue: "p" | "q"', "[pq]!"),
        ("json", {"enum": [11, 22]}, "11|22"),
        ("json", '{"const": "a"}', '"a"'),
    ],
)
def test_vllms_constraints_hold_a_random_model(tiny, older, kind, value, pattern):
    extra = {f"guided_{kind}": value} if older else {"structured_outputs": {kind: value}}
    if older:
        text = tiny.complete(extra=extra, max_tokens=40, seed=1).choices[0].text
    else:
        text = tiny.chat(extra=extra | {"thinking_token_budget": 2}, seed=1).choices[0].message.content
    assert re.fullmatch(pattern, text.strip())


def test_prompt_logprobs_are_those_of_an_echo(tiny):
    tokens = tiny.fetch("/tokenize", {"messages": user("Hi")}).json["tokens"]
    echoed = tiny.complete(tokens, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.token_logprobs
    choice = tiny.complete(tokens, {"prompt_logprobs": 2}, logprobs=1, max_tokens=1, temperature=0).choices[0]
    chat = tiny.chat("Hi", {"prompt_logprobs": 0}, max_tokens=1, n=2)
    for entries, ranks in ((choice.prompt_logprobs, {1, 2}), (chat.prompt_logprobs, set())):
        assert entries[0] is None
        own = [entry[str(token)]["logprob"] for entry, token in zip(entries[1:], tokens[1:], strict=True)]
        assert own == pytest.approx(echoed[1:], abs=1e-3)
        assert {each["rank"] for each in entries[1].values()} - {None} == ranks
    assert len(choice.logprobs.top_logprobs[0]) == 1 and chat.choices[0].logprobs is None


def test_only_allowed_tools_are_called_and_all_are_shown(tiny, scripted):
    def allowed(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:2]}}

    answer = tiny.chat(
        tools=TOOLS, tool_choice=allowed("required"), reasoning_effort="none", n=3, max_tokens=50
    )
    assert {call.function.name for each in answer.choices for call in each.message.tool_calls} == {"second"}
    (request,) = sent(scripted, CHAT, tools=TOOLS, tool_choice=allowed("auto"))
    assert "first" in text_of(request["prompt"]) and "first" not in request["grammar"]


@pytest.mark.parametrize(
    "extra",
    [
        {"thinking_token_budget": 5},
        {"reasoning": {"max_tokens": 5}},
        {"thinking": {"type": "enabled", "budget_tokens": 5}},
        {"thinking_token_budget": 5, "chat_template_kwargs": {"opened": True}},
    ],
)
def test_a_budget_closes_the_thought_and_lets_a_forced_call_come(tiny, extra):
    def answer(extra):
        bias = {THINK: 100, ids("a")[0]: 50, END_THINK: -100}
        forced = {"tools": TOOLS[:1], "tool_choice": TOOLS[0], "max_tokens": 60}
        return tiny.chat(extra=extra, logit_bias=bias, temperature=0, **forced)

    assert answer(None).choices[0].finish_reason == "length"
    bounded = answer(extra)
    assert (bounded.choices[0].message.reasoning, bounded.choices[0].finish_reason) == ("aaaaa", "tool_calls")
    assert bounded.usage.completion_tokens_details.reasoning_tokens == 5


def test_deepseeks_switch_and_cache_hints_are_taken(scripted):
    hints = {"cache_prompt": True, "prompt_cache_options": {"ttl": "30m"}}
    off, on = (sent(scripted, CHAT, thinking={"type": kind}, **hints)[0] for kind in ("disabled", "enabled"))
    assert off["prompt"] == [*on["prompt"], THINK, END_THINK]


@pytest.mark.parametrize(
    "path, fields, words",
    [
        (CHAT, {"functions": []}, "use tools"),
        (TEXT, {"repeat_penalty": 1.1}, "did you mean repetition_penalty"),
        (TEXT, {"guided_regex": "("}, "guided_regex has a grammar that cannot be enforced"),
        (TEXT, {"guided_grammar": "what"}, "guided_grammar cannot be enforced"),
        (TEXT, {"guided_regex": "a", "structured_outputs": {"json_object": True}}, "give only one"),
        (TEXT, {"prompt_logprobs": 1, "stream": True}, "leave out stream"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "leave it out"),
        (CHAT, {"continue_final_message": True, "guided_json": {}}, "cannot continue"),
    ],
)
def test_a_refusal_names_what_to_use(scripted, path, fields, words):
    answer = scripted.fetch(path, MINIMAL[path] | fields)
    assert answer.status == 400 and words in answer.json["error"]["message"]


@pytest.mark.parametrize("switch, listed", [("", False), ("{{ enable_thinking }}", True)])
def test_openrouter_is_told_of_reasoning_only_where_it_can_be_set(tmp_path, switch, listed):
    (model,) = openrouter_models(service_with(tmp_path, TURNS + switch))["data"]
    assert ("reasoning" in model["output_modalities"][0]["supported_parameters"]) == listed


@pytest.mark.parametrize("option", [("--datacenter", "Germany"), ("--allowed-origins", "localhost")])
def test_a_country_and_an_origin_are_checked(option, tmp_path):
    result = arc("serve", "-m", tmp_path, "-p", 0, *option)
    assert result.exit_code == 2 and option[0] in result.stderr


def test_several_names_and_allowed_origins(launch, scripted):
    page, other = "http://localhost:3000", "http://localhost:3001"
    names = ["--served-model-name", "a", "--served-model-name", "b"]
    server = launch(*names, "--allowed-origins", json.dumps([page]), "--api-key", "k", key="k").ready()
    assert [model.id for model in server.client.models.list()] == ["a", "b"]
    ask = server.client.completions.create
    assert [ask(model=name, prompt="x", max_tokens=1).model for name in ("a", "b", "default")] == [
        "a",
        "b",
        "a",
    ]
    with pytest.raises(openai.NotFoundError):
        ask(model="c", prompt="x")

    def allowed(server, origin, **headers):
        body = {"prompt": "x", "stream": True, **server.script([EOS])}
        return server.fetch(TEXT, body, {"Origin": origin, **headers}).headers["Access-Control-Allow-Origin"]

    assert allowed(server, page, Authorization="Bearer k") == allowed(server, page) == page
    assert allowed(server, other) is allowed(scripted, page) is None
    asking = {"Origin": page, "Access-Control-Request-Method": "POST"}
    preflight = server.fetch(
        CHAT, None, asking | {"Access-Control-Request-Headers": "authorization"}, "OPTIONS"
    )
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
