"""`arc eval`."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from arc.cache.stores import CACHE_TYPES
from arc.cli.options import engine_options, on_command_line
from arc.cli.output import FILE, check_outputs, print_json, print_table, write_json
from arc.config.options import EngineOptions, option_name
from arc.system.textfile import is_special
from arc.types.errors import ArcError, UsageError
from flags import suggestion

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
INPUTS = ("against", "text", "data")
TASK_OPTIONS = {
    "text": (
        "text",
        "window_tokens",
        "windows",
        "repeat_trials",
        "pass_key_trials",
        "save_logprobs",
        "against",
    ),
    "gsm8k": ("data", "limit", "max_tokens"),
    "repeatability": ("text", "window_tokens", "prompts", "max_tokens"),
}


def _cache_types(ctx: click.Context, param: click.Parameter, text: str | None) -> list[str] | None:
    if text is None:
        return None
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in CACHE_TYPES:
            hint = suggestion(name, CACHE_TYPES)
            raise click.BadParameter(f"{name!r} is not one of {', '.join(CACHE_TYPES)}{hint}")
    return names


def _count(name: str, least: int, default: int | None, help: str) -> Any:
    return click.option(
        name, type=click.IntRange(min=least), default=default, show_default=True, metavar="N", help=help
    )


@click.command()
@click.option(
    "--cache-types",
    callback=_cache_types,
    metavar="A,B",
    help="The types to compare with auto. Default: --pa-cache-type if it is set; or else all, but none with "
    "--save-logprobs or --against.",
)
@click.option(
    "--task", type=click.Choice(TASK_OPTIONS), default="text", show_default=True, help="What to measure."
)
@click.option("--text", type=INPUT_FILE, help="The text to read. Default: a short one that ships with Arc.")
@_count(
    "--window-tokens", 64, 1024, "Tokens in a window, whose second half is scored; or in the longest prompt."
)
@_count("--windows", 1, None, "How many windows. Default: 8, or as many as the text holds.")
@_count("--repeat-trials", 0, 4, "Passages of each kind in the repeat test; 0 skips it.")
@_count("--pass-key-trials", 0, 8, "Keys in the pass-key test; 0 skips it.")
@click.option(
    "--save-logprobs", type=FILE, help="Save the text's logprobs under the unquantised cache, for --against."
)
@click.option(
    "--against",
    type=INPUT_FILE,
    help="Take these saved logprobs as the reference, to compare weight formats.",
)
@click.option("--data", type=INPUT_FILE, help="For gsm8k: JSON Lines, each with a question and an answer.")
@_count("--limit", 1, None, "For gsm8k: only the first N problems.")
@_count("--max-tokens", 1, None, "Most tokens in an answer. Default: 512 for gsm8k, 128 for repeatability.")
@_count("--prompts", 1, 48, "For repeatability: how many prompts.")
@click.option(
    "--json",
    "json_path",
    is_flag=False,
    flag_value="-",
    type=click.Path(dir_okay=False, allow_dash=True),
    metavar="[FILE]",
    help="Write the record to FILE; with no FILE, print it in place of the table.",
)
@engine_options
def command(
    options: EngineOptions, cache_types: list[str] | None, task: str, json_path: str | None, **given: Any
) -> None:
    """Measure the quality of each cache type against the unquantised one, on the real engine.

    The text task gives KL, perplexity and top-1 agreement on a text, the loss on a passage that is repeated,
    and how often a pass key is recalled. The gsm8k task scores generated answers. Each figure comes with its
    standard error. The repeatability task runs the same requests in other batches, from the prefix cache,
    preempted and with drafts, and exits with status 1 if any answer differs.
    """
    _check(options, cache_types, task, given["data"])
    file = Path(json_path) if json_path not in (None, "-") else None
    logprobs = given["save_logprobs"]
    check_outputs([file, logprobs], [given[name] for name in INPUTS])
    if logprobs and is_special(logprobs):
        raise UsageError(f"--save-logprobs needs an ordinary file, which {logprobs} is not")

    from arc.config.resolve import resolve
    from arc.system.logs import configure_logging

    configure_logging()
    if not cache_types and options.pa_cache_type:
        cache_types = [options.pa_cache_type]
    elif not cache_types and (logprobs or given["against"]):
        cache_types = ["auto"]
    base = resolve(replace(options, pa_cache_type=None))

    from arc.eval.evaluate import evaluate, plan, repeat
    from arc.eval.gsm8k import Gsm8kTask
    from arc.eval.record import Record, table
    from arc.eval.repeatability import RepeatabilityTask
    from arc.eval.text import TextTask

    arguments = {name: given[name] for name in TASK_OPTIONS[task]}
    if task == "repeatability":
        configs = [resolve(replace(options, pa_cache_type=name)) for name in cache_types or ()] or [base]
        repeated = RepeatabilityTask(base, **arguments)
        method, results = repeated.method, repeat(configs, repeated)
    else:
        chosen = Gsm8kTask(base, **arguments) if task == "gsm8k" else TextTask(base, **arguments)
        configs = plan(base, chosen, cache_types)
        method, results = chosen.method, evaluate(configs, chosen)
    record = Record.begin(base, shlex.join(["arc", *sys.argv[1:]]), task, method)
    for result in results:
        record.results.append(result)
        record.complete = len(record.results) == len(configs)
        if file:
            write_json(file, record)

    if json_path == "-":
        print_json(record)
    else:
        click.echo(record.caption)
        click.echo(", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in method.items()) + "\n")
        print_table(table(record.results))
    if differing := sum(each.differing for result in record.results for each in result.repeatability or ()):
        raise ArcError(f"{differing} of the repeated answers differ")


def _check(options: EngineOptions, cache_types: list[str] | None, task: str, data: Path | None) -> None:
    for other, names in TASK_OPTIONS.items():
        if typed := on_command_line([name for name in names if name not in TASK_OPTIONS[task]]):
            raise UsageError(f"{option_name(typed[0])} is for --task {other}")
    if options.lora and task != "repeatability":
        raise UsageError(f"--task {task} measures one model, so it takes no --lora: give the adapter as -m")
    if task == "gsm8k" and data is None:
        raise UsageError("--task gsm8k needs --data FILE")
    if cache_types and on_command_line(["pa_cache_type"]):
        raise UsageError("give --cache-types or --pa-cache-type, not both")
    if options.paged_attn == "off":
        raise UsageError("arc eval compares the types of the paged cache, which --paged-attn off turns off")
