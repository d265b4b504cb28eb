"""Trains a small DFlash drafter on a model's own answers, on the CPU, and measures it in Arc.

It shows that Arc gives a block drafter the context that it was trained on: tokens per step on unseen prompts
must fall when that context is shifted by one position. The drafter knows one narrow kind of text, and is no
use for serving. FOLDER keeps the answers and the drafter, and a second run skips what is there.
"""

import json
import random
import time
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from arc.testing import block_drafter
from arc.testing.harness import engine_for
from arc.types.request import Request, Sampling

TASKS = (
    "Explain why {} is important.",
    "Give me three tips about {}.",
    "Write a short email to a friend about {}.",
    "What are the benefits of {}?",
    "How can I get started with {}?",
    "Write a short story about {}.",
)
TOPICS = """running cooking reading gardening painting swimming chess recycling travel sleep music history
    photography cycling yoga writing saving teamwork hiking baking dancing programming volunteering fishing
    camping mathematics meditation singing drawing tennis farming science teaching skiing knitting poetry
    football biology sailing nutrition pottery acting climbing economics sewing golf chemistry surfing"""
UNSEEN_TOPICS = ("astronomy", "rowing", "carpentry", "basketball")
ANSWER_TOKENS, BLOCK_SIZE, ANSWERS_PER_UPDATE = 96, 4, 2
GENERATION_BATCH = 96


class Answer(NamedTuple):
    tokens: Tensor  # with the prompt's
    tapped: Tensor  # the model's states at all of them but the last
    start: Tensor  # the prompt's length


def prompts_about(topics: Any, tokenizer: Any) -> list[list[int]]:
    chats = [[{"role": "user", "content": task.format(topic)}] for topic, task in product(topics, TASKS)]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


@torch.no_grad()
def answer(model: Any, tokenizer: Any, prompts: list[list[int]], taps: list[int]) -> list[Answer]:
    """The model's greedy answers, with the states that a drafter reads."""
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    result = model.generate(
        **batch,
        max_new_tokens=ANSWER_TOKENS,
        do_sample=False,
        output_hidden_states=True,
        return_dict_in_generate=True,
    )
    tapped = torch.cat([torch.cat([step[tap + 1] for tap in taps], 2) for step in result.hidden_states], 1)
    answers, width = [], batch["input_ids"].shape[1]
    for prompt, tokens, states in zip(prompts, result.sequences, tapped, strict=True):
        first, end = width - len(prompt), width + int((tokens[width:] != tokenizer.pad_token_id).sum())
        start = torch.tensor(len(prompt))
        answers.append(Answer(tokens[first:end].clone(), states[first : end - 1].clone(), start))
    return [each for each in answers if len(each.tokens) > each.start + BLOCK_SIZE]


def answers_in(path: Path, model: Any, tokenizer: Any, taps: list[int]) -> list[Answer]:
    if not path.exists():
        prompts, answers = prompts_about(TOPICS.split(), tokenizer), []
        for first in range(0, len(prompts), GENERATION_BATCH):
            answers += answer(model, tokenizer, prompts[first : first + GENERATION_BATCH], taps)
        fields = ((f"{i}.{name}", x) for i, each in enumerate(answers) for name, x in each._asdict().items())
        save_file(dict(fields), path)
    saved = load_file(path)
    count = len(saved) // len(Answer._fields)
    return [Answer(*(saved[f"{i}.{name}"] for name in Answer._fields)) for i in range(count)]


