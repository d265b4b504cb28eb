"""Checks on published weights, which are too large for CI. docs/testing.md has the commands."""

import gc
import json

import click
from openai import OpenAI
from transformers import AutoTokenizer

from arc.testing.conformance import SAME
from arc.testing.harness import engine_for, requests_for, worst_error

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    "Übersetze ins Englische: Der Zug nach Zürich fährt um 17 Uhr 42 von Gleis 9.",
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Gives the current weather in a city.", "parameters": CITY}


@click.group()
def main():
    pass


@main.command()
@click.argument("model")
def logprobs(model):
    """Compares a batch's logprobs with transformers', in float32: the prompts', and 12 new tokens' each."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, enable_thinking=False)
    requests = requests_for(prompts["input_ids"], score_from=1)
    outputs = engine_for(model, max_step_tokens=128, pa_context_len=1024).generate(requests)
    gc.collect()  # one copy of the weights at a time
    for output in outputs:
        print(repr(tokenizer.decode(output.tokens)))
    error = worst_error(model, requests, outputs)
    positions = sum(len(output.prompt_logprobs) + len(output.tokens) for output in outputs)
    print(f"largest gap over {positions} positions: {error:.1e}")
    assert error < SAME


@main.command()
@click.option("--url", default="http://127.0.0.1:1234")
def chat(url):
    """Has a server's model think, stop thinking, and complete a tool loop without being forced to."""
    client = OpenAI(base_url=f"{url}/v1", api_key="none", timeout=3600)
    model = client.models.list().data[0].id

    def ask(messages, **fields):
        completion = client.chat.completions.create(
            model=model, messages=messages, temperature=0, max_tokens=800, **fields
        )
        print(completion.choices[0].message.model_dump(exclude_none=True), flush=True)
        return completion.choices[0].message

    plain = {"reasoning_effort": "none"}
    question = [{"role": "user", "content": "What is 17 + 25? Answer briefly."}]
    thought, direct = ask(question), ask(question, **plain)
    assert thought.reasoning_content and "42" in thought.content
    assert not getattr(direct, "reasoning_content", None) and "42" in direct.content

    messages = [{"role": "user", "content": "What is the weather in Paris right now?"}]
    tools = [{"type": "function", "function": WEATHER}]
    asked = ask(messages, tools=tools, **plain)
    [call] = asked.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23, "sky": "clear"}'}
    answer = ask([*messages, asked, result], tools=tools, **plain)
    assert not answer.tool_calls and "23" in answer.content


if __name__ == "__main__":
    main()
