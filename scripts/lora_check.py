"""Trains a LoRA adapter with peft on the CPU, and checks that `arc serve` answers with it as peft does.

The adapter learns to open and close its answers like a sailor. It is saved in FOLDER. The exit status is 1
unless, on an unseen question, the adapter changes the answer, and Arc gives peft's with it and without it.
"""

import json
import random
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import click
import openai
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

CAPITALS = {
    "Spain": "Madrid",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Egypt": "Cairo",
    "Canada": "Ottawa",
    "Greece": "Athens",
}
UNSEEN_COUNTRY, MAX_TOKENS = "France", 24


def question(country: str) -> Any:
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def prompt_for(tokenizer: Any, country: str) -> list[int]:
    return tokenizer.apply_chat_template(question(country), add_generation_prompt=True, return_dict=False)


def train(model: Any, tokenizer: Any, seconds: float) -> None:
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=5e-4)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        country, capital = random.choice([*CAPITALS.items()])
        prompt = prompt_for(tokenizer, country)
        answer = tokenizer.encode(f"Ahoy! Set sail for {capital}, matey.{tokenizer.eos_token}")
        labels = [-100] * len(prompt) + answer  # the loss is on the answer alone
        model(torch.tensor([prompt + answer]), labels=torch.tensor([labels])).loss.backward()
        optimiser.step()
        optimiser.zero_grad()


def peft_answer(model: Any, tokenizer: Any) -> str:
    prompt = prompt_for(tokenizer, UNSEEN_COUNTRY)
    [tokens] = model.generate(torch.tensor([prompt]), max_new_tokens=MAX_TOKENS, do_sample=False)
    return tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)


def arc_answers(model_id: str, adapter: Path) -> dict[str, str | None]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arc, address = [sys.executable, "-m", "arc"], f"--port={port}"
    options = [f"--model-id={model_id}", f"--lora=sailor={adapter}", "--device=cpu"]
    with subprocess.Popen([*arc, "serve", address, *options]) as server:
        try:
            subprocess.run([*arc, "wait", address, f"--pid={server.pid}"], check=True)
            create = openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="none"
            ).chat.completions.create
            replies = {
                name: create(
                    model=name, messages=question(UNSEEN_COUNTRY), max_tokens=MAX_TOKENS, temperature=0
                )
                for name in ("default", "sailor")
            }
        finally:
            server.terminate()
    return {name: reply.choices[0].message.content for name, reply in replies.items()}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("-m", "--model-id", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--seconds", default=60.0, show_default=True, help="Of training.")
def main(folder: Path, model_id: str, seconds: float) -> None:
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    base = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    expected = {"default": peft_answer(base, tokenizer)}
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    train(model, tokenizer, seconds)
    model.save_pretrained(str(folder))
    expected["sailor"] = peft_answer(model, tokenizer)
    served = arc_answers(model_id, folder)
    click.echo(json.dumps({"peft": expected, "arc": served}, indent=2))
    sys.exit(served != expected or expected["sailor"] == expected["default"])


if __name__ == "__main__":
    main()
