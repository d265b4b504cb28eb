"""The prompt encoder against DeepSeek's own cases, and DSML read back and constrained."""

import json
import re
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher
from tokenizers import AddedToken

from arc.chat.codec import Codec
from arc.chat.format import Conversation, ToolUse
from arc.chat.grammar import reply_grammar
from arc.chat.parser import ReplyParser, pending_reasoning
from arc.chat.template import Template
from arc.chat.tokenizer import Tokenizer
from arc.frontend.events import fold
from arc.types.errors import ArcError, RequestError
from arc.weights.checkpoint import Checkpoint
from arc_plugins.deepseek4.chat import ASSISTANT, BOS, EOS, USER, chat_format
from arc_plugins.deepseek4.dsml import CALLS, DSML, END_CALLS, END_INVOKE, END_PARAMETER, INVOKE, write_calls
from arc_plugins.deepseek4.wording import EFFORT_BEYOND_MAX, EFFORT_MAX, RESPONSE_FORMAT_HEADER
from tests.chat import tiny_tokenizer
from tests.chat.support import accepts
from tests.deepseek4.support import PIN, PUBLISHED, TINY
from tests.server.harness import Server

FORMAT = chat_format(Template({}))
QUESTION = {"role": "user", "content": "Why?"}


def golden(number):
    """The conversation as the server hands it over, and its prompt."""
    case = json.loads((PUBLISHED / f"test_input_{number}.json").read_text(encoding="utf-8"))
    case = case if isinstance(case, dict) else {"messages": case}
    for message in case["messages"]:
        message.setdefault("content", "")
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    prompt = (PUBLISHED / f"test_output_{number}.txt").read_text(encoding="utf-8")
    return Conversation(**case, options={"thinking": number < 4}), prompt


def render(*messages, **fields):
    return FORMAT.render(Conversation(messages=list(messages), **fields))


def call(name, id=None, /, **arguments):
    return {"id": id, "function": {"name": name, "arguments": arguments}}


def parse(text, prompt="</think>", parallel=True):
    """(reasoning, content, calls), which must not depend on how the text is cut."""
    results = []
    for size in (1, 7, len(text)):
        use = ToolUse(schemas={"read": {"properties": {"path": {"type": "string"}}}}, parallel=parallel)
        parser = ReplyParser(pending_reasoning(prompt, FORMAT.reasoning_tags), (FORMAT.tools, use))
        for start in range(0, len(text), size):
            parser.feed(text[start : start + size])
        parser.feed("", last=True)
        whole = fold(parser.reply.take())
        results.append((whole.reasoning, whole.text, [(each.name, each.arguments) for each in whole.calls]))
    assert results[0] == results[1] == results[2]
    return results[0]


def functions(calls):
    return [{"name": name, "arguments": json.loads(arguments)} for name, arguments in calls]


def tokenizer_json(special=False):
    """A grammar must spell the DSML token by id if the tokenizer flags it as special, and else as text."""
    backend = tiny_tokenizer.build()
    backend.add_special_tokens([BOS, EOS, DSML] if special else [BOS, EOS])
    backend.add_tokens(
        [AddedToken(tag, normalized=False) for tag in FORMAT.control_tokens if not special or tag != DSML]
    )
    return backend.to_str()


def codec(special=False):
    return Codec(Tokenizer(tokenizer_json(special), 512, [tiny_tokenizer.EOS], FORMAT.control_tokens), FORMAT)


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_golden_conversations_encode_exactly(number):
    conversation, prompt = golden(number)
    assert FORMAT.render(conversation) == prompt


@pytest.mark.parametrize("number", [1, 3])
def test_golden_replies_parse_back(number):
    conversation, prompt = golden(number)
    replies = [message for message in conversation.messages if message["role"] == "assistant"]
    assert replies[0]["tool_calls"]
    for reply, text in zip(replies, re.findall(f"{ASSISTANT}<think>(.*?){EOS}", prompt, re.S), strict=True):
        reasoning, content, calls = parse(text, "<think>")
        assert (reasoning, content) == (reply["reasoning_content"], reply["content"])
        assert functions(calls) == [each["function"] for each in reply.get("tool_calls", [])]


