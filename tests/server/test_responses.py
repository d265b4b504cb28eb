"""The Responses protocol, through OpenAI's own package."""

import json
import re

import openai
import pytest
from llguidance import LLMatcher
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from arc.server.responses.lark import NotRegular, as_regex
from arc.server.responses.recent import RecentItems
from arc.server.responses.responder import ResponsesResponder
from tests.chat.tiny_tokenizer import EOS, ids, text_of
from tests.server.harness import eventually, local_service, model_folder, user
from tests.server.scripted import CACHED_TOKENS

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA, "strict": False}
CUSTOM = {"type": "custom", "name": "patch"}
EVENT = TypeAdapter(ResponseStreamEvent)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def says(server, text):
    return server.script(*([token] for token in ids(text)), [EOS])


def create(server, script, input="x", **fields):
    return server.client.responses.create(model="default", input=input, extra_body=script, **fields)


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]


def both_ways(server, text, **fields):
    """The whole response, after checking it and each event of its stream against the package's types."""
    whole = create(server, says(server, text), **fields)
    Response.model_validate(whole.to_dict())
    events = list(create(server, says(server, text), stream=True, **fields))
    assert [EVENT.validate_python(event.to_dict()).sequence_number for event in events] == [
        *range(len(events))
    ]
    streamed = events[-1].response
    assert events[-1].type == f"response.{whole.status}"
    assert (without_ids(streamed), streamed.usage) == (without_ids(whole), whole.usage)
    assert [event.item for event in events if event.type == "response.output_item.done"] == streamed.output
    for item in streamed.output:
        *_, done = (
            each for each in events if getattr(each, "item_id", "") == item.id and "part" not in each.type
        )
        deltas = [each.delta for each in events if each.type.endswith(".delta") and each.item_id == item.id]
        assert "".join(deltas) in map(done.to_dict().get, ("text", "arguments", "input"))
    return whole, events


def test_reasoning_text_and_calls_come_as_items_with_every_event(scripted):
    text = f"<think>hm</think>ok{call('f', n=1)}{call('f', n=2)}"
    whole, events = both_ways(scripted, text, tools=[FUNCTION])
    thought, message, first, second = whole.output
    assert (thought.content[0].text, whole.output_text, message.role) == ("hm", "ok", "assistant")
    assert [(each.name, each.arguments) for each in (first, second)] == [("f", '{"n": 1}'), ("f", '{"n": 2}')]
    assert first.call_id != second.call_id and (whole.status, whole.store) == ("completed", False)
    usage = whole.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (len(ids(text)) + 1, 2)
    assert usage.input_tokens_details.cached_tokens == CACHED_TOKENS

    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    def content(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    names = [event.type.removeprefix("response.") for event in events]
    assert [name for at, name in enumerate(names) if name != names[at - 1]] == [
        *("created", "in_progress", *content("reasoning_text"), *content("output_text")),
        *item("function_call_arguments.delta", "function_call_arguments.done") * 2,
        "completed",
    ]


def test_the_packages_helper_assembles_a_stream_and_parses_its_format(scripted):
    class Answer(BaseModel):
        n: int

    script = says(scripted, '<think>hm</think>{"n": 5}')
    with scripted.client.responses.stream(
        model="default", input="x", text_format=Answer, extra_body=script
    ) as stream:
        assert stream.get_final_response().output_parsed == Answer(n=5)
    assert '"integer"' in scripted.received(script)[0]["grammar"]


@pytest.mark.parametrize("text, kind", [("<think>abcdef", "reasoning"), ("a" * 9, "message")])
def test_a_reply_that_is_cut_off_is_incomplete(scripted, text, kind):
    whole, _ = both_ways(scripted, text, max_output_tokens=4)
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in whole.output] == [(kind, "incomplete")]


def test_an_empty_reply_is_an_empty_message(scripted):
    assert [item.content[0].text for item in both_ways(scripted, "")[0].output] == [""]


def test_custom_and_namespaced_tools_go_out_and_come_back(scripted):
    tools = [CUSTOM, {"type": "namespace", "name": "files", "description": "", "tools": [FUNCTION]}]
    text = call("patch", input='a "b"\nc') + call("files.f", n=1)
    custom, function = both_ways(scripted, text, tools=tools)[0].output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", 'a "b"\nc')
    assert (function.namespace, function.name) == ("files", "f")
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"}
    create(scripted, script := says(scripted, ""), [*user("x"), custom, function, result], tools=tools)
    prompt = text_of(scripted.received(script)[0]["prompt"])
    assert text in prompt and "<tool_response>done" in prompt
    (cut,) = both_ways(scripted, text, tools=tools, max_output_tokens=len(ids(text.partition(" \\")[0])))[
        0
    ].output
    assert cut.input == "a"


