"""`arc doctor`."""

import platform
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import click

from arc.cache.stores import CACHE_TYPES
from arc.cli.commands.plugins import describe_plugins
from arc.cli.options import engine_options
from arc.cli.output import print_json, print_table
from arc.config.budget import Budget, gigabytes
from arc.config.cache import cache_obstacle
from arc.config.describe import open_checkpoint
from arc.config.host_tier import size_host_tier
from arc.config.machine import resolve_machine
from arc.config.options import EngineOptions
from arc.config.resolve import EngineConfig, resolve_model
from arc.plugins.discovery import failures
from arc.system.cards import CARDS, imagined_gpu
from arc.system.cpu import host_memory_bytes
from arc.system.gpu import Gpu, NoGpu, missing_build_tools, torch_build, usable_gpu, visible_gpu
from arc.system.revision import revision
from arc.types.errors import ArcError, UsageError
from arc.weights import hub

FORMAT = "arc-doctor/1"


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the report as one object.")
@click.option(
    "--gpu",
    "card",
    type=click.Choice(list(CARDS), case_sensitive=False),
    metavar="CARD",
    help=f"Plan for --tp of these, whatever this machine has: {', '.join(CARDS)}.",
)
@engine_options
def command(as_json: bool, card: str | None, options: EngineOptions) -> None:
    """Check this machine, and whether a model fits. Only the model's configs are downloaded.

    Exits with status 1 if it finds a problem. Having no GPU is not one, unless you pass --device cuda.
    """
    from arc.system.logs import configure_logging

    configure_logging()
    options.check()
    if card and options.device == "cpu":
        raise UsageError("--gpu plans for a GPU, which --device cpu rules out")
    imagined = imagined_gpu(card, options.tp or 1) if card else None
    problems = failures()
    report = _machine(options, imagined, problems)
    report["model"] = None
    try:
        machine = resolve_machine(options, gpu=imagined)
        report["warnings"] = [warning for warning in machine.warnings if warning not in problems]
        config = resolve_model(machine, open_checkpoint(options))
        report["model"] = _model(config, problems, is_here=not card)
        report["warnings"] += _check_files(config)
    except ArcError as error:
        problems.append(str(error))
    report["problems"] = problems
    if as_json:
        print_json(report)
    else:
        _show(report)
    if problems:
        raise SystemExit(1)


def _find_gpu(options: EngineOptions, problems: list[str]) -> tuple[Gpu | None, str | None]:
    """This machine's GPU, and why it cannot be used if so."""
    gpu, why_no_gpu = None, None
    try:
        gpu = visible_gpu()
        usable_gpu()
    except NoGpu as why:
        why_no_gpu = str(why)
        if gpu and options.device == "auto":
            problems.append(why_no_gpu)
    if gpu and options.device != "cpu":
        problems += missing_build_tools()
    return gpu, why_no_gpu


