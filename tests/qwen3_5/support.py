"""Tiny checkpoints in which no mistake about the state can hide."""

import json

import torch
from safetensors.torch import load_file, save_file

from arc.testing import checkpoints

# Keys and values differ in size and in number. Attention comes between, so that both kinds feed each other.
DENSE = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "mtp_num_hidden_layers": 1,
}
MIXTURE = DENSE | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 64,
}


def forget_slowly(model):
    """Heads remember for 3 to 1000 tokens. The norms that add 1 are centred on 0, as trained ones are."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-7, -1, len(parameter)))
        elif "norm" in name and "linear_attn" not in name:
            parameter -= 1


def write(folder, mixture=False, **config):
    """A text-only save with an MTP block, which is the attention layer with its rows in another order."""
    model_type, defaults = ("qwen3_5_moe_text", MIXTURE) if mixture else ("qwen3_5_text", DENSE)
    checkpoints.write(folder, model_type, edit=forget_slowly, **defaults | config)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(1)
    for name, tensor in list(tensors.items()):
        if part := name.partition(".layers.1.")[2]:
            tensors[f"mtp.layers.0.{part}"] = tensor.flip(0)
    hidden = tensors["mtp.layers.0.input_layernorm.weight"].numel()
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{norm}.weight"] = 0.2 * torch.randn(hidden, generator=generator)
    tensors["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden, generator=generator) * (2 * hidden) ** -0.5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def as_published(source, folder):
    """The same model as the text part of a multimodal checkpoint."""
    text = json.loads((source / "config.json").read_text())
    config = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}
    if quantisation := text.pop("quantization_config", None):
        config["quantization_config"] = quantisation
    tensors = {"model.visual.merger.norm.weight": torch.ones(4)}
    for name, tensor in load_file(source / "model.safetensors").items():
        tensors[name.replace("language_model.", "").replace("model.", "model.language_model.")] = tensor
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder
