"""Tiny checkpoints in the published formats, written from the formats' definitions alone."""

import json
import re

import torch
from safetensors.torch import save_file

from arc.models.loading import checkpoint_tensors
from arc.weights import load
from tests.deepseek4.support import FLASH, PUBLISHED, TINY, random_model

# Whole blocks of 128, also on each of two ranks, so the weights stay packed.
BLOCKS = {
    "hidden_size": 256,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "head_dim": 128,
    "moe_intermediate_size": 256,
}
# Several blocks each way and a partial one, so the weights are expanded.
ODD = {"hidden_size": 160, "q_lora_rank": 256}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def listing():
    for line in (PUBLISHED / "tensors.tsv").read_text().splitlines()[1:]:
        name, dtype, shape = line.split("\t")
        for expert in range(256 if "{E}" in name else 1):
            yield name.replace("{E}", str(expert)), dtype, tuple(map(int, shape.split(",")))


def kind_of(name):
    return re.sub(r"\d+\.", "N.", name.replace("w1.", "w3.").replace("w2.", "w3."))


def write_published(folder, base=False, shape=BLOCKS, **config):
    """Each tensor takes the type that its like has in V4-Flash. Returns the tensors that these stand for."""
    types, stored, exact = {kind_of(name): dtype for name, dtype, _ in listing()}, {}, {}
    torch.manual_seed(0)
    for name, tensor in checkpoint_tensors(random_model(mtp=True, **shape)).items():
        dtype = types[kind_of(name)]
        if dtype not in ("I8", "F8_E4M3"):
            stored[name] = tensor.to(load.DTYPES[dtype], copy=True)
            exact[name] = stored[name].to(tensor.dtype, copy=True)
            continue
        row, column = torch.meshgrid(*map(torch.arange, tensor.shape), indexing="ij")
        if dtype == "I8" and not base:
            codes, row, column = torch.randint(16, tensor.shape), row, column // 32
            stored[name] = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
            values = E2M1[codes]
        else:
            stored[name] = (3 * torch.randn(tensor.shape)).to(torch.float8_e4m3fn)
            values, row, column = stored[name].float(), row // 128, column // 128
        exponents = torch.randint(-7, -4, (row.max() + 1, column.max() + 1))
        scales = 2.0**exponents if base else (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
        stored[name.replace(".weight", ".scale")] = scales
        exact[name] = values * 2.0 ** exponents[row, column]
    save(folder, stored, quantization_config=FLASH["quantization_config"], **shape, **config)
    return exact


def save(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(TINY | config))
    return folder