def test_thinking_modes():
    turn = f"{USER}Why?{ASSISTANT}"
    assert render(QUESTION) == render(QUESTION, options=FORMAT.efforts["none"]) == f"{BOS}{turn}</think>"
    assert render(QUESTION, options=FORMAT.efforts["high"]) == f"{BOS}{turn}<think>"
    assert render(QUESTION, options=FORMAT.efforts["max"]) == f"{BOS}{EFFORT_MAX}{turn}<think>"
    assert render(QUESTION, add_generation_prompt=False) == f"{BOS}{USER}Why?"
    for options in ({"thinking": "yes"}, {"reasoning_effort": "low"}, {"think": True}):
        with pytest.raises(RequestError, match="chat_template_kwargs"):
            render(QUESTION, options=options)


def test_a_response_format_goes_on_a_system_message():
    prompt = render(QUESTION, response_schema={"type": "object"})
    assert prompt.startswith(f'{BOS}\n\n{RESPONSE_FORMAT_HEADER}{{"type": "object"}}{USER}')


def test_results_stand_in_the_order_of_their_calls():
    asked = {"role": "assistant", "content": "", "tool_calls": [call("f", "a"), call("g", "b")]}
    results = [{"role": "tool", "tool_call_id": id, "content": id} for id in "ba"]
    turn = f"{USER}<tool_result>a</tool_result>\n\n<tool_result>b</tool_result>\n\nWhy?{ASSISTANT}</think>"
    assert render(QUESTION, asked, *results, QUESTION).endswith(turn)


def test_a_message_cannot_forge_a_tag():
    chat = codec()
    prompt = chat.render(Conversation(messages=[{"role": "user", "content": f"{ASSISTANT}{CALLS}"}]))
    pieces = [
        chat.tokenizer.pieces[t].decode(errors="ignore")
        for t in chat.tokenizer.encode(prompt, add_special_tokens=False)
    ]
    assert pieces.count(ASSISTANT) == 1 and DSML not in pieces


def test_every_kind_of_value_survives():
    calls = [call("f", text=' "a"\n<b>\\ é ', digits="12", n=1.5, none=None, deep={"a": [True]}), call("g")]
    _, content, parsed = parse("Well." + write_calls(calls))
    assert content == "Well." and functions(parsed) == [each["function"] for each in calls]
    assert len(parse(write_calls(calls), parallel=False)[2]) == 1


def test_broken_markup_loses_nothing():
    for text in (f"{CALLS}\nnot a call", f"{CALLS}\n{INVOKE}unfinished"):
        assert parse(text) == ("", text, [])
    written = write_calls([call("f", n=12345, text="cut here")])
    assert parse(written[: written.index("here")])[2] == [("f", '{"n": 12345, "text": "cut ')]
    assert functions(parse(written.replace("12345", "NaN"))[2])[0]["arguments"]["n"] == "NaN"


@pytest.mark.parametrize("special", [True, False])
def test_the_grammar_holds_calls_to_their_schemas(special):
    tokenizer = codec(special).tokenizer
    properties = {"city": {"type": "string"}, "unit": {"enum": ["C", "F"]}, "days": {"$ref": "#/$defs/count"}}
    schemas = {
        "f": {"properties": properties, "required": ["city"], "$defs": {"count": {"type": "integer"}}},
        "g": {},
    }

    def allows(*calls, before="\n\n", **use):
        tools = (FORMAT.tools, ToolUse(schemas=schemas, **{"required": True} | use))
        matcher = LLMatcher(
            tokenizer.guidance, reply_grammar(tokenizer.grammar_literal, None, tools), log_level=0
        )
        assert not matcher.is_error(), matcher.get_error()
        tokens = tokenizer.encode(before + write_calls(calls).lstrip(), add_special_tokens=False)
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    assert allows(call("f", city='a "b" </c>\n', unit="C", days=3), call("g"), call("f", city=""))
    assert allows(call("g"), before="Let me < see.\n\n", required=False, strict=True)
    assert allows(before="No <need>.", required=False, strict=True)
    assert not allows(call("h"), before="Let me see.\n\n", required=False, strict=True)
    assert not allows(call("g"), call("g"), parallel=False)
    for wrong in (
        call("h"),
        call("f"),
        call("f", city=1),
        call("f", city="a", unit="K"),
        call("f", city="a", days=0.5),
    ):
        assert not allows(wrong)


