"""Writes safetensors shards of random weights beside an unquantised model's config.json, to time loading.

python scripts/random_checkpoint.py FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from arc.plugins.discovery import find_family

SHARDS = 5

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    config = json.loads((folder / "config.json").read_text())
    with torch.device("meta"):
        tensors = list(find_family(config["model_type"]).build(config).checkpoint_tensors().items())
    noise, files = torch.randn(2**20).mul(0.02).bfloat16(), {}
    for shard in range(SHARDS):
        file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        values = {
            name: noise.repeat(-(-tensor.numel() // len(noise)))[: tensor.numel()].view(tensor.shape)
            for name, tensor in tensors[shard::SHARDS]
        }
        save_file(values, folder / file)
        files |= dict.fromkeys(values, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
