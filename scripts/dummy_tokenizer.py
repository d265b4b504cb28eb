"""Writes a tokenizer beside a config.json, in which every id is text.

With --dummy-weights a model emits any id, and a server without a tokenizer would skip the cost of decoding.
"""

import json
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase

import click
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    for name in ("tokenizer.json", "tokenizer_config.json"):
        if (folder / name).exists():
            raise click.ClickException(f"{folder / name} exists already")
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    single_bytes = sorted(pre_tokenizers.ByteLevel.alphabet())
    # Ġ is how a byte-level vocabulary writes a space.
    words = ("Ġ" + "".join(word) for length in count(1) for word in product(ascii_lowercase, repeat=length))
    pieces = [*single_bytes, *islice(words, size - len(single_bytes))]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))


if __name__ == "__main__":
    main()