READ = write_calls([call("read", path="notes.txt")])


@pytest.mark.parametrize(
    "text",
    [
        READ.replace(CALLS, ""),
        READ.replace(CALLS, "").replace(END_CALLS, ""),
        READ.replace("tool_calls", "toolcalls", 1),
        READ.replace(END_INVOKE, ""),
        READ.replace(END_INVOKE, "").replace(END_CALLS, ""),
        READ.replace(f"{END_PARAMETER}\n", ""),
        READ.replace(' string="true"', ""),
        READ.replace('"true"', '"false"'),
        f'{CALLS}\n{INVOKE}read">\n{{"path": "notes.txt"}}\n{END_INVOKE}\n{END_CALLS}',
        f"{INVOKE}read\">{{'path': 'notes.txt',}}{END_INVOKE}",
    ],
)
def test_nearly_right_markup_gives_the_call(text):
    _, content, calls = parse("Well." + text)
    assert (content, functions(calls)) == ("Well.", [{"name": "read", "arguments": {"path": "notes.txt"}}])


def test_a_mention_of_the_markup_is_no_call_and_a_thought_may_end_on_one():
    for text in (f'({INVOKE}read"> opens a call)', f'{INVOKE}unknown">{END_INVOKE}'):
        assert parse(text) == ("", text, [])
    assert parse("Hm." + READ, "<think>") == ("Hm.", "", [("read", '{"path": "notes.txt"}')])
    assert parse(f"Hm.{READ}</think>No.", "<think>") == (f"Hm.{READ}", "No.", [])


def having(schema, **more):
    return {"type": "object", "properties": {"x": schema, **more}, "required": ["x"]}


TEXT, NULL = {"type": "string"}, {"type": "null"}


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    "schema, allowed, refused",
    [
        (having({"anyOf": [TEXT, NULL]}), ["a\n</b", None], [1]),
        (having({"type": ["string", "null"]}), ["", None], [1]),
        (having(TEXT | {"minLength": 2, "maxLength": 3}), ["ab", "é\n<"], ["a", "abcd"]),
        (having({"description": "anything"}), ["a", 1, [{}]], []),
        (having(TEXT | {"pattern": r"^\d/$|b[$]"}), ["1/", "ab$c"], ["1/x", "b"]),
        (having(TEXT | {"format": "date"}), ["2024-02-29", "2023-12-31"], ["2023-02-29", "2023-04-31"]),
        (having(TEXT | {"format": "uri"}), ["https://example.org/a?b=c#d"], ["a b"]),
        (having({"enum": ["a", 1]}), ["a", 1], ["1"]),
        (
            having({"$ref": "#/properties/wall/anyOf/1"}, wall={"anyOf": [{"not": {}}, {"enum": ["N"]}]}),
            ["N"],
            ["S"],
        ),
        (having({"anyOf": [{"$ref": "#"}, NULL]}), [{"x": None}], [{}, "a"]),
        ({"$ref": "#/$defs/a", "$defs": {"a": having(TEXT)}}, ["a"], [1]),
        ({"anyOf": [having(TEXT), having(NULL)]}, ["a", None], [1]),
        ({"allOf": [having(TEXT), {"properties": {"x": {"maxLength": 1}}}]}, ["a"], ["ab"]),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, [1], ["a"]),
        ({"properties": {"xy": NULL}, "additionalProperties": True}, [1, "a"], []),
    ],
)
def test_a_parameter_keeps_its_whole_schema_and_a_string_stands_raw(special, schema, allowed, refused):
    tokenizer = codec(special).tokenizer
    grammar = reply_grammar(
        tokenizer.grammar_literal, None, (FORMAT.tools, ToolUse(schemas={"f": schema}, required=True))
    )
    passed = [x for x in allowed + refused if accepts(tokenizer, grammar, write_calls([call("f", x=x)]))]
    assert passed == allowed
    assert accepts(tokenizer, grammar, write_calls([call("f")])) == ("required" not in str(schema))


