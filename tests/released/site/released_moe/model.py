import torch
import torch.nn.functional as F
from torch import nn

from arc.kernels.dispatch import kernel_for
from arc.layers.attention import Attention
from arc.layers.decoder import Decoder, DecoderLayer
from arc.layers.experts import Experts
from arc.layers.linear import Head, Linear, SplitInputs, SplitOutputs
from arc.layers.model import CausalLM


def gate_reference(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@kernel_for(gate_reference)
def gate(x):
    raise AssertionError("the CPU takes the reference")


class Dense(nn.Module):
    def __init__(self, config, mlp):
        super().__init__()
        hidden, packing, ranks = config.hidden_size, config.packing, config.ranks
        parts = {"gate_proj": mlp.width, "up_proj": mlp.width}
        self.both = SplitOutputs(hidden, parts, packing=packing, ranks=ranks)
        self.down_proj = SplitInputs(mlp.width, hidden, packing=packing, ranks=ranks)

    def forward(self, x):
        return self.down_proj(gate(self.both(x)))


class Sparse(nn.Module):
    def __init__(self, config, mlp):
        super().__init__()
        self.active = mlp.active
        self.router = Linear(config.hidden_size, {"gate": mlp.experts}, packing=None)
        self.experts = Experts(
            mlp.experts, config.hidden_size, mlp.width, packing=config.mlp_packing(mlp), ranks=config.ranks
        )

    def forward(self, x):
        weights, chosen = self.router(x).float().softmax(-1).topk(self.active)
        return self.experts(x, chosen, weights)


def layer(config, index):
    attention = Attention(
        config.hidden_size,
        config.stream(index),
        index,
        head_norm_eps=config.rms_norm_eps,
        packing=config.packing,
        ranks=config.ranks,
    )
    mlp = config.mlp(index)
    return DecoderLayer(config, attention, (Sparse if mlp.experts > 1 else Dense)(config, mlp))


class Model(CausalLM):
    def __init__(self, config):
        super().__init__()
        self.body = Decoder(config, [layer(config, index) for index in range(config.num_hidden_layers)])
        self.body.lm_head = None
        self.head = Head(config.hidden_size, config.vocab_size, ranks=config.ranks)

    def forward(self, tokens, batch):
        assert batch.positions.shape == tokens.shape
        assert len(batch.chunks) <= len(tokens)
        return self.body(tokens, batch)

    def logits(self, hidden):
        return self.head(hidden)

    def key_balance(self, layer):
        return self.body.key_balance(layer)

    def stored_name(self, path):
        return path.replace("body.", "model.") if path.startswith("body.") else f"lm_{path}"

    def usual_name(self, name):
        return name.removeprefix("wrapped.")

    def ignores(self, name):
        return name.startswith("vision.")

    def finish_dummy(self):
        """Makes every token equally likely, which a test can see."""
        super().finish_dummy()
        with torch.no_grad():
            for parameter in self.head.parameters():
                parameter.zero_()