@pytest.mark.parametrize(
    "syntax, definition",
    [
        ("regex", r'[xy]{3}"\n[0-9]'),
        ("lark", 'start: X~3 "\\"" LF DIGIT\nX: "x" | "y"\n%import common (LF, DIGIT)'),
    ],
)
def test_a_custom_tools_input_is_held_to_its_grammar(tmp_path, syntax, definition):
    tool = CUSTOM | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    service = local_service(model_folder(tmp_path))
    (choice,) = ResponsesResponder(service, {"input": "x", "tools": [tool]}).prepare().choices

    def allowed(text):
        matcher = LLMatcher(service.frontend.codec.tokenizer.guidance, choice.request.grammar, log_level=0)
        return matcher.consume_tokens(
            ids(call("patch", input=text).replace(">{", ">\n{").replace("}<", "}\n<"))
        )

    assert [allowed(text) for text in ('xyx"\n7', 'xy"\n7', 'xyx"\n')] == [True, False, False]
    assert f"{syntax} grammar" in text_of(choice.request.prompt)


def test_a_lark_grammar_is_written_out_unless_it_is_recursive():
    grammar = r"""
        ?start: "let"i NAME ["=" sum] -> statement  // a comment
            | "(" "a".."c"{2} ")"
        sum: INT ("+" INT)*
        NAME: /[a-z]/ /\//?
        %import common.INT
        %ignore " "
    """
    texts = {"LET x": True, "let x/ = 1 + 22": True, "( ab)": True, "let x /": False, "let x = 2 2": False}
    assert {text: bool(re.fullmatch(as_regex(grammar), text)) for text in texts} == texts
    doubling = "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'start: r0\nr60: "a"'
    for grammar, reason in [
        ('start: "(" start? ")"', "recursive"),
        (doubling, "large"),
        ("start: %json", "read"),
    ]:
        with pytest.raises(NotRegular, match=reason):
            as_regex(grammar)


def test_an_item_may_be_sent_back_as_a_reference_unless_store_was_false(scripted):
    def prompt(items):
        create(scripted, script := says(scripted, ""), [*user("x"), *items, *user("y")])
        return text_of(scripted.received(script)[0]["prompt"])

    def references(response):
        return [{"type": "item_reference", "id": item.id} for item in response.output]

    first = create(scripted, says(scripted, "<think>hm</think>Lima"))
    assert "Lima" in prompt(references(first)) == prompt(first.output)
    with pytest.raises(openai.BadRequestError, match="Send the item itself"):
        prompt(references(create(scripted, says(scripted, "Lima"), store=False)))


def test_recent_items_are_bounded_and_keep_those_in_use():
    items = RecentItems(max_bytes=1000)
    for number in range(50):
        items.add({"id": str(number)})
        assert items.get("0")
    assert [number for number in range(50) if items.get(str(number))] == [0, 48, 49]


def test_a_vendors_tool_is_left_out_with_a_warning(scripted):
    create(scripted, script := says(scripted, ""), tools=[{"type": "web_search"}, FUNCTION])
    prompt = text_of(scripted.received(script)[0]["prompt"])
    assert '"f"' in prompt and "web_search" not in prompt
    eventually(lambda: "'web_search' are left out" in scripted.log)


@pytest.mark.parametrize(
    "fields, param, advice",
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the earlier input and output"),
        ({"background": True}, "background", "use stream"),
        ({"input": []}, "input", "empty"),
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input", "only text"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input", "call_id"),
        ({"input": [{"type": "web_search_call"}]}, "input", "send only"),
        ({"input": "x" * 40000}, "input", "prompt is too long"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice", "client"),
        ({"tools": [FUNCTION], "tool_choice": CUSTOM}, "tool_choice", "not among"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "no"}}}}, "text", "enforced"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_says_what_to_send(scripted, fields, param, advice):
    with pytest.raises(openai.BadRequestError, match=advice) as caught:
        create(scripted, None, **fields)
    assert caught.value.param == param


def test_a_failure_in_a_stream_is_an_error_and_a_failed_response(scripted):
    script = scripted.script(ids("a"), "refuse")
    with pytest.raises(openai.APIError, match="scripted refusal"):
        list(create(scripted, script, stream=True))
    body = scripted.fetch("/v1/responses", {"input": "x", "stream": True, **script}).body
    *_, error, failed = (json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: "))
    assert [EVENT.validate_python(each).type for each in (error, failed)] == ["error", "response.failed"]
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        scripted.client.responses.retrieve(failed["response"]["id"])
