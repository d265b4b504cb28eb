"""Requests whose meaning depends on the checkpoint's template or generation config."""

import json
from dataclasses import replace

import pytest
from structlog.testing import capture_logs

from arc.frontend.notices import warn_once
from arc.server.openai.responders import ChatResponder, TextResponder
from tests.chat.tiny_tokenizer import ids
from tests.server.harness import local_service, model_folder, user

TURNS = "{% for message in messages %}{{ message.content }}{% endfor %}"


def service_with(folder, template):
    (model_folder(folder) / "chat_template.jinja").write_text(template)
    return local_service(folder)


def request_of(responder):
    return responder.prepare().choices[0].request


@pytest.mark.parametrize("effort", ["none", "high"])
def test_an_effort_that_the_template_cannot_honour_is_accepted_and_logged_once(tmp_path, effort):
    service = service_with(tmp_path, TURNS + "<think>")
    warn_once.cache_clear()
    with capture_logs() as lines:
        plain, *asked = (
            request_of(ChatResponder(service, {"messages": user("x"), "reasoning_effort": each})).prompt
            for each in (None, effort, effort)
        )
    assert asked == [plain, plain]
    assert ["no effect" in line["event"] for line in lines] == [True]


@pytest.mark.parametrize("stated, completion, chat", [(5, 5, 5), (40, 16, 40)])
def test_the_default_limit_obeys_the_generation_config(tmp_path, stated, completion, chat):
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": stated}))
    service = local_service(model_folder(tmp_path))
    assert request_of(TextResponder(service, {"prompt": "x"})).max_tokens == completion
    assert request_of(ChatResponder(service, {"messages": user("x")})).max_tokens == chat
    assert request_of(TextResponder(service, {"prompt": "x", "max_tokens": 50})).max_tokens == 50


@pytest.mark.parametrize(
    "tags, expected",
    [(("<think>ok", "</think>"), (5 + 3, *ids("<think></think>"))), (("[THINK]", "[/THINK]"), None)],
    ids=["a token and a word", "plain text"],
)
def test_a_budget_needs_tags_that_start_with_tokens(tmp_path, tags, expected):
    service = service_with(tmp_path, TURNS)
    codec = service.frontend.codec
    service.frontend.codec = replace(codec, format=replace(codec.format, reasoning_tags=tags))
    body = {"messages": user("x"), "thinking_token_budget": 5}
    assert request_of(ChatResponder(service, body)).thinking == expected
