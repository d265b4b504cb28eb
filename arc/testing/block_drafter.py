"""Block drafters in plain torch, as the oracle of Arc's own; and random checkpoints of them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

Tensors = Mapping[str, Tensor]
Config = Mapping[str, Any]  # a config.json, with the settings of its `dflash_config` at the top level

SHAPE = {
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e5,
    "block_size": 6,
    "mask_token_id": 3,
}
EXTRAS: dict[str, dict[str, Any]] = {
    "DFlashDraftModel": {},
    "DFlash2DraftModel": {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 64,
        "selector_top_k": 8,
    },
    "Qwen3DSparkModel": {"markov_rank": 64, "enable_confidence_head": True},
}


def config_for(target: Config, architecture: str = "DFlashDraftModel", **settings: Any) -> dict[str, Any]:
    """The config of a small drafter that reads the first and the last layer of a target with this config."""
    target = target.get("text_config", target)
    layers = target["num_hidden_layers"]
    return {
        "architectures": [architecture],
        "hidden_size": target["hidden_size"],
        "vocab_size": target["vocab_size"],
        "num_target_layers": layers,
        "target_layer_ids": [0, layers - 1],
        **SHAPE,
        **EXTRAS[architecture],
        **settings,
    }


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    hidden, vocab, dim = config["hidden_size"], config["vocab_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    width = config["intermediate_size"]
    weights: dict[str, tuple[int, ...]] = {
        "fc": (hidden, len(config["target_layer_ids"]) * hidden),
        "hidden_norm": (hidden,),
        "norm": (hidden,),
    }
    others: dict[str, tuple[int, ...]] = {}
    for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
        weights |= {f"{layer}.{norm}_layernorm": (hidden,) for norm in ("input", "post_attention")}
        weights |= {f"{layer}.self_attn.{head}_norm": (dim,) for head in "qk"}
        weights |= {f"{layer}.self_attn.{head}_proj": (keys, hidden) for head in "kv"}
        weights |= {
            f"{layer}.self_attn.q_proj": (queries, hidden),
            f"{layer}.self_attn.o_proj": (hidden, queries),
        }
        weights |= {f"{layer}.mlp.{part}_proj": (width, hidden) for part in ("gate", "up")}
        weights[f"{layer}.mlp.down_proj"] = (hidden, width)
        if taps := config.get("conv_kernel_size"):
            for conv in (f"{layer}.attention_conv", f"{layer}.mlp_conv"):
                others[f"{conv}.base_kernel"] = (2, taps, hidden)
                weights[f"{conv}.kernel_projection"] = (
                    2 * taps * hidden // config["conv_group_size"],
                    hidden,
                )
    if rank := config.get("selector_rank"):
        weights["candidate_selector.hidden_projection"] = (rank, hidden)
        others |= {f"candidate_selector.{end}cessor_codebook": (vocab, rank) for end in ("prede", "suc")}
    if rank := config.get("markov_rank"):
        weights |= dict.fromkeys(("embed_tokens", "lm_head"), (vocab, hidden))
        weights |= dict.fromkeys(("markov_head.markov_w1", "markov_head.markov_w2"), (vocab, rank))
        weights["confidence_head.proj"], others["confidence_head.proj.bias"] = (1, hidden + rank), (1,)
    return {f"{name}.weight": shape for name, shape in weights.items()} | others


def random_tensors(config: Config) -> dict[str, Tensor]:
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        if "norm" in name or "base_kernel" in name:
            tensors[name] = 1 + 0.2 * noise
        else:
            tensors[name] = noise * (0.5 if "codebook" in name or "markov_w1" in name else shape[-1] ** -0.5)
    return tensors


def save(folder: Path, config: Config, tensors: Tensors) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file({name: tensor.detach() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def write(folder: Path, target: Path, architecture: str = "DFlashDraftModel", **settings: Any) -> Path:
    """Writes a drafter for the checkpoint `target`, in which every parameter is random."""
    config = config_for(json.loads((target / "config.json").read_text()), architecture, **settings)
    return save(folder, config, random_tensors(config))


def block_states(tensors: Tensors, config: Config, tapped: Tensor, blocks: Tensor, anchors: Tensor) -> Tensor:
    """The final hidden states of embedded `blocks` [n, rows, hidden], which start at positions `anchors` [n].

    `tapped` [tokens, taps * hidden] are the target's states for one sequence. A block sees those before it.
    """
    dim, (count, rows, _) = config["head_dim"], blocks.shape
    heads, context_positions = config["num_attention_heads"], torch.arange(len(tapped))
    positions = (anchors[:, None] + torch.arange(rows)).flatten()
    key_positions = torch.cat([context_positions, positions])
    block_of = torch.arange(count).repeat_interleave(rows)
    reachable = torch.cat([context_positions < anchors[block_of, None], block_of == block_of[:, None]], 1)
    distances = positions[:, None] - key_positions

    def norm(name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], config["rms_norm_eps"])

    def project(name: str, x: Tensor) -> Tensor:
        return F.linear(x, tensors[f"{name}.weight"])

    def rotate(x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * config["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    def attend(name: str, x: Tensor, slides: bool) -> Tensor:
        visible = reachable & (distances < config["sliding_window"]) if slides else reachable
        if config.get("is_causal", slides):
            visible = visible & (distances >= 0)
        sources = torch.cat([context, x])
        q, k, v = (
            project(f"{name}.{head}_proj", source).unflatten(1, (-1, dim))
            for head, source in zip("qkv", (x, sources, sources), strict=True)
        )
        q, k = rotate(norm(f"{name}.q_norm", q), positions), rotate(norm(f"{name}.k_norm", k), key_positions)
        k, v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(~visible, -torch.inf) / dim**0.5
        return project(f"{name}.o_proj", torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))

    def convolve(name: str, side: int, x: Tensor, y: Tensor) -> Tensor:
        """Filters `y` with the taps that the sublayer's input `x` gives."""
        if (base := tensors.get(f"{name}.base_kernel")) is None:
            return y
        corrections = project(f"{name}.kernel_projection", x).view(count, rows, 2, base.shape[1], -1)
        taps = base[side] + corrections[:, :, side].repeat_interleave(config["conv_group_size"], -1)
        earlier = [F.pad(y.view(count, rows, -1), (0, 0, lag, 0))[:, :rows] for lag in range(base.shape[1])]
        return (taps * torch.stack(earlier, 2)).sum(2).flatten(0, 1)

    context, stream = norm("hidden_norm", project("fc", tapped)), blocks.flatten(0, 1)
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}"
        slides = "layer_types" in config and config["layer_types"][index] == "sliding_attention"
        x, conv = norm(f"{layer}.input_layernorm", stream), f"{layer}.attention_conv"
        stream = stream + convolve(conv, 1, x, attend(f"{layer}.self_attn", convolve(conv, 0, x, x), slides))
        x, conv = norm(f"{layer}.post_attention_layernorm", stream), f"{layer}.mlp_conv"
        gate, up = (project(f"{layer}.mlp.{part}_proj", convolve(conv, 0, x, x)) for part in ("gate", "up"))
        stream = stream + convolve(conv, 1, x, project(f"{layer}.mlp.down_proj", F.silu(gate) * up))
    return norm("norm", stream).view_as(blocks)


