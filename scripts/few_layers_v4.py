"""Writes a DeepSeek V4 config.json with only some kinds of layer, to measure it with --dummy-weights.

python scripts/few_layers_v4.py SOURCE FOLDER 4,128
"""

import json
from pathlib import Path
from typing import TextIO

import click


@click.command(help=__doc__)
@click.argument("source", type=click.File())
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("ratios", type=lambda text: [int(ratio) for ratio in text.split(",")])
def main(source: TextIO, folder: Path, ratios: list[int]) -> None:
    if (folder / "config.json").exists():
        raise click.ClickException(f"{folder / 'config.json'} exists already")
    changes = {"num_hidden_layers": len(ratios), "compress_ratios": ratios, "num_hash_layers": 1}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.load(source) | changes, indent=2))


if __name__ == "__main__":
    main()
