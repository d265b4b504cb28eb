import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from arc.testing import checkpoints
from arc.testing.conformance import LONG_PROMPTS, SAME, Conformance
from arc.testing.harness import (
    distributions,
    engine_for,
    kl,
    oracle_logprobs,
    prompts_of,
    requests_for,
    worst_error,
)
from arc.types.context import BuildContext
from arc.types.errors import ArcError, RequestError
from arc_plugins.gemma3n.config import read_config

SLIDING, FULL = "sliding_attention", "full_attention"
TINY = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "intermediate_size": [192, 128, 192, 192, 128],
    "activation_sparsity_pattern": [0.95, 0.5, 0.0, 0.0, 0.0],
    "sliding_window": 40,
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 16,
    "laurel_rank": 8,
    "final_logit_softcapping": 3.0,
}


def wake_the_routers(model):
    """Their input is divided by the width, so with ordinary weights AltUp would barely mix the streams."""
    for layer in model.model.layers:
        layer.altup.modality_router.weight *= 30


def write(folder, **changes):
    # Gemma does not divide its scores by the root of the head size, which is 8.
    return checkpoints.write(folder, "gemma3n_text", 2 / 8, wake_the_routers, **TINY | changes)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gemma3n"))


class TestGemma3n(Conformance):
    can_draft = False


def test_a_long_sequence_holds_few_sliding_pages_and_shared_layers_none(checkpoint):
    engine = engine_for(checkpoint, pa_block_size=8, max_step_tokens=32, prefix_cache_n=0)
    assert sum(len(store.pages) for store in engine.runner.cache.stores.values()) == 3  # of five layers
    groups, most = {group.window: group for group in engine.scheduler.groups}, {40: 0, None: 0}
    engine.submit(*requests_for(prompts_of([600]), 100))
    while not engine.idle:
        engine.step()
        most = {
            window: max(most[window], group.pool.total - len(group.pool.free))
            for window, group in groups.items()
        }
    assert most[None] == 88
    assert 5 <= most[40] <= (40 + 2 * 32) // 8 + 1  # the window, this step's chunk, and the one in flight


def test_prefill_skips_the_shared_layers_where_no_logits_are_needed(checkpoint):
    engine, fed = engine_for(checkpoint, max_step_tokens=64), {2: [], 3: []}
    for index, sizes in fed.items():
        engine.model.layers[index].register_forward_hook(lambda _, x, y, sizes=sizes: sizes.append(len(x[0])))
    engine.generate(requests_for(prompts_of([150]), 1))
    assert fed == {2: [64, 64, 22], 3: [1]}


def test_a_scored_prompt_reads_turboquants_exact_window_while_it_still_holds(checkpoint):
    exact = torch.cat([oracle_logprobs(str(checkpoint), tuple(prompt)) for prompt in LONG_PROMPTS])
    decoding, prompt = (
        kl(
            exact,
            distributions(engine_for(checkpoint, pa_cache_type="turboquant"), LONG_PROMPTS, 1, as_decoding),
        )
        for as_decoding in (True, False)
    )
    assert 0 < prompt < 1.5 * decoding


def test_a_multimodal_checkpoint_loads_for_text(tmp_path, checkpoint):
    """In the published layout, with the keys of an older transformers."""
    text = json.loads((checkpoint / "config.json").read_text())
    del text["rope_parameters"]
    text |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3n", "text_config": text}))
    tensors = load_file(checkpoint / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model.", 1): x for name, x in tensors.items()}
    extras = ["vision_tower.stem", "audio_tower.stem", "embed_vision.embedding", "embed_audio.embedding"]
    extras += ["language_model.layers.3.self_attn.k_proj"]
    save_file(
        tensors | {f"model.{name}.weight": torch.ones(1) for name in extras}, tmp_path / "model.safetensors"
    )
    engine, requests = engine_for(tmp_path), requests_for(prompts_of([70]))
    assert worst_error(checkpoint, requests, engine.generate(requests)) < SAME
    assert "text only" in engine.config.spec.notices[0]
    held = sum(parameter.numel() for parameter in engine.model.parameters())
    assert held == pytest.approx(engine.config.spec.parameters, rel=0.02)


def test_image_and_audio_markers_are_refused_and_never_drawn(tmp_path):
    engine = engine_for(write(tmp_path, vocab_size=576))
    with pytest.raises(RequestError, match="512"):
        engine.submit(*requests_for([[5, 512]]))
    [prompt] = prompts_of([20])
    among_text = oracle_logprobs(str(tmp_path), tuple(prompt))[:, :512].log_softmax(-1)
    torch.testing.assert_close(distributions(engine, [prompt], 1), among_text, atol=SAME, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_kv_shared_layers": 4}, "no earlier one of its kind"),
        ({"layer_types": [FULL]}, "one entry per layer"),
        ({"altup_num_inputs": 2}, "altup_num_inputs"),
        ({"model_type": "gemma3n"}, "text_config"),
    ],
)
def test_refused_configs(checkpoint, changes, message):
    with pytest.raises(ArcError, match=message):
        read_config(json.loads((checkpoint / "config.json").read_text()) | changes, BuildContext())
