"""The stored tensors decide, however they were saved."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from arc.testing import checkpoints
from arc.testing.harness import distributions, engine_for, prompts_of, requests_for, worst_error
from arc.types.errors import ArcError
from tests.config.support import arc
from tests.families import test_gemma3n
from tests.families.test_decoders import MIXTURE

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def resaved(source, folder, change):
    shutil.copytree(source, folder)
    save_file(change(load_file(source / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


def logprobs(folder, **options):
    return distributions(engine_for(folder, **options), prompts_of([9]), 1)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("tied"), "llama", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("moe"), "qwen3_moe", **MIXTURE)


@pytest.mark.parametrize("family", ["llama", "gemma3n"])
def test_a_stored_head_that_differs_is_used(tied, tmp_path, family):
    source = tied if family == "llama" else test_gemma3n.write(tmp_path / "tied")
    folder = resaved(source, tmp_path / "head", lambda stored: stored | {HEAD: stored[EMBEDDING].flip(0)})
    requests = requests_for(prompts_of([9]), 2)
    assert worst_error(folder, requests, engine_for(folder).generate(requests)) < 1e-3
    assert not torch.allclose(logprobs(folder), logprobs(source), atol=0.1)


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored | {HEAD: stored[EMBEDDING].clone()},
        lambda stored: {name.replace(EMBEDDING, HEAD): tensor for name, tensor in stored.items()},
        lambda stored: {f"_orig_mod.{name}": tensor for name, tensor in stored.items()},
        lambda stored: {f"module._orig_mod.{name}": tensor for name, tensor in stored.items()},
        lambda stored: {
            name.replace(".mlp", "._checkpoint_wrapped_module.mlp"): t for name, t in stored.items()
        },
    ],
    ids=["a copy of the table", "only the head", "compiled", "DDP", "checkpointed"],
)
def test_other_arrangements_are_the_same_tied_model(tied, tmp_path, change):
    folder = resaved(tied, tmp_path / "model", change)
    assert engine_for(folder).runner.model.lm_head is None
    assert torch.equal(logprobs(folder), logprobs(tied))


def test_stacked_experts_load_and_convert(mixture, tmp_path):
    from transformers import AutoModelForCausalLM

    stacked = tmp_path / "stacked"
    AutoModelForCausalLM.from_pretrained(mixture).save_pretrained(stacked, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(stacked / "model.safetensors")
    assert torch.equal(logprobs(stacked), logprobs(mixture))

    (stacked / "additional_chat_templates").mkdir()
    (stacked / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert arc("convert", "-m", stacked, "--expert-bits", 3, tmp_path / "small").exit_code == 0
    assert (tmp_path / "small/additional_chat_templates/tool_use.jinja").read_text() == "tools"
    assert torch.equal(logprobs(tmp_path / "small"), logprobs(mixture, expert_bits=3))

    config = json.loads((stacked / "config.json").read_text())
    with pytest.raises(ArcError, match="not 4 experts"):
        engine_for(
            stacked, hf_overrides={key: 4 for key in ("num_experts", "num_local_experts") if key in config}
        )
