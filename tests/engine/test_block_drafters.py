"""Block drafters' logits against plain torch, and against the `dflash` package where that is installed."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from arc.kernels.attention import decode_plan
from arc.testing import block_drafter, checkpoints
from arc.testing.block_drafts import draft_errors, record_drafts, tapped_states
from arc.testing.conformance import SAME
from arc.testing.harness import config_for, engine_for, oracle, prompts_of, requests_for
from arc.types.errors import ArcError, UsageError
from arc.types.request import Sampling

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
EXACT = {"dtype": "float32", "pa_cache_type": "auto"}
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 12,
    "use_sliding_window": True,
}
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 4.0}
VARIANTS = {
    "dflash": ("DFlashDraftModel", {"block_size": 12, "num_attention_heads": 8}),  # two programs a block
    "dflash-sliding": ("DFlashDraftModel", SLIDING | SCALED),
    "dflash2": ("DFlash2DraftModel", SLIDING | {"is_causal": False}),
    "dspark": ("Qwen3DSparkModel", {}),
    "dspark-masks-only": ("Qwen3DSparkModel", {"sample_from_anchor": False, "is_causal": True}),
}


def write(folder, target, variant):
    architecture, settings = VARIANTS[variant]
    return block_drafter.write(folder, target, architecture, **settings)


@pytest.fixture(scope="module")
def dflash(tmp_path_factory, tiny_qwen3):
    return block_drafter.write(tmp_path_factory.mktemp("dflash"), tiny_qwen3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_plain_torch_at_any_depth(tiny_qwen3, tmp_path, device, variant, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(decode_plan, "MAX_QUERIES", 18)  # a launch holds 1.5 blocks
    drafter = write(tmp_path, tiny_qwen3, variant)
    options = {"draft": str(drafter), "pa_block_size": 8, "max_step_tokens": 40, "max_seqs": 3} | EXACT
    engine = engine_for(
        tiny_qwen3, {"ARC_CUDA_GRAPHS": "0"}, device=device, simulated_acceptance=0.6, **options
    )
    depths = iter([0, 0, engine.scheduler.depth.most, 1, 0, 3] * 99)
    engine.scheduler.depth.choose = lambda *_: next(depths)
    drafts = record_drafts(engine)
    engine.generate(requests_for(prompts_of((1, 20, 70)), 20, sampling=Sampling(temperature=1, seed=1)))
    assert engine.status().counters.accepted_tokens
    assert max(draft_errors(tiny_qwen3, drafter, drafts)) < SAME
    assert min(draft_errors(tiny_qwen3, drafter, drafts[:5], shift=1)) > 10 * SAME


@pytest.mark.parametrize("variant", ["dflash", "dflash-sliding", "dflash2"])
def test_logits_match_the_dflash_package(tiny_qwen3, tmp_path, variant):
    package = pytest.importorskip("dflash.model", reason="needs `pip install --no-deps dflash`")
    drafter, target = write(tmp_path, tiny_qwen3, variant), oracle(str(tiny_qwen3))
    theirs = getattr(package, VARIANTS[variant][0]).from_pretrained(drafter, dtype=torch.float32)
    engine = engine_for(tiny_qwen3, draft=str(drafter), mtp_depth=theirs.block_size - 1)
    drafts = record_drafts(engine)
    engine.generate(requests_for(prompts_of((5, 40)), 4))
    assert len(drafts) >= 4
    for history, tokens, logits, _ in drafts:
        block = torch.tensor([[tokens[0]] + [theirs.mask_token_id] * (len(tokens) - 1)])
        with torch.no_grad():
            hidden = theirs(
                position_ids=torch.arange(len(history) + len(tokens))[None],
                noise_embedding=target.model.embed_tokens(block)
                * VARIANTS[variant][1].get("input_embedding_scale", 1),
                target_hidden=tapped_states(tiny_qwen3, history, theirs.target_layer_ids)[None],
            )[:, 1:]
            if variant == "dflash2":
                assert theirs.propose(hidden, block[:, 0], target.lm_head, 0)[0][0].tolist() == tokens[1:]
            else:
                assert (theirs.compute_logits(hidden, target.lm_head)[0] - logits).abs().max() < SAME


def test_a_packed_cache_is_close_for_the_drafter_too_also_after_a_hit(tiny_qwen3, dflash):
    """Its pages are packed by prefill, by plain steps and by accepted drafts."""
    options = {"pa_cache_type": "turboquant", "pa_block_size": 32, "simulated_acceptance": 0.9}
    engine = engine_for(tiny_qwen3, draft=str(dflash), mtp_depth=5, **options)
    depths = iter(([0] * 20 + [5] * 15) * 9)
    engine.scheduler.depth.choose = lambda *_: next(depths)
    [prompt] = prompts_of([270])
    engine.generate(requests_for([prompt], 1))
    drafts = record_drafts(engine)
    [store] = [each for each in engine.runner.cache.stores.values() if each.stream.drafter]
    used = set(store.table[:, :10].flatten().tolist())
    with torch.inference_mode():
        store.pages[:, [page for page in range(store.pages.shape[1]) if page not in used]] = 255  # NaNs
    engine.generate(requests_for([prompt], 150))
    assert engine.status().counters.prefix_hit_tokens == 256
    assert all(SAME < error < 1.5 for error in draft_errors(tiny_qwen3, dflash, drafts[-3:]))


def test_drafts_use_the_noise_of_the_draws_that_they_guess(tiny_qwen3, tmp_path):
    """At a temperature that drowns all logits, a draft is right if its noise is."""
    for variant in ("dflash", "dspark"):
        engine = engine_for(
            tiny_qwen3, draft=str(write(tmp_path / variant, tiny_qwen3, variant)), mtp_depth=4
        )
        requests = requests_for(prompts_of((3, 9)), 20, sampling=Sampling(temperature=100, seed=2))
        assert [o.tokens for o in engine.generate(requests)] == [
            o.tokens for o in engine_for(tiny_qwen3).generate(requests)
        ]
        counters = engine.status().counters
        assert counters.accepted_tokens > 0.7 * counters.draft_tokens > 0


def test_the_depth_adapts_up_to_the_block_and_hears_the_confidence(tiny_qwen3, tmp_path):
    engine = engine_for(tiny_qwen3, draft=str(write(tmp_path, tiny_qwen3, "dspark")), max_seqs=2)
    depth, heard = engine.scheduler.depth, []
    assert list(depth.step_seconds[2]) == [0, 1, 2, 3, 5, 6]
    depth.choose, depth.foresee = lambda *_: 6, heard.append
    drafts = record_drafts(engine)
    engine.generate(requests_for(prompts_of((4, 9)), 2))
    expected = sum(each.confidence.cumprod(0) for each in drafts[:2]).tolist()
    assert heard[0] == pytest.approx((2, *expected))


@pytest.mark.gpu
@pytest.mark.parametrize("cache_type", ["turboquant", "auto"])
@pytest.mark.parametrize("variant", ["dflash", "dflash2", "dspark"])
def test_graphs_give_the_drafts_of_the_plain_path_and_no_other_answer(
    tiny_qwen3, tmp_path, variant, cache_type
):
    options = {"device": "cuda", "dtype": "bfloat16", "pa_cache_type": cache_type, "max_seqs": 4}
    drafting = {"draft": str(write(tmp_path, tiny_qwen3, variant)), "mtp_depth": 5}
    requests = requests_for(prompts_of((3, 70, 300)), 200, sampling=Sampling(temperature=20, seed=2))
    expected, kept = engine_for(tiny_qwen3, **options).generate(requests), []
    for graphs in "10":
        engine = engine_for(tiny_qwen3, {"ARC_CUDA_GRAPHS": graphs}, **options, **drafting)
        assert [(o.tokens, o.logprobs) for o in engine.generate(requests)] == [
            (o.tokens, o.logprobs) for o in expected
        ]
        kept.append(engine.status().counters.accepted_tokens)
    assert kept[0] == kept[1] > 0


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"hidden_size": 256}, {}, "cannot draft for .*tiny-qwen3.*hidden size is 256 and not 128"),
        ({"vocab_size": 500}, {}, "vocabulary size is 500"),
        ({"num_target_layers": 36}, {}, "number of layers is 36"),
        ({"dflash_config": {"target_layer_ids": [0, 2]}}, {}, "it reads layer 2"),
        ({"dflash_config": []}, {"mtp_depth": 6}, "has 5 drafts"),
        ({"dflash_config": "x"}, {}, "not an object"),
        ({"mask_token_id": None}, {}, "mask_token_id"),
        ({"mask_token_id": 512}, {}, "beyond the vocabulary"),
        ({"block_size": 1}, {}, "no room for a draft"),
        ({"layer_types": ["sliding_attention"] * 2}, {}, "sliding_window"),
        ({"architectures": ["Gemma4DSparkModel"]}, {}, "supported: DFlashDraftModel"),
        ({"transformer_layer_config": {}}, {}, "speculators format"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantised"),
    ],
)
def test_refusals_need_only_the_config(tiny_qwen3, dflash, tmp_path, settings, options, message):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((dflash / "config.json").read_text()) | settings)
    )
    with pytest.raises(UsageError, match=message):
        config_for(tiny_qwen3, draft=str(tmp_path), **options)


def test_an_unused_tensor_is_an_error(tiny_qwen3, tmp_path):
    path = write(tmp_path, tiny_qwen3, "dflash") / "model.safetensors"
    save_file(load_file(path) | {"markov_head.markov_w1.weight": torch.zeros(512, 4)}, path)
    with pytest.raises(ArcError, match=r"markov_w1\.weight is unexpected"):
        engine_for(tiny_qwen3, draft=str(tmp_path))


@pytest.mark.parametrize("variant", ["dflash", "dflash2", "dspark"])
def test_the_plan_counts_its_weights(tmp_path, variant):
    target = checkpoints.write(tmp_path / "target", "qwen3")
    drafter = write(tmp_path / "drafter", target, variant)
    engine = engine_for(target, draft=str(drafter), mtp_depth=2, dummy_weights=True)
    held = sum(each.numel() for each in engine.runner.verifier.drafter.network.parameters())
    assert held == sum(each.numel() for each in load_file(drafter / "model.safetensors").values())
    assert engine.config.drafting.plan.spec.parameters == pytest.approx(held, rel=0.02)
