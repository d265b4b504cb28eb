"""Compares the rate of decoding under a JSON schema with the free rate, in one engine.

The model needs a tokenizer: with --dummy-weights, see dummy_tokenizer.py. The schema is of an endless list,
so that no answer ends early. The rate is that of the steps in which all the sequences are generating.
"""

import json
import random
import time
from statistics import median

import click

from arc.chat.grammar import reply_grammar
from arc.cli.options import engine_options
from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.engine.engine import Engine
from arc.engine.status import Counters
from arc.system.logs import configure_logging
from arc.types.request import Request, Sampling

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "notes": {"type": "string", "maxLength": 200},
    },
    "required": ["name", "age", "role", "notes"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 200}
PROMPT_TOKENS = 144


def measure(engine: Engine, batch: int, tokens: int, grammar: str | None) -> tuple[float, Counters]:
    """Tokens per second, and what the counters gained meanwhile."""
    for i in range(batch):
        prompt = random.Random(i).choices(range(engine.limits.vocab_size), k=PROMPT_TOKENS)
        sampling = Sampling(temperature=1, seed=i)
        engine.submit(
            Request(
                id=str(i), prompt=prompt, max_tokens=tokens, sampling=sampling, ignore_eos=not grammar,
                grammar=grammar, cohort="all",
            )
        )  # fmt: skip
    begun: set[str] = set()
    while len(begun) < batch:
        begun.update(output.id for output in engine.step())
    before, began, outputs = engine.status().counters, time.perf_counter(), engine.step()
    while not any(output.finish_reason for output in outputs):
        outputs = engine.step()
    seconds, gained = time.perf_counter() - began, engine.status().counters.since(before)
    if error := next((output.error for output in outputs if output.error), None):
        raise click.ClickException(error)
    while not engine.idle:  # those whose masks came late
        engine.step()
    return gained.generated_tokens / seconds, gained


@click.command(help=__doc__)
@click.option("--batch", default=32, show_default=True)
@click.option("--tokens", default=256, show_default=True, help="Of each answer.")
@click.option("--repeats", default=3, show_default=True)
@engine_options
def main(options: EngineOptions, batch: int, tokens: int, repeats: int) -> None:
    configure_logging()
    config = resolve(options)
    if (tokenizer := config.checkpoint.file("tokenizer.json")) is None:
        raise click.ClickException(f"{options.model_id} has no tokenizer.json")
    engine = Engine(config)
    engine.grammars.load_tokenizer(tokenizer.read_text(), engine.limits.vocab_size)
    rates: dict[str, list[float]] = {"free": [], "schema": []}
    for _ in range(repeats):
        for name, grammar in (("free", None), ("schema", reply_grammar(str, SCHEMA))):
            rate, counters = measure(engine, batch, tokens, grammar)
            rates[name].append(round(rate, 1))
    shown = ("steps", "decoded_sequences", "accepted_tokens", "forced_tokens", "late_masks")
    ratio = round(median(rates["schema"]) / median(rates["free"]), 3)
    click.echo(json.dumps({"tok_s": rates, "ratio": ratio, **{name: counters[name] for name in shown}}))
    engine.close()


if __name__ == "__main__":
    main()
