"""Running an engine on token ids, and comparing what it reports with transformers."""

import copy
import functools
import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from arc.config.options import EngineOptions
from arc.config.resolve import EngineConfig, resolve
from arc.engine.engine import Engine
from arc.layers.experts import Experts
from arc.types.request import Output, Request

LENGTHS = (1, 7, 33, 64, 65, 100, 129, 200)


def config_for(model: Path | str, flags: Mapping[str, str] | None = None, **options: Any) -> EngineConfig:
    defaults: dict[str, Any] = {
        "device": "cpu",
        "max_seqs": 8,
        "pa_context_len": 4096,
        "max_step_tokens": 512,
    }
    return resolve(EngineOptions(model_id=str(model), **defaults | options), flags or {})


def engine_for(model: Path | str, flags: Mapping[str, str] | None = None, **options: Any) -> Engine:
    return Engine(config_for(model, flags, **options))


def prompts_of(lengths: Iterable[int] = LENGTHS, seed: int = 0, vocab: int = 512) -> list[list[int]]:
    rng = random.Random(seed)
    return [[rng.randrange(3, vocab) for _ in range(length)] for length in lengths]


def requests_for(prompts: Sequence[list[int]], max_tokens: int = 12, **fields: Any) -> list[Request]:
    fields = {"ignore_eos": True, "logprobs": 3} | fields
    return [
        Request(id=str(i), prompt=prompt, max_tokens=max_tokens, **fields) for i, prompt in enumerate(prompts)
    ]


@functools.cache
def oracle(model: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    ).eval()


@functools.cache
def peft_oracle(model: str, adapter: Path) -> Any:
    from peft import PeftModel

    return PeftModel.from_pretrained(copy.deepcopy(oracle(model)), adapter, torch_device="cpu").eval()


@functools.cache
def oracle_logprobs(model: str, tokens: tuple[int, ...], adapter: Path | None = None) -> Tensor:
    """Row i is the distribution of tokens[i + 1] for this sequence alone: transformers', or else peft's."""
    network = peft_oracle(model, adapter) if adapter else oracle(model)
    with torch.no_grad():
        return network(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)


def worst_error(
    model: Path | str,
    requests: Sequence[Request],
    outputs: Sequence[Output],
    adapters: Mapping[str, Path] = {},
) -> float:
    """The largest gap between the oracle and any logprob that the engine reported. `adapters` are folders."""
    gaps = []
    for request, output in zip(requests, outputs, strict=True):
        assert [entry.token for entry in output.logprobs] == output.tokens
        assert len(output.tokens) == request.max_tokens
        entries = output.prompt_logprobs + output.logprobs
        tokens, adapter = (*request.prompt, *output.tokens), adapters.get(request.adapter)
        expected = oracle_logprobs(str(model), tokens, adapter)[-len(entries) :]
        for entry, row in zip(entries, expected, strict=True):
            gaps += [row[token].item() - value for token, value in [(entry.token, entry.logprob), *entry.top]]
    return torch.tensor(gaps).abs().max().item()


def distributions(
    engine: Engine, prompts: Sequence[list[int]], score_from: int, as_decoding: bool = True, **fields: Any
) -> Tensor:
    """Teacher-forced logprobs [tokens, vocab] of each prompt from `score_from` on."""
    seen: dict[str, dict[int, Tensor]] = {str(i): {} for i in range(len(prompts))}

    def observe(request_id: str, first: int, logprobs: Tensor) -> None:
        seen[request_id].update(enumerate(logprobs.cpu(), first))

    engine.runner.observer = observe
    engine.generate(requests_for(prompts, 1, score_from=score_from, score_as_decoding=as_decoding, **fields))
    return torch.stack(
        [seen[str(i)][at] for i, prompt in enumerate(prompts) for at in range(score_from, len(prompt))]
    )


def kl(reference: Tensor, other: Tensor, without_worst: float = 0) -> float:
    """The mean divergence of the tokens, leaving out this share of them, unless one is not finite."""
    divergences = (reference.exp() * (reference - other)).sum(-1).flatten()
    if divergences.isfinite().all():
        divergences = divergences.sort().values[: round((1 - without_worst) * len(divergences))]
    return divergences.mean().item()


def rerouted_share(engine: Engine) -> float:
    """The share of tokens that rounding to 16 bits may change much, through a router's near ties."""
    return 0.1 if any(isinstance(module, Experts) for module in engine.model.modules()) else 0


def held_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())
