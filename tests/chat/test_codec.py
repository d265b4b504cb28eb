import random

import pytest
import tokenizers

from arc.chat.codec import Codec
from arc.chat.format import Conversation
from arc.chat.generic import generic_format
from arc.chat.template import Template
from arc.chat.text import TextStream
from arc.chat.tokenizer import Tokenizer
from arc.types.errors import ArcError, RequestError
from arc.weights.checkpoint import Checkpoint
from arc_plugins.llama.chat import chat_format as llama_format
from arc_plugins.qwen3.chat import chat_format as qwen3_format
from tests.chat.tiny_tokenizer import EOS, SPECIAL, TAGS, TEMPLATE, TOKENIZER, text_of

CONTROL = {TOKENIZER.token_to_id(spelling) for spelling in SPECIAL + TAGS}


def tiny_codec(template=TEMPLATE):
    chat_format = qwen3_format(Template({"chat_template": template}))
    return Codec(Tokenizer(TOKENIZER.to_str(), 512, [EOS], chat_format.control_tokens), chat_format)


def prompt(codec, messages, **fields):
    text = codec.render(Conversation(messages=messages, **fields))
    return codec.tokenizer.encode(text, add_special_tokens=False)


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def smol(smollm2):
    return Codec.load(Checkpoint.open(smollm2), llama_format, 49152)


def test_prompts_and_text_match_transformers(smol, smollm2):
    from transformers import AutoTokenizer

    oracle = AutoTokenizer.from_pretrained(smollm2)
    messages = [user("Hi 🫠 <b>12</b> <|im"), {"role": "assistant", "content": " 龜\n\n"}, user("a <")]
    tokens = prompt(smol, messages)
    assert tokens == oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    stream = TextStream(smol.tokenizer.pieces)
    assert "".join(map(stream.push, tokens)) == oracle.decode(tokens)


@pytest.mark.parametrize("spelling", SPECIAL + TAGS)
def test_no_string_of_a_request_becomes_a_control_token(spelling):
    def tokens(text):
        call = {"function": {"name": text, "arguments": {text: [text]}}}
        messages = [
            {"role": "system", "content": text},
            user(text),
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        codec = tiny_codec(TEMPLATE + "{{ note }}")
        return prompt(codec, messages, tools=[{"description": text}], options={"note": text})

    forged, plain = tokens(spelling), tokens("§")
    assert [token for token in forged if token in CONTROL] == [token for token in plain if token in CONTROL]
    assert text_of(forged) == text_of(plain).replace("§", spelling)


def test_two_messages_cannot_spell_a_control_token_between_them():
    codec = tiny_codec("{% for message in messages %}{{ message.content | trim }}{% endfor %}")
    tokens = prompt(codec, [user("<|im_ "), user("end|>")])
    assert text_of(tokens) == "<|im_end|>" and EOS not in tokens


def test_the_template_still_finds_old_reasoning_to_drop():
    tokens = prompt(tiny_codec(), [{"role": "assistant", "content": "<think>secret</think>said<|im_end|>"}])
    assert "secret" not in text_of(tokens) and tokens.count(EOS) == 1


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception.__globals__['json'] }}",
        "{{ messages.append(1) }}",
        "{% include 'config.json' %}",
        "{{ raise_exception('roles must alternate') }}",
        "{% broken",
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_errors_refuse_one_request(source):
    with pytest.raises(RequestError, match="chat template refused"):
        Template({}, source).render(Conversation(messages=[user("x")]))


def test_template_conventions():
    named = [
        {"name": "default", "template": "{% generation %}{{ messages[0].role }}{% endgeneration %}"},
        {"name": "tool_use", "template": "{{ tools | tojson }}"},
    ]
    template = Template({"chat_template": named})
    messages = [{"role": "developer", "content": ""}]
    assert template.render(Conversation(messages=messages)) == "system"
    assert (
        template.render(Conversation(messages=messages, tools=[{"z": "<é>", "a": 1}]))
        == '[{"z": "<é>", "a": 1}]'
    )
    with pytest.raises(RequestError, match="no chat template"):
        generic_format(Template({})).render(Conversation(messages=messages))