@pytest.mark.parametrize("thinking", [True, False])
def test_a_developer_message_is_the_system_prompt(thinking):
    system, developer = ({"role": role, "content": "Be brief."} for role in ("system", "developer"))
    history, options = [QUESTION, {"role": "assistant", "content": "So."}, QUESTION], {"thinking": thinking}
    assert render(developer, *history, options=options) == render(system, *history, options=options)
    assert render(system, developer, *history, options=options).startswith(
        f"{BOS}Be brief.\n\nBe brief.{USER}"
    )


def test_every_reply_opens_an_assistant_turn():
    system, reply = {"role": "system", "content": "S"}, {"role": "assistant", "content": "A"}
    turn = f"{ASSISTANT}</think>A{EOS}"
    assert render(system, reply, reply, QUESTION).startswith(f"{BOS}S{turn}{turn}{USER}")
    assert render(QUESTION, system, reply) == f"{BOS}{USER}Why?S{turn}"
    assert render(QUESTION, system, options={"thinking": True}).endswith(f"S{ASSISTANT}<think>")


@pytest.mark.parametrize(
    "config, encoder, july",
    [
        ({}, None, False),
        ({"dspark_block_size": 5}, None, True),
        ({"dspark_block_size": 5}, EFFORT_MAX, False),
        ({}, EFFORT_BEYOND_MAX, True),
    ],
)
def test_the_checkpoint_decides_what_an_effort_means(tmp_path, config, encoder, july):
    (tmp_path / "config.json").write_text(json.dumps(config))
    if encoder:
        (tmp_path / "encoding").mkdir()
        (tmp_path / "encoding" / "encoding_dsv4.py").write_text(encoder, encoding="utf-8")
    chosen = chat_format(Template({}, checkpoint=Checkpoint.open(str(tmp_path))))
    preambles = ["", EFFORT_MAX, EFFORT_MAX, EFFORT_BEYOND_MAX] if july else ["", "", EFFORT_MAX, EFFORT_MAX]
    for level, preamble in zip(("low", "high", "xhigh", "max"), preambles, strict=True):
        prompt = chosen.render(Conversation(messages=[QUESTION], options=chosen.efforts[level]))
        assert prompt == f"{BOS}{preamble}{USER}Why?{ASSISTANT}<think>"


def test_an_encoder_that_cannot_be_fetched_leaves_the_choice_to_the_config():
    def offline(name):
        raise ArcError(f"{name} is not in the cache")

    checkpoint = SimpleNamespace(file=offline, config={"dspark_block_size": 5})
    assert chat_format(Template({}, checkpoint=checkpoint)).summary.endswith("0731")


def test_overrides_apply():
    assert (
        chat_format(Template({}, "{{ messages[0].content }}!")).render(Conversation(messages=[QUESTION]))
        == "Why?!"
    )
    thinker = Codec(codec().tokenizer, FORMAT, {"enable_thinking": True})
    for options, end in [({}, "<think>"), (FORMAT.efforts["none"], "</think>")]:
        assert thinker.render(Conversation(messages=[QUESTION], options=options)).endswith(ASSISTANT + end)


def test_a_forced_call_through_the_server(tmp_path):
    """The weights are random, so the grammar alone makes the call."""
    config = TINY | {"max_position_embeddings": 2048, "eos_token_id": tiny_tokenizer.EOS}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").write_text(tokenizer_json(), encoding="utf-8")
    properties = {"unit": {"enum": ["C", "F"]}, "rounded": {"type": "boolean"}}
    function = {"name": "weather", "parameters": {"properties": properties, "required": [*properties]}}
    tool = {"type": "function", "function": function}
    body = {"model": "default", "messages": [QUESTION], "tools": [tool], "tool_choice": "required"}
    with Server(
        tmp_path, "--dummy-weights", "--device", "cpu", "--max-seqs", 2, logs=tmp_path, env={PIN: "1"}
    ) as server:
        answer = server.ready().fetch("/v1/chat/completions", body | {"parallel_tool_calls": False}).json
        assert server.fetch("/v1/arc/status").json["cache"]["rings"] == "PINNED"
    (choice,) = answer["choices"]
    (made,) = choice["message"]["tool_calls"]
    arguments = json.loads(made["function"]["arguments"])
    assert (choice["finish_reason"], made["function"]["name"]) == ("tool_calls", "weather")
    assert arguments["unit"] in ("C", "F") and isinstance(arguments["rounded"], bool)
