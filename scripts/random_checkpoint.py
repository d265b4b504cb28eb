"""Writes safetensors shards of random weights beside an unquantised model's config.json, to time loading.

python scripts/random_checkpoint.py FOLDER
"""

import json
import sys
from pathlib import Path

import torch

from arc.plugins.discovery import find_family
from arc.weights.save import save_shards

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    config = json.loads((folder / "config.json").read_text())
    with torch.device("meta"):
        tensors = list(find_family(config["model_type"]).build(config).checkpoint_tensors().items())
    noise = torch.randn(2**20).mul(0.02).bfloat16()
    save_shards(
        folder,
        ((name, noise.repeat(-(-x.numel() // len(noise)))[: x.numel()].view(x.shape)) for name, x in tensors),
    )
