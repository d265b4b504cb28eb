"""Tiny models of every kind, and the features that they can be served with.

`python -m tests.server.combinations` rewrites the table in docs/combinations.md.
"""

import functools
import tempfile
from pathlib import Path

from arc.testing import block_drafter, checkpoints
from arc.testing.adapters import lora_option, write_adapters
from arc.testing.harness import config_for
from arc.types.errors import ArcError
from tests.chat import tiny_tokenizer
from tests.deepseek4.published_format import BLOCKS, save, write_published
from tests.families import quantise, test_gemma3n, test_gemma4
from tests.families.test_decoders import MIXTURE, SLIDING
from tests.families.test_near_llama import CONFIGS
from tests.qwen3_5 import support as qwen3_5

PAGE = Path(__file__).parents[2] / "docs/combinations.md"
WIDE = {"intermediate_size": 256}  # so that two ranks can share out groups of 128


def write_v4(folder):
    """Unquantised, and with an MTP block, which transformers would not save."""
    save(folder, write_published(folder), **BLOCKS)


FAMILIES = {
    "Qwen3": lambda folder: checkpoints.write(folder, "qwen3", **WIDE | SLIDING),
    "Qwen3-MoE": lambda folder: checkpoints.write(folder, "qwen3_moe", **WIDE | MIXTURE),
    "Mistral": lambda folder: checkpoints.write(folder, "mistral", **WIDE | CONFIGS["mistral"]),
    "Granite-MoE": lambda folder: checkpoints.write(folder, "granitemoe", **CONFIGS["granitemoe"]),
    "Qwen3.5": lambda folder: qwen3_5.write(folder, **WIDE),
    "Qwen3.5-MoE": lambda folder: qwen3_5.write(folder, mixture=True),
    "Gemma 3n": test_gemma3n.write,
    "Gemma 4 MoE": lambda f: test_gemma4.write(
        f, test_gemma4.MIXTURE | WIDE | {"moe_intermediate_size": 128}
    ),
    "DeepSeek V4": write_v4,
}


class Model:
    """One family's files, each written when it is first needed."""

    def __init__(self, root, family):
        self.root, self._write = root, FAMILIES[family]

    @functools.cached_property
    def plain(self):
        return self._with_weights("plain")

    @functools.cached_property
    def nvfp4(self):
        return self._with_tokenizer(quantise.write(self._with_weights("twin"), "nvfp4"))

    @functools.cached_property
    def draft_model(self):
        return self._with_tokenizer(checkpoints.write(self._folder("draft"), "qwen3", num_hidden_layers=1))

    @functools.cached_property
    def drafter(self):
        return block_drafter.write(self._folder("drafter"), self.plain)

    @functools.cached_property
    def adapters(self):
        return write_adapters(self.root / "adapters", self.plain)

    def _folder(self, name):
        (self.root / name).mkdir(parents=True)
        return self.root / name

    def _with_weights(self, name):
        self._write(folder := self._folder(name))
        return self._with_tokenizer(folder)

    def _with_tokenizer(self, folder):
        tiny_tokenizer.save(folder)
        return folder


# Each axis has its choices, as the engine options that they set. Its first is the plain one.
AXES = {
    "weights": {
        "": lambda model: {},
        "NVFP4": lambda model: {"model": model.nvfp4},
        "`--quantize fp8`": lambda model: {"quantize": "fp8"},
        "`--expert-bits`": lambda model: {"expert_bits": 3},
    },
    "cache": {
        "": lambda model: {"pa_cache_type": "auto"},
        "TurboQuant": lambda model: {"pa_cache_type": "turboquant"},
        "`f8e4m3`": lambda model: {"pa_cache_type": "f8e4m3"},
    },
    "drafter": {
        "": lambda model: {},
        "`ngram`": lambda model: {"draft": "ngram", "mtp_depth": 3},
        "MTP": lambda model: {"mtp_depth": 2},
        "Draft model": lambda model: {"draft": str(model.draft_model), "mtp_depth": 2},
        "Block drafter": lambda model: {"draft": str(model.drafter), "mtp_depth": 3},
    },
    "adapters": {"": lambda model: {}, "LoRA": lambda model: {"lora": lora_option(model.adapters)}},
    "host tier": {"": lambda model: {}, "Host tier": lambda model: {"pa_host_memory_mb": 64}},
    "ranks": {"": lambda model: {}, "`--tp`": lambda model: {"tp": 2}},
}


def options_for(model, choices):
    options = {"model": model.plain}
    for axis, choice in choices.items():
        options |= AXES[axis][choice](model)
    return options


def refusal(options):
    """The reason for which start-up refuses these options, if it does."""
    try:
        config_for(**options)
    except ArcError as error:
        return str(error)
    return None


def table(models):
    features = [(axis, choice) for axis, choices in AXES.items() for choice in choices if choice]
    rows = [["", *models], ["---"] * (1 + len(models))]
    for axis, choice in features:
        refusals = (refusal(options_for(model, {axis: choice})) for model in models.values())
        rows.append([choice, *("-" if reason else "yes" for reason in refusals)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def all_models(root):
    return {family: Model(root / str(number), family) for number, family in enumerate(FAMILIES)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        PAGE.write_text(PAGE.read_text().partition("|")[0] + table(all_models(Path(folder))))
