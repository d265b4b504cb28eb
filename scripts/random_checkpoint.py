"""Writes safetensors shards of random weights beside an unquantised model's config.json, to time loading.

python scripts/random_checkpoint.py FOLDER
"""

from pathlib import Path

import click
import torch

from arc.config.machine import resolve_machine
from arc.config.options import EngineOptions
from arc.config.resolve import resolve_model
from arc.engine.build import build_model
from arc.models.loading import checkpoint_tensors
from arc.weights.checkpoint import Checkpoint
from arc.weights.save import save_shards


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    if any(folder.glob("*.safetensors")) or not (folder / "config.json").exists():
        raise click.ClickException(f"{folder} must hold a config.json, and no weights")
    config = resolve_model(resolve_machine(EngineOptions(device="cpu")), Checkpoint.open(str(folder)))
    tensors = list(checkpoint_tensors(build_model(config)).items())
    noise = torch.randn(2**20).mul(0.02).bfloat16()
    save_shards(
        folder,
        ((name, noise.repeat(-(-x.numel() // len(noise)))[: x.numel()].view(x.shape)) for name, x in tensors),
    )


if __name__ == "__main__":
    main()
