"""Times the first token of a prompt: cold, from the GPU's cache, and from the host tier alone.

python scripts/host_hit.py -m MODEL --dummy-weights --pa-host-memory-mb 4096 --tokens 32768
"""

import time

import click

from arc.cli.options import engine_options
from arc.cli.output import print_table
from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.engine.engine import Engine
from arc.system.logs import configure_logging
from arc.testing.harness import prompts_of, requests_for
from arc.testing.host_tier import evict_from_device
from arc.types.request import Request


def first_token(engine: Engine, request: Request) -> tuple[object, ...]:
    """The milliseconds to it, the tokens that only the host had, and its logprob."""
    before, began = engine.status().counters, time.perf_counter()
    engine.submit(request)
    while not (outputs := engine.step()):
        pass
    milliseconds = 1000 * (time.perf_counter() - began)
    engine.generate([])
    from_host = engine.status().counters.since(before).host_hit_tokens
    return f"{milliseconds:.1f}", from_host, outputs[0].logprobs[0].logprob


@click.command(help=__doc__)
@click.option("--tokens", default=32768, help="The prompt's length.")
@engine_options
def main(options: EngineOptions, tokens: int) -> None:
    configure_logging()
    if not options.pa_host_memory_mb:
        raise click.UsageError("give --pa-host-memory-mb")
    engine = Engine(resolve(options))
    [request] = requests_for(prompts_of([tokens], vocab=engine.limits.vocab_size), 1)
    rows = [("cold", *first_token(engine, request)), ("GPU", *first_token(engine, request))]
    for _ in range(3):
        evict_from_device(engine)
        rows.append(("host", *first_token(engine, request)))
    print_table([("FROM", "MS", "HOST TOKENS", "LOGPROB"), *rows])


if __name__ == "__main__":
    main()
