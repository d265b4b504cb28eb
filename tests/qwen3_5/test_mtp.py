"""transformers drops the MTP block, so it is checked against its definition."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from arc.testing.conformance import SAME
from arc.testing.harness import engine_for, oracle, prompts_of, requests_for, worst_error
from arc.types.request import Sampling


def by_definition(folder, tokens, hidden):
    """The block's normed outputs, given the hidden state at each position and the token after it."""
    w = {
        name.removeprefix("mtp.").removeprefix("layers.0."): x
        for name, x in load_file(folder / "model.safetensors").items()
    }

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * (1 + w[f"{name}.weight"])

    def project(x, name):
        return x @ w[f"{name}.weight"].T

    def rope(x):
        angles = torch.arange(len(x))[:, None, None] * 10000 ** (-torch.arange(8) / 8)
        a, b, still = x.split([8, 8, 48], -1)
        return torch.cat(
            [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), still], -1
        )

    embedded = oracle(str(folder)).get_input_embeddings()(torch.tensor(tokens))
    x = project(
        torch.cat([norm(embedded, "pre_fc_norm_embedding"), norm(hidden, "pre_fc_norm_hidden")], 1), "fc"
    )
    normed = norm(x, "input_layernorm")
    q, gate = project(normed, "self_attn.q_proj").view(len(x), 4, 2, 64).unbind(2)
    k, v = (
        project(normed, f"self_attn.{each}_proj").view(len(x), 2, 64).repeat_interleave(2, 1) for each in "kv"
    )
    scores = (
        torch.einsum("ihd,jhd->hij", rope(norm(q, "self_attn.q_norm")), rope(norm(k, "self_attn.k_norm"))) / 8
    )
    weights = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).softmax(-1)
    x = x + project(
        (torch.einsum("hij,jhd->ihd", weights, v) * gate.sigmoid()).flatten(1), "self_attn.o_proj"
    )
    normed = norm(x, "post_attention_layernorm")
    x = x + project(
        F.silu(project(normed, "mlp.gate_proj")) * project(normed, "mlp.up_proj"), "mlp.down_proj"
    )
    return norm(x, "norm")


@torch.no_grad()
def test_each_draft_s_logits_match_the_definition_also_after_a_hit(dense):
    engine, seen = engine_for(dense, draft="mtp", mtp_depth=2, pa_block_size=32), []
    logits = engine.model.mtp.logits

    def spy(hidden):
        seen.append((int(engine.runner.rows.lengths.max()), logits(hidden)))
        return seen[-1][1]

    engine.model.mtp.logits = spy
    [request] = requests_for(prompts_of([40]), 6)
    for _ in range(2):
        tokens = request.prompt + engine.generate([request])[0].tokens
    assert engine.status().counters.prefix_hit_tokens == 32 and len(seen) >= 16
    model = oracle(str(dense))
    trunk = model.model(torch.tensor([tokens])).last_hidden_state[0]
    for (length, first), (_, second) in zip(seen[::2], seen[1::2], strict=True):
        if length < len(tokens):
            hidden = by_definition(dense, tokens[1 : length + 1], trunk[:length])
            fed = [*tokens[1 : length + 1], int(first.argmax())]
            again = by_definition(dense, fed, torch.cat([trunk[:length], hidden[-1:]]))
            expected = model.lm_head(torch.stack([hidden[-1], again[-1]]))
            torch.testing.assert_close(torch.cat([first, second]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_mixture_s_block_drafts_and_changes_no_answer(mixture, device):
    engine = engine_for(
        mixture, device=device, dtype="float32", pa_cache_type="auto", draft="mtp", mtp_depth=3
    )
    requests = requests_for(prompts_of([1, 70]), sampling=Sampling(temperature=3, seed=0))
    assert worst_error(mixture, requests, engine.generate(requests)) < SAME
    assert 0 < engine.status().counters.accepted_tokens < engine.status().counters.draft_tokens
