"""Writes a DeepSeek V4 config.json with only some kinds of layer, to measure it with --dummy-weights.

python scripts/few_layers_v4.py SOURCE FOLDER 4,128
"""

import json
import sys
from pathlib import Path


def main(source: str, folder: str, ratios: str) -> None:
    kinds = [int(ratio) for ratio in ratios.split(",")]
    config = json.loads(Path(source).read_text())
    config |= {"num_hidden_layers": len(kinds), "compress_ratios": kinds, "num_hash_layers": 1}
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
