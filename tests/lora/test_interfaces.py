"""A request's `model` picks its adapter, however the request arrives."""

import json
import shutil

import openai
import pytest

from arc import LLM
from arc.testing.adapters import lora_option
from tests.config.support import arc
from tests.server.harness import Server, user

TOKENS = 8


@pytest.fixture(scope="module")
def answers(base, adapters):
    """The Python API's answer to one chat, by model."""
    with LLM(base, lora=adapters, device="cpu", max_seqs=2) as llm:
        texts = {name: llm.chat("hi", model=name, max_tokens=TOKENS).text for name in [*adapters, "default"]}
    assert len(set(texts.values())) == 3
    return texts


def test_every_protocol(base, adapters, answers, tmp_path):
    with Server(base, "--enable-lora", "--lora-modules", *lora_option(adapters), logs=tmp_path) as server:
        client, claude = server.ready().client, server.claude
        assert [model.id for model in client.models.list()] == [str(base), *adapters]
        assert client.models.retrieve("whole").parent == str(base)
        for name, expected in answers.items():
            chat = client.chat.completions.create(model=name, messages=user("hi"), max_tokens=TOKENS)
            response = client.responses.create(model=name, input="hi", max_output_tokens=TOKENS)
            message = claude.messages.create(model=name, messages=user("hi"), max_tokens=TOKENS)
            assert chat.choices[0].message.content == response.output_text == expected
            assert message.content[0].text == expected
            assert chat.model == response.model == message.model == (name if name in adapters else str(base))
        texts = {client.completions.create(model=name, prompt="hi").choices[0].text for name in answers}
        assert len(texts) == 3
        with pytest.raises(openai.NotFoundError, match="with the adapters"):
            client.completions.create(model="hole", prompt="hi")
        assert server.status()["counters"]["lora_loads"] == 2


def test_a_batch_file_resumes_only_on_the_same_adapters(base, adapters, answers, tmp_path):
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    bodies = {name: {"model": name, "messages": user("hi"), "max_tokens": TOKENS} for name in answers}
    lines = (
        {"custom_id": name, "url": "/v1/chat/completions", "body": body} for name, body in bodies.items()
    )
    requests.write_text("\n".join(map(json.dumps, lines)))

    def run(adapters):
        loras = [f"--lora={each}" for each in lora_option(adapters)]
        return arc("run", "-m", base, "--device", "cpu", *loras, "--requests", requests, "--output", results)

    assert run(adapters).exit_code == 0
    assert answers == {
        result["custom_id"]: result["response"]["body"]["choices"][0]["message"]["content"]
        for result in map(json.loads, results.read_text().splitlines())
    }
    assert run(adapters | {"whole": shutil.copytree(adapters["whole"], tmp_path / "moved")}).exit_code == 0
    changed = run(adapters | {"whole": adapters["uneven"]})
    assert changed.exit_code != 0 and "lora:whole" in changed.stderr


def test_a_prompt_is_answered_by_the_one_adapter(base, adapters, answers):
    first, second = (f"--lora={each}" for each in lora_option(adapters))
    command = ("run", "-m", base, "--device", "cpu", "--max-tokens", TOKENS, "hi", first)
    assert arc(*command).stdout.strip() == answers["whole"].strip()
    assert "one adapter" in arc(*command, second).stderr