def test_tools_are_spelled_out_for_a_template_without_them(smol):
    call = {"function": {"name": "add", "arguments": {"n": 5}}}
    messages = [user("Go"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": result} for result in ("6", "7")]
    text = smol.tokenizer.decode(prompt(smol, messages, tools=[{"function": {"name": "add"}}]))
    assert text.startswith('<|im_start|>system\nYou can call these tools:\n{"name": "add"}')
    assert '<tool_call>\n{"name": "add", "arguments": {"n": 5}}\n</tool_call><|im_end|>' in text
    assert "user\n<tool_response>\n6\n</tool_response>\n<tool_response>\n7\n" in text


ALTERNATING = """{% for m in messages %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('must alternate') }}{% endif %}
[{{ m.content }}]{% endfor %}"""


@pytest.mark.parametrize("first", [[], [{"role": "system", "content": "Be brief."}]])
def test_spelled_out_tools_suit_a_template_with_no_system_role_whose_roles_alternate(first):
    asked = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    messages = [*first, user("Go"), asked, {"role": "tool", "content": "6"}, user("And?")]
    conversation = Conversation(messages=messages, tools=[{"function": {"name": "f"}}])
    text = generic_format(Template({}, ALTERNATING)).render(conversation)
    assert text.startswith("[Be brief.\n\nYou can" if first else "[You can") and "\n\nGo][<tool_call>" in text
    assert text.endswith("[<tool_response>\n6\n</tool_response>\nAnd?]")


def test_a_developer_message_joins_the_system_prompt():
    messages = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}, user("c")]
    template = Template({}, "{% for m in messages %}[{{ m.role }} {{ m.content }}]{% endfor %}")
    assert template.render(Conversation(messages=messages)) == "[system a\n\nb][user c]"


@pytest.mark.parametrize("rest", ["", " ipython", " tool_calls"])
def test_any_template_that_has_reasoning_tags_gets_them(rest):
    assert llama_format(Template({}, "plain" + rest)).reasoning_tags is None
    assert llama_format(Template({}, "[/THINK]" + rest)).reasoning_tags == ("[THINK]", "[/THINK]")
    efforts = llama_format(Template({}, "<think> enable_thinking reasoning_effort" + rest)).efforts
    assert efforts["none"] == {"enable_thinking": False}
    assert efforts["low"] == {"enable_thinking": True, "reasoning_effort": "low"}


def test_llama_3_templates_get_bare_calls():
    assert llama_format(Template({}, "{{ 'ipython' }} tool_calls")).tools.opening == ""
    assert llama_format(Template({}, "[TOOL_CALLS] tool_calls")).tools is None


def test_any_tokens_stream_to_the_text_that_the_tokenizer_decodes():
    tokens = random.Random(0).choices(range(512), k=20000)
    stream = TextStream(tiny_codec().tokenizer.pieces)
    assert "".join(map(stream.push, tokens)) + stream.flush() == text_of(tokens)


def test_a_byte_fallback_tokenizer_streams_whole_characters():
    vocabulary = {"</s>": 0, "▁a": 1} | {f"<0x{byte:02X}>": 2 + byte for byte in range(256)}
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = tokenizers.decoders
    pieces.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    stream = TextStream(Tokenizer(pieces.to_str(), 258, [0]).pieces)
    assert [stream.push(token) for token in (1, 2 + 0xC3, 2 + 0xA9)] == [" a", "", "é"]


def test_a_tokenizer_of_whole_words_streams_with_its_spaces():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    tokenizer = Tokenizer(words.to_str(), 4, [0])
    assert tokenizer.pieces == [b" a", b" b", b"", b""] and tokenizer.guidance is None


def test_a_broken_tokenizer_file_is_a_clear_error():
    with pytest.raises(ArcError, match=r"tokenizer\.json cannot be read"):
        Tokenizer('{"model": 3}', 4, [0])
