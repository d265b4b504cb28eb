"""Writes safetensors shards of random weights beside an unquantised model's config.json, to time loading.

python scripts/random_checkpoint.py FOLDER
"""

import json
from pathlib import Path

import click
import torch

from arc.plugins.discovery import find_family
from arc.weights.save import save_shards


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    if any(folder.glob("*.safetensors")) or not (folder / "config.json").exists():
        raise click.ClickException(f"{folder} must hold a config.json, and no weights")
    config = json.loads((folder / "config.json").read_text())
    with torch.device("meta"):
        tensors = list(find_family(config["model_type"]).build(config).checkpoint_tensors().items())
    noise = torch.randn(2**20).mul(0.02).bfloat16()
    save_shards(
        folder,
        ((name, noise.repeat(-(-x.numel() // len(noise)))[: x.numel()].view(x.shape)) for name, x in tensors),
    )


if __name__ == "__main__":
    main()
