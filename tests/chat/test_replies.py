"""Replies from the real engine: under an output matrix of zeros, bias puts distinct tokens in order."""

import json

import pytest

from arc.chat.format import Conversation
from arc.frontend.events import fold
from arc.frontend.frontend import Frontend, load_codec
from arc.frontend.generation import InProcessClient
from arc.frontend.request import ChatRequest, Settings
from arc.testing import checkpoints, harness
from tests.chat import tiny_tokenizer

HEAD, TAIL = '{"name":"f","arguments":{"a":"x', 'y"}}'
WORDS = ["Done.", "user", "Hm.", "</th", "ink>", HEAD, TAIL]
CALL = ["<tool_call>", HEAD, "\n", TAIL, "</tool_call>"]
MADE = [("f", '{"a":"x\\ny"}')]
TEMPLATE = "{{ messages[-1].content }}{# <tool_call> #}{% if think %}<think>\n{% endif %}"


@pytest.fixture(scope="module")
def reply(tmp_path_factory):
    folder = checkpoints.write(
        tmp_path_factory.mktemp("chosen"), "llama", edit=lambda model: model.lm_head.weight.zero_()
    )
    definition = json.loads(tiny_tokenizer.TOKENIZER.to_str())
    first = tiny_tokenizer.TOKENIZER.get_vocab_size()
    definition["model"]["vocab"] |= {token["content"]: token["id"] for token in definition["added_tokens"]}
    definition["model"]["vocab"] |= {word: first + at for at, word in enumerate(WORDS)}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "mine.jinja").write_text(TEMPLATE)
    options = {"chat_template": str(folder / "mine.jinja"), "default_chat_template_kwargs": {"think": True}}
    client = InProcessClient(harness.engine_for(folder, **options))
    frontend = Frontend(client.engine.config, load_codec(client.engine.config), client.engine.limits)
    client.use_tokenizer(frontend.codec.tokenizer)

    def write(pieces, options=(), **fields):
        tokens = [frontend.codec.tokenizer.pieces.index(piece.encode()) for piece in [*pieces, "<|im_end|>"]]
        bias = {token: 100 - at / 8 for at, token in enumerate(tokens)}
        settings = Settings(
            logit_bias=bias,
            sampling={"temperature": 0, "frequency_penalty": 2},
            **{"max_tokens": 20} | fields,
        )
        messages, tools = [{"role": "user", "content": "Hi"}], [{"function": {"name": "f"}}]
        request = ChatRequest(
            conversation=Conversation(messages=messages, tools=tools, options=dict(options)),
            settings=settings,
        )
        whole, streamed, events = frontend.prepare(request), frontend.prepare(request), []
        whole.start(client)
        streamed.start(client)
        while not (whole.over and streamed.over):
            client.step()
            events += streamed.take().get(0, [])
        (answer,) = whole.completions()
        assert (fold(events).parts, fold(events).finish_reason) == (answer.parts, answer.finish_reason)
        calls = [(call.name, call.arguments) for call in answer.calls]
        return answer.reasoning, answer.text, calls, answer.finish_reason

    yield write
    client.close()


def test_a_stop_string_that_is_a_special_token(reply):
    pieces, plain = ["Done.", "<|im_start|>", "user"], {"think": False}
    assert reply(pieces, plain) == ("", "Done.user", [], "stop")
    assert reply(pieces, plain, stop=["<|im_start|>"]) == ("", "Done.", [], "stop")


def test_a_llama_checkpoints_thought_ends_at_its_token_and_not_at_a_quotation_of_it(reply):
    assert reply(["Hm.", "</think>", "Done."]) == ("Hm.", "Done.", [], "stop")
    assert reply(["</th", "ink>", "Hm.", "</think>", "Done."], stop="Done!") == (
        "</think>Hm.",
        "Done.",
        [],
        "stop",
    )


def test_a_call_counts_only_if_its_thought_never_closes(reply):
    assert reply(["Hm.", *CALL]) == ("Hm.", "", MADE, "tool_calls")
    assert reply([*CALL, "</think>", "Done."]) == ("".join(CALL), "Done.", [], "stop")
    assert reply(CALL, max_tokens=len(CALL)) == ("".join(CALL), "", [], "length")


def test_a_call_that_ends_inside_a_string_is_not_offered_as_finished(reply):
    assert reply(["</think>", "<tool_call>", HEAD]) == ("", "", [("f", '{"a":"x')], "stop")
