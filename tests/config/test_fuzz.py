"""A seeded fuzz of the config readers: any file is accepted, or refused with a message.

FUZZ_ROUNDS multiplies the number of cases.
"""

import copy
import json
import os
import random
from contextlib import suppress
from pathlib import Path

import pytest

from arc.cli import load_command
from arc.config.options import EngineOptions
from arc.config.resolve import EngineConfig, resolve
from arc.system import messages
from arc.types.errors import ArcError
from arc.weights.checkpoint import Checkpoint
from arc.weights.generation import SAMPLING_KEYS
from tests.config.support import SMALL, arc, install_driver, model_folder
from tests.config.test_checkpoint_files import FP8, GEMMA, V4, YARN
from tests.families.test_decoders import MIXTURE, SLIDING

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    128,
    0.5,
    1e-320,
    1e308,
    2**31 - 1,
    2**40,
    10**30,
    10**400,
    float("nan"),
    float("inf"),
]
VALUES = [
    *NUMBERS,
    None,
    True,
    False,
    "",
    "x",
    "7",
    "fp8",
    "\ud800",
    [],
    [[]],
    [None],
    [1, "a"],
    {},
    {"a": {}},
]
RARE_KEYS = [
    *(
        "rope_theta",
        "rope_scaling",
        "rope_parameters",
        "partial_rotary_factor",
        "original_max_position_embeddings",
    ),
    *("text_config", "quantization_config", "modules_to_not_convert", "arc_experts", "dtype", "eos_token_id"),
    *(
        "layer_types",
        "mlp_layer_types",
        "compress_rates",
        "num_local_experts",
        "main",
        "type",
        "build_context",
    ),
]
CONFIGS = {
    "llama": SMALL
    | {"model_type": "llama", "rope_scaling": YARN, "quantization_config": {"quant_method": "awq"}},
    "qwen3": SMALL | SLIDING | {"rope_parameters": YARN, "quantization_config": FP8},
    "qwen3_moe": SMALL
    | MIXTURE
    | {"model_type": "qwen3_moe", "arc_experts": {"format": "arc-experts/1", "bits": 3}},
    "gemma3n": {
        "model_type": "gemma3n",
        "text_config": GEMMA | {"rope_parameters": {"full_attention": YARN}},
    },
    "deepseek_v4": V4 | {"num_hidden_layers": 4},
}


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from containers(inner)


def mutated(content, rng):
    """A JSON file with a few values replaced, removed or added, and now and then cut short."""
    content = copy.deepcopy(content)
    for _ in range(rng.randint(1, 2)):
        place = rng.choice([content, *filter(None, containers(content))])
        key = rng.choice(
            [*place, *rng.sample(RARE_KEYS, 3)] if isinstance(place, dict) else range(len(place))
        )
        place[key] = copy.deepcopy(rng.choice(VALUES))
        if rng.random() < 0.1:
            del place[key]
    text = json.dumps(content)
    return text[: rng.randrange(len(text))] if rng.random() < 0.03 else text


@pytest.mark.parametrize("family", CONFIGS)
def test_config_json(family, tmp_path, monkeypatch):
    install_driver(monkeypatch)
    rng, folder, accepted = random.Random(family), model_folder(tmp_path), 0
    for _ in range(300 * ROUNDS):
        Path(folder, "config.json").write_text(mutated(CONFIGS[family], rng))
        with suppress(ArcError):
            config = resolve(EngineOptions(model_id=folder), {})
            assert all(token >= 0 for token in config.checkpoint.eos_token_ids)
            assert messages.decode(messages.encode(config), EngineConfig).spec == config.spec
            accepted += 1
    assert 10 < accepted < 290 * ROUNDS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "generation_config",
            dict.fromkeys(SAMPLING_KEYS, 1) | {"do_sample": True, "max_new_tokens": 9, "num_beams": 1},
        ),
        ("tokenizer_config", {"eos_token": {"content": "a"}}),
        ("tokenizer", {"added_tokens": [{"id": 1, "content": "b"}], "model": {"vocab": [["a", 0.0]]}}),
        ("model.safetensors.index", {"weight_map": {"a": "1.safetensors"}}),
    ],
)
def test_the_other_json_files(name, content, tmp_path):
    rng, folder, accepted = random.Random(name), model_folder(tmp_path), 0
    Path(folder, "tokenizer_config.json").write_text('{"eos_token": "a"}')
    Path(folder, "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    for _ in range(200 * ROUNDS):
        Path(folder, f"{name}.json").write_text(mutated(content, rng))
        with suppress(ArcError):
            checkpoint = Checkpoint.open(folder)
            checkpoint.check_weights()
            messages.encode([checkpoint.generation_defaults, checkpoint.eos_token_ids])
            accepted += 1
    assert 10 < accepted < 200 * ROUNDS


TOML_VALUES = [
    *("0", "1", "-1", "64", "1.5", "1e400", "nan", "9" * 30, "9" * 5000, "true", "1979-05-27", "07:32:00"),
    *(
        '""',
        '"auto"',
        '"\\u0000"',
        '"~nobody/x"',
        "'{}'",
        "[]",
        "[1, 2]",
        "[[1]]",
        "[" * 2000,
        "{}",
        "{a = nan}",
    ),
    *("{a = 1979-05-27}", "“x”", '"open'),
]


def test_the_toml_file(tmp_path):
    rng, path, statuses = random.Random(0), tmp_path / "arc.toml", set()
    folder = model_folder(tmp_path)
    keys = [param.opts[-1][2:] for name in ("serve", "bench", "run") for param in load_command(name).params]
    keys += ["ARC_OVERLAP", "flags", "serve", "a.b", '""']
    for _ in range(400 * ROUNDS):
        lines = [f"{rng.choice(keys)} = {rng.choice(TOML_VALUES)}" for _ in range(rng.randint(1, 2))]
        lines.insert(
            rng.randint(0, 2), rng.choice(["", "", "[serve]", "[bench]", "[flags]", "[[serve]]", "[x.y]"])
        )
        path.write_text("\n".join(lines), encoding=rng.choice(["utf-8", "utf-8", "utf-16", "cp1252"]))
        # With a folder and this drafter, nothing that the file says can lead to the hub.
        result = arc("flags", "-m", folder, "--draft", "ngram", "--config", path)
        assert result.exit_code == 0 or "Error: " in result.stderr
        statuses.add(result.exit_code)
    assert {0, 2} <= statuses
