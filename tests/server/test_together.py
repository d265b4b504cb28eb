"""Features drawn at random, under mixed traffic through all three protocols, against a plain engine."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import pytest
import torch

from arc.config.options import option_name
from arc.server.openai.responders import ChatResponder
from arc.testing.harness import distributions, engine_for
from tests.chat.tiny_tokenizer import ids
from tests.server import combinations
from tests.server.combinations import AXES, options_for, refusal
from tests.server.harness import Server, local_service, user

SEEDS = range(*map(int, os.environ.get("TOGETHER_SEEDS", "0:3").split(":")))
LETTERS = "abcdefgh"  # so few that drafts are often right; and each is one token
SCHEMA = {"type": "string", "pattern": f"^[{LETTERS}]{{60}}$"}
UNTHINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CLIENTS, TURNS = 6, 2
TIGHT = 1024  # tokens of cache, for which the clients must compete


class Turn(NamedTuple):
    messages: list
    schema: dict | None
    adapter: str
    text: str
    logprobs: list | None  # only chat has them; the other protocols' answers are greedy


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return combinations.all_models(tmp_path_factory.mktemp("models"))


def chat(body, messages, schema):
    body |= {"messages": messages, "logprobs": True, "temperature": 1}
    if schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    return "/v1/chat/completions", body, lambda reply: reply["choices"][0]["message"]["content"]


def responses(body, messages, schema):
    body |= {"input": messages, "max_output_tokens": body.pop("max_tokens")}
    if schema:
        body["text"] = {"format": {"type": "json_schema", "name": "s", "schema": schema}}
    return "/v1/responses", body, lambda reply: reply["output"][-1]["content"][0]["text"]


def anthropic(body, messages, schema):
    body["messages"] = messages
    if schema:
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    return "/v1/messages", body, lambda reply: reply["content"][-1]["text"]


def converse(server, adapters, seed, number, tight):
    """One client's turns. Before some it sends the same request as a stream, and hangs up."""
    rng, turns = random.Random(f"{seed} {number}"), []
    shared = random.Random(seed).choices(LETTERS, k=rng.choice([0, 70] if tight else [0, 150, 300]))
    messages, adapter = [], rng.choice(["", *adapters])
    lengths = (180, 260) if tight else (8, 60)  # an answer must outgrow its spare page to preempt another
    for turn in range(TURNS):
        words = "".join(shared * (not turn) + rng.choices(LETTERS, k=rng.randint(1, 60)))
        messages = [*messages, *user(words)]
        body = {"model": adapter or "default", "max_tokens": rng.randint(*lengths), "temperature": 0}
        body |= {"seed": number} | UNTHINKING
        body["logit_bias"] = dict.fromkeys(ids(LETTERS), 100) | dict.fromkeys(ids('"'), 50)
        protocol = (chat, responses, anthropic)[(number + turn) % 3]
        schema = SCHEMA if rng.random() < 0.3 else None
        path, body, text_of = protocol(body, messages, schema)
        if rng.random() < 0.3:
            with closing(server.send(path, body | {"stream": True})) as connection:
                if rng.random() < 0.7:
                    connection.getresponse().read(rng.randint(1, 1500))
        answer = server.fetch(path, body)
        assert answer.status == 200, answer.body
        scored = protocol is chat and answer.json["choices"][0]["logprobs"]["content"]
        logprobs = [each["logprob"] for each in scored] if scored else None
        turns.append(Turn(messages, schema, adapter, text_of(answer.json), logprobs))
        messages = [*messages, {"role": "assistant", "content": turns[-1].text}]
    return turns


def prompt_of(service, turn):
    """/tokenize would leave out the schema, which V4 is shown."""
    _, body, _ = chat(dict(UNTHINKING), turn.messages, turn.schema)
    return ChatResponder(service, body).prepare().choices[0].request.prompt


def gaps(plain, prompt, turn):
    """How far each token is from the plain engine's: in its logprob, or else from being the best letter."""
    tokens = ids(turn.text)
    rows = distributions(plain, [prompt + tokens], len(prompt), adapter=turn.adapter)
    chosen = rows[range(len(tokens)), tokens]
    if turn.logprobs:
        return (chosen - torch.tensor(turn.logprobs[: len(tokens)])).abs()  # an end token has no text
    return (rows[:, ids(LETTERS)].amax(1) - chosen)[[letter in LETTERS for letter in turn.text]]


def draw(models, rng):
    """Draws until start-up accepts. Each refusal must name an option or the model."""
    while True:
        family = rng.choice(list(models))
        choices = {axis: rng.choice(list(each)) for axis, each in AXES.items()}
        tight = rng.random() < 0.5
        options = options_for(models[family], choices) | {
            "pa_context_len": TIGHT if tight else 8192,
            "max_step_tokens": rng.choice([128, 512]),
            "max_seqs": 8 if tight else rng.choice([3, 8]),
        }
        if choices["adapters"]:
            options["max_loras"] = rng.choice([1, 2])
        if not (reason := refusal(options)):
            print(family, *filter(None, choices.values()), arguments_of(options)[-8:])
            return models[family], choices, options
        assert "--" in reason or str(models[family].root) in reason, reason


def arguments_of(options):
    pairs = (
        (name, value if name == "lora" else [value]) for name, value in options.items() if name != "model"
    )
    return [word for name, values in pairs for value in values for word in (option_name(name), value)]


@pytest.mark.parametrize("seed", SEEDS)
def test_each_answer_is_that_of_a_plain_engine(models, tmp_path, seed):
    model, choices, options = draw(models, random.Random(seed))
    adapters = list(model.adapters) if choices["adapters"] else []
    with (
        Server(options["model"], *arguments_of(options), logs=tmp_path) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        server.ready()
        tight = options["pa_context_len"] == TIGHT
        clients = [pool.submit(converse, server, adapters, seed, number, tight) for number in range(CLIENTS)]
        turns = [turn for client in clients for turn in client.result()]
        counters = server.wait_idle()["counters"]
    assert bool(counters.get("draft_tokens")) == bool(choices["drafter"])

    service = local_service(model.plain)
    prompts = [prompt_of(service, turn) for turn in turns]
    same = {axis: choices[axis] for axis in ("weights", "cache", "adapters")}
    if "quantize" in options or choices["cache"] == "TurboQuant":  # each rank rounds by its own share
        same["ranks"] = choices["ranks"]
    with closing(engine_for(**options_for(model, same), prefix_cache_n=0)) as plain:
        found = torch.cat([gaps(plain, *each) for each in zip(prompts, turns, strict=True)])
        wrong = torch.cat([gaps(plain, *each) for each in zip(prompts[1:], turns, strict=False)])
    # The CPU's sums follow the batch, and a lossy cache may then round a value the other way.
    error, limit = (found.mean(), 0.005) if choices["cache"] else (found.max(), 2e-3)
    print(f"error {error:.2g}, and {wrong.mean():.2g} with the wrong prompts; {counters}")
    assert error < limit < wrong.mean()


def test_the_manual_s_table_is_what_start_up_accepts(models):
    assert combinations.table(models) in combinations.PAGE.read_text()
