"""The frontend's events, and a second protocol built on nothing else."""

import asyncio
import json

import pytest
from aiohttp.test_utils import TestClient, TestServer

from arc.chat.format import Conversation
from arc.chat.reader import CallArguments, CallStart, Reasoning, Text
from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.frontend.events import Call, Finish, Logprobs, Tokens, Usage, fold
from arc.frontend.frontend import Frontend, load_codec
from arc.frontend.generation import InProcessClient
from arc.frontend.request import ChatRequest, PromptRequest, Settings
from arc.server import registry
from arc.server.app import App
from arc.server.protocol import ApiProtocol, Responder, ServerEvent
from arc.server.settings import ServerSettings
from tests.chat.tiny_tokenizer import EOS, ids
from tests.server.harness import model_folder, user
from tests.server.scripted import ScriptedEngine

CALL = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
REPLY = [*ids(f"<think>hm</think>first{CALL}second{CALL}"), EOS]


@pytest.fixture
def client(tmp_path):
    config = resolve(
        EngineOptions(model_id=str(model_folder(tmp_path)), device="cpu", dummy_weights=True), {}
    )
    client = InProcessClient(ScriptedEngine(config))
    client.frontend = Frontend(config, load_codec(config), client.engine.limits)
    return client


def start(client, steps, **settings):
    (client.engine.folder / "script").write_text(json.dumps(steps))
    conversation = Conversation(messages=user("x"), tools=[{"type": "function", "function": {"name": "f"}}])
    request = ChatRequest(conversation=conversation, settings=Settings(cache_salt="script", **settings))
    generation = client.frontend.prepare(request)
    generation.start(client)
    return generation


def test_events_come_in_the_order_that_the_model_wrote(client):
    generation = start(client, [REPLY], logprobs=0)
    client.step()
    events = generation.take()[0]
    kinds = [type(event) for event in events]
    assert [kind for kind in kinds if kind is not CallArguments] == [
        *(Reasoning, Text, CallStart, Text, CallStart),
        *(Tokens, Logprobs, Finish, Usage),
    ]
    assert kinds[2:4] == [CallStart, CallArguments]
    assert events[-2] == Finish("tool_calls") and events[-1].completion_tokens == len(REPLY)
    assert generation.over and generation.take() == {}


def test_a_stream_folds_into_the_whole_reply(client):
    streamed, events = start(client, [[token] for token in REPLY], logprobs=1), []
    while not streamed.over:
        client.step()
        events += streamed.take()[0]
    whole = start(client, [REPLY], logprobs=1)
    client.step()
    assert sum(isinstance(event, Text) for event in events) > 2
    assert [fold(events)] == whole.completions()
    first, second = (Call(index, "f", '{"a": 1}') for index in range(2))
    assert fold(events).parts == [Reasoning("hm"), Text("first"), first, Text("second"), second]


def test_a_stop_string_cancels_the_engines_request(client):
    generation = start(client, [ids("ab"), ids("cd")], stop="b")
    client.step()
    assert generation.completions()[0].text == "a" and client.engine.idle


def test_one_choice_that_fails_ends_the_others(client):
    generation = start(client, ["wait"] * 9, n=2)
    request, _, made = client.engine.live[key := next(iter(client.engine.live))]
    client.engine.live[key] = request, iter(["refuse"]), made
    client.step()
    assert generation.over and "scripted refusal" in str(generation.error) and client.engine.idle


class Shout(Responder):
    id, stream, may_be_constrained = "shout", True, False

    def __init__(self, service, body):
        self.frontend, self.prompt = service.frontend, body.decode()

    def prepare(self):
        return self.frontend.prepare(PromptRequest(prompts=[self.prompt], settings=Settings(max_tokens=2)))

    def whole(self, completions):
        return {"said": completions[0].text.upper()}

    def chunks(self, events):
        return [ServerEvent(fold(each).text.upper(), "said") for each in events.values()]

    def last_chunks(self, error):
        return [ServerEvent(None, "end")]


def test_a_registered_protocol_has_its_own_events_errors_and_key(client, monkeypatch):
    protocol = ApiProtocol(
        responders={"/shout": Shout},
        queries={},
        listings={},
        error_body=lambda error: {"oops": str(error)},
        read_key=lambda headers: headers.get("x-key"),
        key_header="x-key: KEY",
    )
    for module in ("arc.server.registry", "arc.server.app"):
        monkeypatch.setattr(f"{module}.PROTOCOLS", [*registry.PROTOCOLS[:1], protocol])
    assert registry.find_responder("/shout") is Shout

    def submit_and_finish(requests, listener):
        InProcessClient.submit(client, requests, listener)
        while not client.engine.idle:
            client.step()

    client.submit, client.status = submit_and_finish, client.engine.status

    async def talk():
        app = App(ServerSettings(api_key="k"), client)
        app.open(client.frontend)
        async with TestClient(TestServer(app.application())) as http:
            reply = await http.post("/shout", data="x", headers={"x-key": "k"})
            assert await reply.text() == 'event: said\ndata: "AA"\n\nevent: end\ndata: null\n\n'
            reply = await http.post("/shout", data="x", headers={"Authorization": "Bearer k"})
            assert (reply.status, await reply.json()) == (401, {"oops": "send the API key as 'x-key: KEY'"})
            reply = await http.post("/v1/completions", data="x", headers={"x-key": "k"})
            assert (await reply.json())["error"]["code"] == "invalid_api_key"
        app.close()

    asyncio.run(talk())