def _machine(options: EngineOptions, imagined: Gpu | None, problems: list[str]) -> dict[str, Any]:
    gpu, why_no_gpu = (imagined, None) if imagined else _find_gpu(options, problems)
    versions = {"arc": revision(), "python": platform.python_version()}
    for package in ("torch", "triton", "huggingface_hub"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            problems.append(f"{package} is not installed")
    folder, free_bytes = hub.cache_space()
    return {
        "format": FORMAT,
        "versions": versions,
        "torch_cuda": build.cuda if (build := torch_build()) else None,
        "gpu": gpu,
        "gpu_is_imagined": imagined is not None,
        "why_no_gpu": why_no_gpu,
        "host_memory_bytes": host_memory_bytes(),
        "hub_cache": {"path": str(folder), "free_bytes": free_bytes},
        "plugins": describe_plugins(),
        "warnings": [],
    }


def _check_files(config: EngineConfig) -> list[str]:
    """Refuses files that would stop a start, and returns the warnings about the others."""
    checkpoint, warnings = config.checkpoint, list(config.spec.notices)
    if checkpoint.model.offline:
        warnings.append(f"using the cache alone, since {checkpoint.model.offline}")
    if notice := checkpoint.generation_defaults.notice:
        warnings.append(notice)
    if not config.options.dummy_weights and (warning := checkpoint.check_weights()):
        warnings.append(warning)
    return warnings


def _model(config: EngineConfig, problems: list[str], is_here: bool) -> dict[str, Any]:
    obstacle = config.obstacle() if is_here else config.memory_obstacle()
    obstacles = list(filter(None, [obstacle, config.budget.shortfall(), config.budget.crowding()]))
    problems += obstacles
    caches = []
    for cache_type in CACHE_TYPES.values():
        budget = Budget(config, config.spec, replace(config.budget.settings, cache_type=cache_type))
        obstacle = cache_obstacle(cache_type, config.spec.streams, config.page_size) or budget.obstacle()
        host = None if obstacle else size_host_tier(budget, budget.pages)
        caches.append(
            {
                "type": cache_type.name,
                "tokens": None if obstacle else budget.tokens,
                "page_bytes_per_token": None if obstacle else budget.page_bytes / config.page_size,
                "max_seqs": budget.max_seqs,
                "snapshots": None if obstacle else budget.snapshots(budget.pages),
                "host_tokens": host.tokens if host else None,
                "obstacle": obstacle,
            }
        )
    return {
        "id": config.options.model_id,
        "family": config.family.name,
        "device": config.device,
        "dtype": config.dtype,
        "parameters": config.spec.parameters,
        "weight_bytes": config.budget.weight_bytes,
        "weight_formats": config.weight_formats,
        "scratch_bytes": config.budget.scratch_bytes,
        "table_bytes": config.budget.table_bytes,
        "state_bytes": config.budget.state_bytes,
        "working_bytes": config.budget.working_bytes if config.gpu else None,
        "max_seq_len": config.max_seq_len,
        "fits": not obstacles,
        "cache_type": config.cache_type.name,
        "caches": caches,
    }


def _show(report: dict[str, Any]) -> None:
    rows = [("versions", ", ".join(f"{name} {number}" for name, number in report["versions"].items()))]
    if (gpu := report["gpu"]) and report["gpu_is_imagined"]:
        rows.append(
            ("GPU", f"if there were {gpu.visible} x {gpu.name}, each of {gigabytes(gpu.memory_bytes)}")
        )
    elif gpu:
        rows.append(("GPU", f"{gpu.name}, {gigabytes(gpu.memory_bytes)}, {gigabytes(gpu.free_bytes)} free"))
        cuda = ".".join(map(str, gpu.driver_cuda))
        built_for = report["torch_cuda"] or "the CPU"
        rows.append(("driver", f"{gpu.driver}, up to CUDA {cuda}; torch is built for {built_for}"))
    else:
        rows.append(("GPU", f"none: {report['why_no_gpu']}"))
    rows.append(("memory", gigabytes(report["host_memory_bytes"])))
    rows.append(
        ("hub cache", f"{report['hub_cache']['path']}, {gigabytes(report['hub_cache']['free_bytes'])} free")
    )
    rows.append(("plugins", ", ".join(plugin["name"] for plugin in report["plugins"] if not plugin["error"])))
    if model := report["model"]:
        verdict = "fits" if model["fits"] else "does not fit"
        weights = f"{gigabytes(model['weight_bytes'])} in {model['dtype']}"
        rows.append(
            ("model", f"{model['id']} ({model['family']}), {weights}: {verdict} on {model['device']}")
        )
        if len(formats := model["weight_formats"]) > 1:
            rows.append(("formats", ", ".join(f"{name} {gigabytes(size)}" for name, size in formats.items())))
        sizes = {"prefill's scratch": "scratch_bytes", "tables": "table_bytes", "steps": "working_bytes"}
        rows.append(
            (
                "beside it",
                ", ".join(f"{name} {gigabytes(model[key])}" for name, key in sizes.items() if model[key]),
            )
        )
        if model["state_bytes"]:
            each = f"{model['state_bytes'] / 1e6:.1f} MB"
            rows.append(("recurrent state", f"{each} in the cache for each sequence, and for each snapshot"))
    print_table(rows)

    if model and any(cache["tokens"] for cache in model["caches"]):
        click.echo("\nBy arithmetic; start-up reports what is really allocated:")
        print_table(
            [("CACHE TYPE", "TOKENS", "MAX SEQS", ""), *(_cache_row(c, model) for c in model["caches"])]
        )
    click.echo()
    for warning in report["warnings"]:
        click.echo(f"Warning: {warning}")
    click.echo("\n".join(f"Problem: {problem}" for problem in report["problems"]) or "No problems found.")


def _cache_row(cache: dict[str, Any], model: dict[str, Any]) -> tuple[object, ...]:
    note = cache["obstacle"] or ("in use" if cache["type"] == model["cache_type"] else "")
    if cache["host_tokens"] is not None:
        note = "; ".join(filter(None, [f"{cache['host_tokens']:,} in host memory", note]))
    if cache["snapshots"]:
        note = "; ".join(filter(None, [f"{cache['snapshots']} snapshots", note]))
    return cache["type"], "-" if cache["tokens"] is None else f"{cache['tokens']:,}", cache["max_seqs"], note
