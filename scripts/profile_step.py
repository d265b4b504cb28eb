"""Where a step's time goes on a GPU, and how long the host takes to plan, launch and read a decode step.

python scripts/profile_step.py -m MODEL --dummy-weights --cell 1 144 --cell 32 8192 --prefill 8 2048
"""

import math
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import click
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from arc.cli.options import engine_options
from arc.cli.output import print_table
from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.engine.engine import Engine
from arc.system.logs import configure_logging
from arc.testing.harness import prompts_of, requests_for

STEPS = 20
Cells = tuple[tuple[int, int], ...]


def host_seconds(engine: Engine) -> float:
    """With the device idle beforehand, the step has nothing to wait for."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    engine.step()
    return time.perf_counter() - began


def print_kernels(engine: Engine, steps: int = STEPS) -> None:
    """Kernels overlap while they wait for each other, so each is charged from the end of the one before."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(steps):
            engine.step()
        torch.cuda.synchronize()
    kernels = sorted(
        (e.time_range.end, e.name[:60]) for e in trace.events() if e.device_type == DeviceType.CUDA
    )
    times, calls = Counter[str](), Counter(name for _, name in kernels)
    for (before, _), (end, name) in pairwise(kernels):
        times[name] += end - before
    rows = [
        (name, f"{calls[name] / steps:.0f}", f"{spent / steps:.1f}", f"{spent / times.total():.1%}")
        for name, spent in times.most_common()
    ]
    print_table([("KERNEL", "CALLS", "US A STEP", "SHARE"), *rows])


def print_prefill(engine: Engine, batch: int, length: int) -> None:
    prompts = prompts_of([length] * batch, batch + length + 1, engine.limits.vocab_size)
    for request in requests_for(prompts, 1, logprobs=None):
        engine.submit(request)
    print_kernels(engine, math.ceil(batch * length / engine.config.max_step_tokens))
    while not engine.idle:
        engine.step()


@contextmanager
def decoding(engine: Engine, batch: int, length: int) -> Iterator[None]:
    if batch > engine.config.max_seqs or batch * (length + 4 * STEPS) > engine.status().cache.tokens:
        raise click.UsageError(f"{batch} sequences of {length} tokens do not fit: see --max-seqs")
    prompts = prompts_of([length] * batch, batch + length, engine.limits.vocab_size)
    requests = requests_for(prompts, 16 * STEPS, logprobs=None, cohort="all")
    for request in requests:
        engine.submit(request)
    settled = engine.status().counters.decode_steps + 3
    while engine.status().counters.decode_steps < settled:
        engine.step()
    yield
    for request in requests:
        engine.cancel(request.id)
    engine.generate([])


@click.command(help=__doc__)
@click.option(
    "--cell",
    "cells",
    type=(int, int),
    multiple=True,
    default=[(1, 144)],
    help="Sequences, and tokens in each.",
)
@click.option("--prefill", "prefills", type=(int, int), multiple=True, help="Prompts, and tokens in each.")
@engine_options
def main(options: EngineOptions, cells: Cells, prefills: Cells) -> None:
    configure_logging()
    engine = Engine(resolve(options))
    if not engine.config.gpu:
        raise click.UsageError("there is no GPU to profile")
    for batch, length in cells:  # all of these first: once the profiler has run, launches stay slower
        with decoding(engine, batch, length):
            host = statistics.median(host_seconds(engine) for _ in range(STEPS))
        click.echo(f"B={batch} prompt={length}: the host takes {host * 1e6:.0f} us a step")
    for batch, length in cells:
        with decoding(engine, batch, length):
            click.echo(f"\nB={batch} prompt={length}")
            print_kernels(engine)
    for batch, length in prefills:
        click.echo(f"\nprefill of {batch} x {length}")
        print_prefill(engine, batch, length)


if __name__ == "__main__":
    main()
