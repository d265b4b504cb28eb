"""A tiny V4 with every kind of layer, in which every parameter is random."""

import json
from pathlib import Path

import torch

from arc.cache.manager import Cache
from arc.models.loading import checkpoint_tensors
from arc.quant.declared import declared_formats
from arc.testing.harness import engine_for
from arc.types.context import BuildContext
from arc_plugins.deepseek4.config import V4Config
from arc_plugins.deepseek4.model import DeepseekV4
from tests.batches import batch_of

PUBLISHED = Path(__file__).with_name("published")
FLASH = json.loads((PUBLISHED / "config.json").read_text())
PIN = "ARC_V4_XS_PIN_WINDOW"
TINY = {key: value for key, value in FLASH.items() if key != "quantization_config"} | {
    "torch_dtype": "float32",
    "vocab_size": 512,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "num_hash_layers": 1,
    "max_position_embeddings": 1024,
    "num_attention_heads": 4,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "index_n_heads": 32,  # with fewer, scores tie at zero
    "index_head_dim": 32,
    "index_topk": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "swiglu_limit": 1.5,  # low enough to bite
    "hc_sinkhorn_iters": 4,
    "rope_scaling": FLASH["rope_scaling"] | {"original_max_position_embeddings": 256, "factor": 4},
}


def randomise(tensors, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in tensors.items():
        if name.endswith("tid2eid"):
            draws = torch.rand(len(tensor), TINY["n_routed_experts"], generator=generator)
            tensor.copy_(draws.topk(tensor.shape[1]).indices)
        elif tensor.dim() > 1 and not name.endswith(("position_bias", "ape")):
            tensor.normal_(0, tensor.shape[-1] ** -0.5, generator=generator)
        elif "norm" in name:
            # Queries have no gain of their own, so loud keys are what makes attention peaked.
            tensor.normal_(2 if "kv_norm" in name else 1, 0.2, generator=generator)
        else:
            tensor.normal_(0, 0.1 if "gate" in name else 1, generator=generator)


def write_with_transformers(folder, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY | changes))
    randomise(model.state_dict())
    model.save_pretrained(folder)
    return folder


def read_config(raw, **flags):
    """As the engine reads it on one rank."""
    return V4Config.read(raw, BuildContext(dense_format=declared_formats(raw).usual, flags=flags))


def stores_of(cache, kind):
    return [store for store in cache.stores.values() if isinstance(store, kind)]


def random_model(mtp=False, **changes):
    model = DeepseekV4(read_config(TINY | changes))
    if mtp:
        model.attach_mtp()
    randomise(checkpoint_tensors(model.requires_grad_(False)))
    return model


class Passes:
    """Batches made by hand, as speculation makes them, on a cache in which each row owns three pages."""

    def __init__(self, streams, settings, rows):
        self.cache = Cache(streams, None, settings, rows, 3 * 128, 0, torch.float32, torch.device("cpu"))
        self.cache.allocate([3 * rows] * len(self.cache.windows))
        self.cache.tables[:, :rows] = torch.arange(3 * rows).flip(0).view(rows, 3)

    def prefill(self, lengths, drafter=False):
        return batch_of(
            self.cache, chunks=[(row, 0, end) for row, end in enumerate(lengths)], drafter=drafter
        )

    def decode(self, positions, drafter=False):
        return batch_of(self.cache, range(len(positions)), positions, drafter=drafter)


def v4_engine(folder, flags=None, **options):
    return engine_for(folder, flags, **{"max_seq_len": 640, "max_seqs": 12} | options)
