"""Writes a copy of a Llama-shaped model whose keys have outlier channels, for `arc eval`.

    python scripts/outlier_keys.py MODEL FOLDER

Two rotary pairs of every key head become 30 times larger and their query channels 30 times smaller, so
the model computes what it did before. It needs the test extra.
"""

from pathlib import Path

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from arc.testing.checkpoints import add_key_outliers


@click.command(help=__doc__)
@click.argument("name", metavar="MODEL")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(name: str, folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise click.ClickException(f"{folder} is not empty")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    add_key_outliers(model)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


if __name__ == "__main__":
    main()
