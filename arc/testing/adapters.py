"""LoRA adapters for tiny checkpoints, saved by peft, in which both matrices are random."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from arc.testing.harness import oracle

# transformers' names for the projections of attention, MLPs and recurrent layers.
PROJECTIONS = r".*\.(self_attn|linear_attn|mlp)\.(.*\.)?\w*proj\w*"


def write_adapter(
    folder: Path, model: Path, targets: str = PROJECTIONS, seed: int = 0, **config: Any
) -> Path:
    """Adapts the linear modules whose names match `targets`. `config` is for peft's `LoraConfig`."""
    from peft import LoraConfig, get_peft_model

    base = copy.deepcopy(oracle(str(model)))
    modules = (name for name, module in base.named_modules() if type(module) is torch.nn.Linear)
    # By their whole names, since peft takes a bare gate_proj or the like to name the experts' too.
    names = [name for name in modules if re.fullmatch(targets, name)]
    adapted = get_peft_model(base, LoraConfig(target_modules=names, **config))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if ".lora_" in name:
                parameter.normal_(0, 0.5 * parameter.shape[-1] ** -0.5, generator=generator)
    adapted.save_pretrained(str(folder), save_embedding_layers=False)
    return folder


def write_adapters(folder: Path, model: Path, targets: str = PROJECTIONS) -> dict[str, Path]:
    """Two adapters by name: one on all the targets, and one on some, with uneven ranks and scales."""
    patterns = {
        "rank_pattern": {r"(o\w*|down)_proj": 3, r"layers\.1\..*": 20},
        "alpha_pattern": {r"q\w*_proj": 5},
    }
    some = rf"(?!.*\.(k_proj|gate_proj|in_proj_z)$){targets}"
    return {
        "whole": write_adapter(folder / "whole", model, targets, r=8, lora_alpha=16),
        "uneven": write_adapter(
            folder / "uneven", model, some, 1, r=6, lora_alpha=3, use_rslora=True, **patterns
        ),
    }


def lora_option(adapters: Mapping[str, Path]) -> tuple[str, ...]:
    return tuple(f"{name}={folder}" for name, folder in adapters.items())
