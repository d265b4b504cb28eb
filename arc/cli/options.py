"""The options that every command with an engine shares."""

import json
import os
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, get_args, get_type_hints

import click
from click.core import ParameterSource

from arc.cli.config_file import FILE_FLAGS, config_option
from arc.cli.launch_line import UNNEEDED
from arc.config.options import CACHE_SIZES, CHOICES, DEFAULT_MODEL, EngineOptions, option_name
from arc.plugins.discovery import find_flag


class JsonObject(click.ParamType):
    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            content = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            self.fail(f"this is not JSON ({error}); in a shell, put it in single quotes", param, ctx)
        if not isinstance(content, dict):
            self.fail('it takes a JSON object, such as {"key": true}', param, ctx)
        return content


def _option(field: str, help: str, metavar: str | None = None) -> Any:
    """The option for a field of `EngineOptions`, which gives it its type and its default."""
    kind = get_args(get_type_hints(EngineOptions)[field])[0]  # the T of `T | None`, or a literal
    default = getattr(EngineOptions(), field)
    if isinstance(default, dict):
        kind = JsonObject()
    elif field in CHOICES and kind is not int:
        kind = click.Choice(CHOICES[field])
    return click.option(option_name(field), type=kind, default=default, metavar=metavar, help=help)


def _set_flags(ctx: click.Context, param: click.Parameter, assignments: tuple[str, ...]) -> None:
    for name, _, value in (each.partition("=") for each in assignments):
        os.environ[find_flag(name).name] = value


def _announce_unneeded(notices: list[str], json_logs: bool) -> None:
    import structlog

    from arc.system.logs import configure_logging

    configure_logging(json=json_logs)
    for notice in notices:
        structlog.get_logger().info(notice)


