"""The options that every command with an engine shares."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click
from click.core import ParameterSource

from arc.cli.config_file import FILE_FLAGS, config_option
from arc.config.options import CACHE_SIZES, CHOICES, DEFAULT_MODEL, EngineOptions

model_option = click.option(
    "-m",
    "--model-id",
    default=DEFAULT_MODEL,
    show_default=True,
    metavar="MODEL",
    help="A hub name or a folder.",
)
device_option = click.option(
    "--device",
    type=click.Choice(CHOICES["device"]),
    default="auto",
    help="auto, the default: a GPU if there is one.",
)
ENGINE_OPTIONS = (
    model_option,
    click.option(
        "--dummy-weights/--no-dummy-weights",
        help="Use random weights, made on the device. Needs only config.json.",
    ),
    device_option,
    click.option(
        "--dtype",
        type=click.Choice(CHOICES["dtype"]),
        default="auto",
        help="auto, the default: the checkpoint's type on a GPU, float32 on the CPU.",
    ),
    click.option(
        "--tp",
        type=int,
        metavar="N",
        help="Split the model over N GPUs. Default 1; under torchrun, the ranks that it started.",
    ),
    click.option(
        "--expert-bits",
        type=int,
        metavar="3|2",
        help="Requantise the routed experts while loading, which loses accuracy. Default: as stored.",
    ),
    click.option(
        "--pa-cache-type",
        type=click.Choice(CHOICES["pa_cache_type"]),
        metavar="TYPE",
        help="Unset means turboquant on a GPU (if the model's heads allow it) and auto on the CPU. The paged "
        "cache's format: turboquant (4-bit keys, 3-bit values), turboquant-4 (4, 4), turboquant-3 (3, 3), "
        "turboquant-aggressive (3, 2), f8e4m3, or auto, which is unquantised and not the same as unset. "
        "ARC_TURBOQUANT_KV has no say over it.",
    ),
    click.option(
        "--paged-attn",
        type=click.Choice(CHOICES["paged_attn"]),
        default="auto",
        help="auto, the default, is on. off is the eager cache: one reservation per sequence, "
        "no prefix cache, and unquantised unless ARC_TURBOQUANT_KV=1.",
    ),
    click.option(
        "--pa-context-len", type=int, metavar="TOKENS", help="Size the cache in tokens, over all sequences."
    ),
    click.option(
        "--pa-memory-mb",
        type=int,
        metavar="MB",
        help="Size the cache in megabytes. On the CPU the default is at most 2048.",
    ),
    click.option(
        "--pa-memory-fraction",
        type=float,
        metavar="SHARE",
        help="Size the cache so that this share of the GPU's memory is in use. On a GPU the default is 0.9.",
    ),
    click.option(
        "--pa-block-size",
        type=int,
        metavar="TOKENS",
        help="Tokens in a page. Default 64; TurboQuant takes 32 or 64.",
    ),
    click.option(
        "--max-seqs",
        type=int,
        metavar="N",
        help="Most sequences in a step. Default 256 on a GPU (fewer if memory is short), 16 on the CPU.",
    ),
    click.option(
        "--max-seq-len",
        type=int,
        metavar="TOKENS",
        help="Most tokens in a sequence. Default: the model's own limit.",
    ),
    click.option(
        "--max-step-tokens",
        type=int,
        metavar="TOKENS",
        help="The token budget of a step. Default 8192 on a GPU, 512 on the CPU.",
    ),
    click.option(
        "--max-mixed-tokens",
        type=int,
        metavar="TOKENS",
        help="Most prompt tokens in a step while other sequences are decoding, and so wait for it. "
        "Default 2048, or --max-step-tokens if that is less.",
    ),
    click.option(
        "--prefix-cache-n",
        type=int,
        metavar="N",
        help="0 turns the prefix cache off; otherwise free pages are its only bound.",
    ),
    click.option(
        "--draft",
        metavar="MODEL|ngram|mtp",
        help="Speculate, with drafts from a smaller model, from prompt lookup, or from the model's own "
        "MTP block. Default: no speculation, or mtp if --mtp-depth is given.",
    ),
    click.option(
        "--mtp-depth",
        type=int,
        metavar="N",
        help="Drafts per step; 0 turns speculation off. Default: from 0 to 3, whichever is fastest for "
        "the batch and the acceptance seen.",
    ),
    click.option(
        "--seed", type=int, metavar="N", help="The seed of requests that bring none, and of dummy weights."
    ),
    config_option,
)


def engine_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the engine's options to a command, which receives them as `options: EngineOptions`."""

    @wraps(function)
    def with_options(*args: Any, **values: Any) -> Any:
        fields = {field: values.pop(field) for field in EngineOptions.__struct_fields__ if field in values}
        ctx = click.get_current_context()
        # The three sizes are one setting, in which the command line beats the file too.
        typed = [
            size for size in CACHE_SIZES if ctx.get_parameter_source(size) is ParameterSource.COMMANDLINE
        ]
        if typed:
            fields |= {size: None for size in CACHE_SIZES if size not in typed}
        options = EngineOptions(**fields, file_flags=ctx.meta.get(FILE_FLAGS, {}))
        return function(*args, options=options, **values)

    decorated: Callable[..., Any] = with_options
    for option in reversed(ENGINE_OPTIONS):
        decorated = option(decorated)
    return decorated
