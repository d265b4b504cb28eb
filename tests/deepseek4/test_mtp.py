"""transformers drops the MTP block, so it is checked against its definition, one token at a time."""

import torch
import torch.nn.functional as F

from arc.cache.stores import CACHE_TYPES
from arc.cache.stores.base import CacheSettings
from arc.models.loading import checkpoint_tensors
from arc.testing.harness import prompts_of
from tests.deepseek4.support import TINY, Passes, random_model


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def rope(x, position):
    x, first = x.clone(), TINY["head_dim"] - TINY["qk_rope_head_dim"]
    angles = position * 10000 ** (-torch.arange(0, TINY["qk_rope_head_dim"], 2) / TINY["qk_rope_head_dim"])
    even, odd = x[..., first::2].clone(), x[..., first + 1 :: 2].clone()
    x[..., first::2] = even * angles.cos() - odd * angles.sin()
    x[..., first + 1 :: 2] = even * angles.sin() + odd * angles.cos()
    return x


def by_definition(tensors, tokens, trunk_streams, remembered):
    """Each position's output streams and logits, from tensors under their published names.

    `remembered` is the block's cache, a vector for each earlier position, and grows.
    """
    w = {
        name.removeprefix("mtp.0.").removesuffix(".weight"): x for name, x in tensors.items() if "mtp" in name
    }
    limit = TINY["swiglu_limit"]

    def attention(x):
        position = len(remembered)
        remembered.append(rope(rms(w["attn.wkv"] @ x) * w["attn.kv_norm"], position))
        window = torch.stack(remembered[-128:])
        queries = w["attn.wq_b"] @ (rms(w["attn.wq_a"] @ x) * w["attn.q_norm"])
        odds = (rope(rms(queries.view(4, -1)), position) @ window.T / TINY["head_dim"] ** 0.5).exp()
        heads = rope(odds @ window / (odds.sum(1) + w["attn.attn_sink"].exp())[:, None], -position)
        groups = zip(w["attn.wo_a"].chunk(2), heads.flatten().chunk(2), strict=True)
        return w["attn.wo_b"] @ torch.cat([matrix @ group for matrix, group in groups])

    def expert(name, x):
        gate, up = w[f"ffn.{name}.w1"] @ x, w[f"ffn.{name}.w3"] @ x
        return w[f"ffn.{name}.w2"] @ (F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))

    def ffn(x):
        p = F.softplus(w["ffn.gate"] @ x).sqrt()
        picked = (p + w["ffn.gate.bias"]).argsort(descending=True)[:2].tolist()
        routed = sum(1.5 * p[e] / p[picked].sum() * expert(f"experts.{e}", x) for e in picked)
        return routed + expert("shared_experts", x)

    def connect(name, sublayer, streams):
        scales = w[f"hc_{name}_scale"].repeat_interleave(torch.tensor([4, 4, 16]))
        pre, post, comb = (w[f"hc_{name}_fn"] @ rms(streams.flatten()) * scales + w[f"hc_{name}_base"]).split(
            [4, 4, 16]
        )
        comb = comb.view(4, 4).softmax(1) + 1e-6
        comb = comb / (comb.sum(0) + 1e-6)
        for _ in range(TINY["hc_sinkhorn_iters"] - 1):
            comb = comb / (comb.sum(1, keepdim=True) + 1e-6)
            comb = comb / (comb.sum(0) + 1e-6)
        y = sublayer(rms((pre.sigmoid() + 1e-6) @ streams) * w[f"{name}_norm"])
        return torch.stack([2 * post[k].sigmoid() * y + comb[:, k] @ streams for k in range(4)])

    outputs, logits = [], []
    for token, streams in zip(tokens, trunk_streams.view(len(tokens), 4, -1), strict=True):
        e = w["e_proj"] @ (rms(tensors["embed.weight"][token]) * w["enorm"])
        x = torch.stack([w["h_proj"] @ (rms(stream) * w["hnorm"]) + e for stream in streams])
        x = connect("ffn", ffn, connect("attn", attention, x))
        a = (w["hc_head_scale"] * (w["hc_head_fn"] @ rms(x.flatten())) + w["hc_head_base"]).sigmoid() + 1e-6
        outputs.append(x.flatten())
        logits.append(tensors["head.weight"] @ (rms(a @ x) * w["norm"]))
    return torch.stack(outputs), torch.stack(logits)


def test_the_block_matches_its_definition():
    model, lengths, fed = random_model(mtp=True), (3, 135), 4
    spec, texts = (
        model.config.spec(),
        [torch.tensor(text) for text in prompts_of([n + fed + 1 for n in lengths])],
    )
    assert all(stream.drafter for stream in spec.mtp.streams)
    passes = Passes(spec.streams + spec.mtp.streams, CacheSettings(CACHE_TYPES["auto"], 128, 4), 2)
    sizes = [n + fed for n in lengths]
    trunk = model(torch.cat([text[:-1] for text in texts]), passes.prefill(sizes)).split(sizes)

    def run(batch):
        at = list(zip(batch.rows.tolist(), batch.positions.tolist(), strict=True))
        tokens = torch.stack([texts[row][position + 1] for row, position in at])
        hidden = model.mtp(tokens, torch.stack([trunk[row][position] for row, position in at]), batch)
        for i, got in enumerate((hidden, model.mtp.logits(hidden))):
            wanted = torch.stack([expected[row][i][position] for row, position in at])
            torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)

    expected = [
        by_definition(checkpoint_tensors(model), t[1:], h, []) for t, h in zip(texts, trunk, strict=True)
    ]
    run(passes.prefill(lengths, drafter=True))
    for step in (0, 2):
        run(passes.decode(torch.tensor(lengths)[:, None] + step + torch.arange(2), drafter=True))