model_option = click.option(
    "-m",
    "--model-id",
    default=DEFAULT_MODEL,
    show_default=True,
    metavar="MODEL",
    help="A hub name or a folder. serve, bench, eval, doctor and flags also take it as an argument.",
)
revision_option = _option("revision", "A branch, tag or commit of a hub model. Default main.", "REVISION")
device_option = _option("device", "auto, the default: a GPU if there is one.")
expert_code_option = _option(
    "expert_code",
    "The code of --expert-bits. Default scalar; trellis loses less, and takes far longer to make.",
)
ENGINE_OPTIONS = (
    model_option,
    revision_option,
    _option(
        "tokenizer",
        "A hub name or a folder, for the tokenizer and its chat template. Default: the model's.",
        "MODEL",
    ),
    _option("chat_template", "A Jinja file to use in place of the model's chat template.", "FILE"),
    _option(
        "default_chat_template_kwargs",
        "Variables for the chat template. A request's own chat_template_kwargs beat them.",
        "JSON",
    ),
    _option(
        "hf_overrides", "Keys to lay over config.json. Objects are merged, and null removes a key.", "JSON"
    ),
    click.option(
        "--lora",
        multiple=True,
        metavar="NAME=PATH",
        help="Serve a PEFT adapter, from a folder or the hub, to requests whose model is NAME. Repeatable.",
    ),
    _option("max_loras", "Most adapters on the GPU; the others wait in host memory. Default 8.", "N"),
    click.option(
        "--dummy-weights/--no-dummy-weights",
        help="Use random weights, made on the device. Needs only config.json.",
    ),
    device_option,
    _option("dtype", "auto, the default: the checkpoint's type on a GPU, float32 on the CPU."),
    _option("tp", "Split the model over N GPUs. Default 1; under torchrun, the ranks that it started.", "N"),
    _option(
        "expert_bits",
        "Requantise the routed experts while loading, which loses accuracy. Default: as stored.",
        "3|2",
    ),
    expert_code_option,
    _option(
        "quantize",
        "Round 16-bit projections to FP8 while loading, which loses accuracy. Default: as stored.",
    ),
    _option(
        "fp8_activations",
        "Round the inputs of FP8 projections too, for the FP8 tensor cores. auto, the default: where the "
        "checkpoint asks for it, or with --quantize fp8, if the GPU has them; never on the CPU.",
    ),
    _option(
        "pa_cache_type",
        "Unset means turboquant on a GPU (if the model's heads allow it) and auto on the CPU. The paged "
        "cache's format: turboquant (4-bit keys, 3-bit values), turboquant-4 (4, 4), turboquant-3 (3, 3), "
        "turboquant-aggressive (3, 2), f8e4m3, or auto, which is unquantised and not the same as unset. "
        "ARC_TURBOQUANT_KV has no say over it.",
        "TYPE",
    ),
    _option(
        "paged_attn",
        "auto, the default, is on. off is the eager cache: one reservation per sequence, "
        "no prefix cache, and unquantised unless ARC_TURBOQUANT_KV=1.",
    ),
    _option("pa_context_len", "Size the cache in tokens, over all sequences.", "TOKENS"),
    _option("pa_memory_mb", "Size the cache in megabytes. On the CPU the default is at most 2048.", "MB"),
    _option(
        "pa_memory_fraction",
        "Size the cache so that this share of the GPU's memory is in use. On a GPU the default is 0.9.",
        "SHARE",
    ),
    _option(
        "pa_host_memory_mb",
        "Give the prefix cache a second tier in host memory, shared out among the ranks. Default: none.",
        "MB",
    ),
    _option("pa_block_size", "Tokens in a page. Default 64; TurboQuant takes 32 or 64.", "TOKENS"),
    _option(
        "max_seqs",
        "Most sequences in a step. Default 256 on a GPU (fewer if memory is short), 16 on the CPU.",
        "N",
    ),
    _option("max_seq_len", "Most tokens in a sequence. Default: the model's own limit.", "TOKENS"),
    _option(
        "max_step_tokens", "The token budget of a step. Default 8192 on a GPU, 512 on the CPU.", "TOKENS"
    ),
    _option(
        "max_mixed_tokens",
        "Most prompt tokens in a step while other sequences are decoding, and so wait for it. "
        "Default 2048, or --max-step-tokens if that is less.",
        "TOKENS",
    ),
    _option(
        "prefix_cache_n",
        "0 turns the prefix cache off. Free pages bound it; with recurrent state, N snapshots do too.",
        "N",
    ),
    _option(
        "draft",
        "Speculate, with drafts from a block drafter (DFlash, DSpark), a smaller model, prompt lookup, "
        "or the model's own MTP block. Default: no speculation, or mtp if --mtp-depth is given.",
        "MODEL|ngram|mtp",
    ),
    _option(
        "mtp_depth",
        "Drafts per step; 0 turns speculation off. Default: from 0 to 3, or to a block drafter's size, "
        "whichever is fastest for the batch and the acceptance seen.",
        "N",
    ),
    _option("seed", "The seed of requests that bring none, and of dummy weights.", "N"),
    config_option,
    # What an alias such as --enforce-eager becomes, so that a benchmark's recorded command still has it.
    click.option("--set-flag", multiple=True, hidden=True, expose_value=False, callback=_set_flags),
)


def on_command_line(names: Iterable[str]) -> list[str]:
    """Those of the running command's parameters that were typed, rather than set by a file or a default."""
    ctx = click.get_current_context()
    return [name for name in names if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE]


def engine_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the engine's options to a command, which receives them as `options: EngineOptions`."""

    @wraps(function)
    def with_options(*args: Any, **values: Any) -> Any:
        if notices := click.get_current_context().meta.get(UNNEEDED):
            _announce_unneeded(notices, json_logs=values.get("log_format") == "json")
        fields = {field: values.pop(field) for field in EngineOptions.__struct_fields__ if field in values}
        # The three sizes are one setting, in which the command line beats the file too.
        if typed := on_command_line(CACHE_SIZES):
            fields |= {size: None for size in CACHE_SIZES if size not in typed}
        options = EngineOptions(**fields, file_flags=click.get_current_context().meta.get(FILE_FLAGS, {}))
        return function(*args, options=options, **values)

    decorated: Callable[..., Any] = with_options
    for option in reversed(ENGINE_OPTIONS):
        decorated = option(decorated)
    return decorated
