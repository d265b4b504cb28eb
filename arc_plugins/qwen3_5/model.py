import re

import torch
from torch import Tensor, nn

from arc.plugins.layers import (
    Attention,
    Batch,
    Decoder,
    GatedMLP,
    Linear,
    ZeroCentredRMSNorm,
    rotary_cos_sin,
)
from arc_plugins.qwen3_5.config import Qwen35Config, Qwen35MoeConfig
from arc_plugins.qwen3_5.delta_net import GatedDeltaNet
from arc_plugins.qwen3_5.moe import Mixture

_TEXT_PREFIX = re.compile(r"^(model\.language_model|language_model\.model|model)\.(?!visual\.)")


def _norm(config: Qwen35Config) -> ZeroCentredRMSNorm:
    return ZeroCentredRMSNorm(config.hidden_size, config.rms_norm_eps)


class Block(nn.Module):
    def __init__(self, config: Qwen35Config, layer: int) -> None:
        super().__init__()
        hidden, self.is_recurrent = config.hidden_size, config.is_recurrent(layer)
        self.input_layernorm, self.post_attention_layernorm = _norm(config), _norm(config)
        if self.is_recurrent:
            self.linear_attn = GatedDeltaNet(config, layer)
        else:
            stream, bias, eps = config.stream(layer), config.attention_bias, config.rms_norm_eps
            self.self_attn = Attention(hidden, stream, layer, bias, eps, gated=True, norm=ZeroCentredRMSNorm)
        self.mlp = (
            Mixture(config)
            if isinstance(config, Qwen35MoeConfig)
            else GatedMLP(hidden, config.intermediate_size)
        )

    def forward(
        self, x: Tensor, residual: Tensor | None, cos_sin: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        reader: Linear | None = None if self.is_recurrent else self.self_attn.qkv_proj
        normed, residual = self.input_layernorm.feeding(reader, x, residual)
        x = self.linear_attn(normed, batch) if self.is_recurrent else self.self_attn(normed, cos_sin, batch)
        reader = self.mlp.gate_up_proj if isinstance(self.mlp, GatedMLP) else self.mlp.experts.gate_up
        normed, residual = self.post_attention_layernorm.feeding(reader, x, residual)
        return self.mlp(normed), residual


class MtpBlock(nn.Module):
    """Drafts from a hidden state, after the final norm, and the token that follows it."""

    def __init__(self, target: "Qwen35") -> None:
        super().__init__()
        config = target.config.mtp
        self._embed, self.logits, self._rotary = target.embed, target.logits, config.layer_rotary(0)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = _norm(config), _norm(config)
        self.fc = Linear(2 * config.hidden_size, config.hidden_size)
        self.layers, self.norm = nn.ModuleList([Block(config, 0)]), _norm(config)

    def forward(self, tokens: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        embedded, _ = self.pre_fc_norm_embedding(self._embed(tokens), None)
        carried, _ = self.pre_fc_norm_hidden(hidden, None)
        cos_sin = rotary_cos_sin(batch.positions, *self._rotary)
        x, residual = self.layers[0](self.fc(torch.cat([embedded, carried], 1)), None, cos_sin, batch)
        return self.norm(x, residual)[0]


class Qwen35(Decoder):
    config: Qwen35Config

    def __init__(self, config: Qwen35Config) -> None:
        super().__init__(config, (Block(config, layer) for layer in range(config.num_hidden_layers)))
        self.norm = _norm(config)
        self._prefix = "model.language_model." if config.multimodal else "model."

    def attach_mtp(self) -> None:
        self.mtp = MtpBlock(self)

    def key_balance(self, layer: int) -> Tensor:
        block = self.layers[layer] if layer < len(self.layers) else self.mtp.layers[0]
        assert isinstance(block, Block)
        return block.self_attn.key_balance(block.input_layernorm.gain, self.config.rotary_dim)

    def stored_name(self, path: str) -> str:
        return path if path.startswith(("lm_head", "mtp.")) else self._prefix + path

    def usual_name(self, name: str) -> str:
        """Tools that save the text model alone may keep the multimodal names, or drop them."""
        return _TEXT_PREFIX.sub(self._prefix, name).replace("language_model.lm_head", "lm_head")

    def ignores(self, name: str) -> bool:
        unused_mtp = name.startswith("mtp.") and not hasattr(self, "mtp")
        return unused_mtp or name.startswith(("model.visual.", "visual.")) or super().ignores(name)

    def finish_dummy(self) -> None:
        for module in self.modules():
            if isinstance(module, ZeroCentredRMSNorm):
                module.weight.detach().sub_(1)