def draft_logits(
    tensors: Tensors, config: Config, tapped: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The logits from which each of `tokens[1:]` is drafted, and the confidence in it, if there is any.

    `tokens[0]` follows the `tapped` states. `tensors` also has the target's embeddings and head, if needed.
    """
    previous, from_anchor = tokens[:-1], config.get("sample_from_anchor", "markov_rank" in config)
    fed = torch.full((len(tokens) - from_anchor,), config["mask_token_id"])
    fed[0] = tokens[0]
    embedded = tensors["embed_tokens.weight"][fed] * config.get("input_embedding_scale", 1)
    hidden = block_states(tensors, config, tapped, embedded[None], torch.tensor([len(tapped)]))
    hidden = hidden[0, -len(previous) :]
    logits = hidden @ tensors["lm_head.weight"].T * config.get("output_multiplier", 1)
    if cap := config.get("final_logit_softcapping"):
        logits = cap * torch.tanh(logits / cap)
    if "selector_rank" in config:
        query = hidden @ tensors["candidate_selector.hidden_projection.weight"].T
        query = query * tensors["candidate_selector.predecessor_codebook"][previous]
        least = logits.topk(config["selector_top_k"]).values[:, -1:]
        scores = logits + query @ tensors["candidate_selector.successor_codebook"].T
        return scores.masked_fill(logits < least, -torch.inf), None
    if "markov_rank" in config:
        codes = tensors["markov_head.markov_w1.weight"][previous]
        weight, bias = (tensors[f"confidence_head.proj.{part}"] for part in ("weight", "bias"))
        confidence = F.linear(torch.cat([hidden, codes], 1), weight, bias)[:, 0].sigmoid()
        return logits + codes @ tensors["markov_head.markov_w2.weight"].T, confidence
    return logits, None
