"""The trunk and its MTP block, under DeepSeek's tensor names. Hidden states are the flattened streams."""

import re

import torch
from torch import Tensor, nn

from arc.plugins import Step
from arc.plugins.kernels import Branch
from arc.plugins.layers import Batch, CausalLM, Head, Linear, RMSNorm
from arc_plugins.deepseek4.attention import Attention
from arc_plugins.deepseek4.compressor import Compressor
from arc_plugins.deepseek4.config import V4Config
from arc_plugins.deepseek4.hyper import Collapse, HyperConnection
from arc_plugins.deepseek4.moe import MixtureOfExperts, Router
from arc_plugins.deepseek4.pin import XS_PIN_WINDOW

_NAMES = {r"^mtp\.(block\.)?": "mtp.0.", r"(hc_[a-z]+)\.": r"\1_", r"\.weight_scale_inv$": ".scale"}
# What is left of transformers' own names in a folder that `save_pretrained` wrote.
_TRANSFORMERS_NAMES = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
    r"\.weight_scale_inv$": ".scale",
}
# Its names for the projections in memory, which are those in an adapter.
_MODULE_NAMES = {
    r"\.self_attn\.": ".attn.",
    r"\.mlp\.": ".ffn.",
    r"\.compressor\.indexer\.(?=kv_proj|gate_proj)": ".indexer.compressor.",
    r"\.compressor\.indexer\.(scorer\.)?": ".indexer.",
    r"\.([qo])_([ab])_proj\.": r".w\1_\2.",
    r"\.kv_proj\.": ".wkv.",
    r"(?<=compressor)\.gate_proj\.": ".wgate.",
    r"(?<=shared_experts)\.gate_proj\.": ".w1.",
    r"(?<=shared_experts)\.down_proj\.": ".w2.",
    r"(?<=shared_experts)\.up_proj\.": ".w3.",
}


class Block(nn.Module):
    def __init__(self, config: V4Config, ratio: int, hashed: bool, stream: int) -> None:
        super().__init__()
        self.hc_attn, self.hc_ffn = HyperConnection(config), HyperConnection(config)
        self.attn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attn = Attention(config, ratio, stream)
        self.ffn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ffn = MixtureOfExperts(config, hashed)

    def forward(self, streams: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        streams = self.hc_attn(streams, self.attn_norm, lambda x: self.attn(x, batch))
        return self.hc_ffn(streams, self.ffn_norm, lambda x: self.ffn(x, tokens))


class MtpBlock(nn.Module):
    """From the hidden state at position i and token i + 1, the state that predicts token i + 2."""

    def __init__(self, config: V4Config, embed: nn.Embedding, head: Head) -> None:
        super().__init__()
        self.config, hidden = config, config.hidden_size
        self._embed, self._head = embed.forward, head.forward  # the trunk's, so not registered again
        self.enorm, self.hnorm, self.norm = (RMSNorm(hidden, config.rms_norm_eps) for _ in range(3))
        self.e_proj, self.h_proj = (Linear(hidden, hidden, role="dense") for _ in range(2))
        self.block = Block(config, ratio=0, hashed=False, stream=0)
        self.hc_head = Collapse(config)

    def forward(self, tokens: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        embedded = self.e_proj(self.enorm(self._embed(tokens), None)[0])
        carried = self.h_proj(self.hnorm(hidden.reshape(-1, self.config.hidden_size), None)[0])
        streams = carried.unflatten(0, (-1, self.config.hc_mult)) + embedded[:, None]
        return self.block(streams, tokens, batch).flatten(1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self.hc_head.collapse(hidden, self.norm)[0])


class DeepseekV4(CausalLM):
    def __init__(self, config: V4Config) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.hidden_size))
        self.layers, stream = nn.ModuleList(), 0
        with config.context.active():  # V4 has settled the formats itself
            for ratio, hashed in zip(config.ratios, config.hashed, strict=False):
                self.layers.append(Block(config, ratio, hashed, stream))
                stream += len(config.streams(ratio))
            self.hc_head = Collapse(config)
            self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
            self.head = Head(config.hidden_size, config.vocab_size)
        self._compressors = [module for module in self.modules() if isinstance(module, Compressor)]
        self.pinned = config.context.flag(XS_PIN_WINDOW) and any(config.ratios)

    def attach_mtp(self) -> None:
        with self.config.context.active():
            self.mtp = MtpBlock(self.config, self.embed, self.head)

    def counts(self, step: Step) -> dict[str, int]:
        return {XS_PIN_WINDOW.counter: int(self.pinned)}

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        streams = self.embed(tokens)[:, None].repeat(1, self.config.hc_mult, 1)
        planning = Branch(lambda _: [each.plan(batch) for each in self._compressors], tokens)
        for layer, ratio in zip(self.layers, self.config.ratios, strict=False):
            if ratio:
                planning.join()
            streams = layer(streams, tokens, batch)
        planning.join()
        return streams.flatten(1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.hc_head.collapse(hidden, self.norm)[0])

    def key_balance(self, layer: int) -> Tensor:
        raise NotImplementedError("only streams of heads are balanced, and V4 has none")

    def stored_name(self, path: str) -> str:
        return _renamed(path, _NAMES)

    def usual_name(self, name: str) -> str:
        return _renamed(name, _TRANSFORMERS_NAMES | _MODULE_NAMES)

    def finish_dummy(self) -> None:
        for module in self.modules():
            if isinstance(module, Router):
                module.mend_table()

    def ignores(self, name: str) -> bool:
        return name.startswith("mtp.") and not hasattr(self, "mtp")


def _renamed(name: str, renames: dict[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name