def train(config: dict[str, Any], answers: list[Answer], model: Any, seconds: float) -> dict[str, Tensor]:
    embeddings, head = model.get_input_embeddings().weight.detach(), model.lm_head.weight.detach()
    # The whole head would take nearly all the time. So the loss is over the tokens that occur.
    seen = torch.cat([each.tokens for each in answers]).unique()
    head = head[seen]
    # Deep layers are far louder than early ones. `fc` learns on levelled states, and then takes the factors.
    levels = torch.cat([each.tapped[each.start :] for each in answers]).square().mean(0).rsqrt()
    tensors = block_drafter.random_tensors(config)
    for name, tensor in tensors.items():
        if "norm" in name:
            tensor.fill_(1)
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor.mul_(0.1)
    optimiser = torch.optim.AdamW([each.requires_grad_() for each in tensors.values()], betas=(0.9, 0.95))
    began, updates = time.process_time(), 0
    while (progress := (time.process_time() - began) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = 1.5e-3 * min(progress / 0.03, 1 - progress)
        for tokens, tapped, start in random.sample(answers, ANSWERS_PER_UPDATE):
            anchors = torch.arange(int(start), len(tokens) - BLOCK_SIZE + 1)
            anchors = anchors[torch.randperm(len(anchors))[:48]]
            blocks = tokens[anchors[:, None] + torch.arange(BLOCK_SIZE)]
            fed = blocks.masked_fill(torch.arange(BLOCK_SIZE) > 0, config["mask_token_id"])
            hidden = block_drafter.block_states(tensors, config, tapped * levels, embeddings[fed], anchors)
            targets = torch.searchsorted(seen, blocks[:, 1:].contiguous())
            losses = F.cross_entropy((hidden[:, 1:] @ head.T).transpose(1, 2), targets, reduction="none")
            (losses.mean(0) @ 0.6 ** torch.arange(BLOCK_SIZE - 1.0)).backward()  # early drafts matter most
        torch.nn.utils.clip_grad_norm_(tensors.values(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        if (updates := updates + 1) % 100 == 0:
            click.echo(f"{progress:4.0%}: loss by draft {losses.mean(0).detach().numpy().round(2)}", err=True)
    return tensors | {"fc.weight": tensors["fc.weight"] * levels}


def shift_context(drafter: Any) -> None:
    """Gives the drafter, at each position, the states of the position before."""
    observe, history = drafter.observe, {}

    def shifted(batch: Any, tapped: Tensor, chunks: Any) -> None:
        places = list(zip(batch.rows.tolist(), batch.positions.tolist(), strict=True))
        history.update(zip(places, tapped, strict=True))
        observe(batch, torch.stack([history[row, max(0, at - 1)] for row, at in places]), chunks)

    drafter.observe = shifted


def measure(model_id: str, drafter: Path, prompts: list[list[int]], shifted: bool) -> tuple[float, list[Any]]:
    """The tokens that a sequence gains in a step, and the answers."""
    engine = engine_for(
        model_id, draft=str(drafter), mtp_depth=BLOCK_SIZE - 1, max_seqs=len(prompts), prefix_cache_n=0
    )
    if shifted:
        assert engine.runner.verifier
        shift_context(engine.runner.verifier.drafter)
    outputs = engine.generate(
        Request(id=str(i), prompt=prompt, max_tokens=64, sampling=Sampling())
        for i, prompt in enumerate(prompts)
    )
    counters = engine.status().counters
    return 1 + counters.accepted_tokens / counters.decoded_sequences, [output.tokens for output in outputs]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("-m", "--model-id", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--minutes", default=4.0, show_default=True, help="Of training, in CPU time.")
def main(folder: Path, model_id: str, minutes: float) -> None:
    random.seed(0)
    torch.manual_seed(0)
    tokenizer, drafter = AutoTokenizer.from_pretrained(model_id), folder / "drafter"
    if not drafter.exists():
        model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
        layers = model.config.num_hidden_layers
        taps = [layers // 2, layers - 2]
        config = block_drafter.config_for(
            model.config.to_dict(),
            target_layer_ids=taps,
            block_size=BLOCK_SIZE,
            num_hidden_layers=1,
            num_key_value_heads=4,
            intermediate_size=768,
        )
        folder.mkdir(parents=True, exist_ok=True)
        answers = answers_in(folder / "answers.safetensors", model, tokenizer, taps)
        block_drafter.save(drafter, config, train(config, answers, model, 60 * minutes))
    prompts = prompts_about(UNSEEN_TOPICS, tokenizer)
    (aligned, answers), (shifted, others) = (measure(model_id, drafter, prompts, s) for s in (False, True))
    same = sum(ours == theirs for ours, theirs in zip(answers, others, strict=True))
    result = {"tokens_per_step": aligned, "shifted": shifted, "prompts": len(prompts), "same_answers": same}
    click.echo(json.dumps(result))


if __name__ == "__main__":
    main()
