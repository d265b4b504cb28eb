"""`arc convert`."""

import os
import shutil
from pathlib import Path
from typing import Any

import click

from arc.cli.config_file import config_option
from arc.cli.options import device_option, expert_code_option, model_option, revision_option
from arc.cli.output import print_table, warn
from arc.config.budget import gigabytes
from arc.config.describe import open_checkpoint
from arc.config.machine import resolve_machine
from arc.config.options import EngineOptions
from arc.config.resolve import EngineConfig, resolve_model
from arc.convert.draft import LAYER_FILES, draft_of
from arc.convert.text import DEFAULT_TEXT, DEFAULT_TOKENS, calibration_windows
from arc.quant.rotated import saved_experts
from arc.system.signals import stopping_as_interrupts
from arc.system.textfile import draft_prefix
from arc.types.errors import ArcError, UsageError


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@model_option
@revision_option
@click.option(
    "--expert-bits", type=int, required=True, metavar="3|2", help="Bits for each weight of an expert."
)
@expert_code_option
@click.option("--calibrate", is_flag=True, help="Fit the rounding to a short text that ships with Arc.")
@click.option(
    "--calibration",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Fit it to this text, which should be like what the model will read.",
)
@click.option(
    "--calibration-tokens",
    type=click.IntRange(min=2),
    metavar="N",
    help=f"Most tokens to read of the text. Default {DEFAULT_TOKENS}.",
)
@device_option
@config_option
def command(
    folder: Path, calibrate: bool, calibration: Path | None, calibration_tokens: int | None, **fields: Any
) -> None:
    """Save a model to FOLDER with its routed experts requantised, which loses accuracy.

    Without calibration, serving FOLDER gives what --expert-bits gives, without the download and the rounding
    at each start. It appears only once it is whole. Run the same command to resume after an interruption.
    """
    import structlog

    from arc.system.logs import configure_logging

    configure_logging()
    text = calibration or (DEFAULT_TEXT if calibrate else None)
    if calibration_tokens and not text:
        raise UsageError("--calibration-tokens needs --calibrate or --calibration")
    config = _resolve(EngineOptions(**fields), folder)
    windows = calibration_windows(config, text, calibration_tokens or DEFAULT_TOKENS) if text else []

    from arc.convert.checkpoint import convert  # imports torch

    log = structlog.get_logger()
    log.info(
        "converting",
        model=config.options.model_id,
        expert_bits=config.expert_bits,
        expert_code=config.expert_code,
        calibration=f"{sum(map(len, windows))} tokens of {text}" if text else "none",
        device=config.device,
    )
    with stopping_as_interrupts():
        reports = convert(config, folder, windows)
    log.info("saved", folder=str(folder), size=gigabytes(_size(folder, "*")))
    rows = [
        (each.layer, f"{each.weight_error:.3f}", f"{each.output_error:.3f}", each.tokens, each.fewest_tokens)
        if each.output_error is not None
        else (each.layer, f"{each.weight_error:.3f}", "-", "-", "-")
        for each in reports
    ]
    print_table([("LAYER", "WEIGHT ERROR", "OUTPUT ERROR", "TOKENS", "FEWEST FOR AN EXPERT"), *rows])


def _resolve(options: EngineOptions, folder: Path) -> EngineConfig:
    """Refuses what cannot be converted, before any weights are downloaded."""
    machine = resolve_machine(options)
    nearest = _check_folder(folder)
    checkpoint = open_checkpoint(options)
    if checkpoint.adapters:
        raise UsageError(f"{options.model_id} has an adapter: convert its base, and serve that with --lora")
    if saved_experts(checkpoint.config, options.model_id):
        raise UsageError(f"the experts of {options.model_id} are requantised already")
    config = resolve_model(machine, checkpoint)
    size = sum(spec.weight_bytes(2) for spec in (config.spec, config.spec.mtp) if spec)
    size -= _size(draft_of(folder), LAYER_FILES)
    if size > (free := shutil.disk_usage(nearest).free):
        raise ArcError(f"{folder} would take {gigabytes(size)}, and {gigabytes(free)} is free there")
    if obstacle := config.download_obstacle():
        raise ArcError(obstacle)
    return config


def _size(folder: Path, pattern: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(pattern))


def _check_folder(folder: Path) -> Path:
    """Refuses a folder that cannot be written, and returns the nearest of its parents that exists."""
    try:
        if folder.exists() and (any(folder.iterdir()) or folder.is_mount()):
            raise UsageError(f"{folder} exists already, and is not an empty folder that can be replaced")
        nearest = next(filter(Path.exists, folder.resolve().parents))
        drafts = [path for path in nearest.iterdir() if path.name.startswith(draft_prefix(folder))]
    except (OSError, RuntimeError) as error:  # the latter is a loop of links
        raise UsageError(f"cannot use {folder}: {error}") from None
    if not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write in {nearest}")
    for draft in set(drafts) - {draft_of(folder)}:
        warn(f"{draft} is another conversion's; delete it if that was killed")
    return nearest
