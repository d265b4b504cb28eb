"""`arc convert`."""

import os
import shutil
from pathlib import Path
from typing import Any

import click

from arc.cli.config_file import config_option
from arc.cli.options import device_option, model_option, revision_option
from arc.cli.output import warn
from arc.config.budget import gigabytes
from arc.config.describe import open_checkpoint
from arc.config.machine import resolve_machine
from arc.config.options import EngineOptions
from arc.config.resolve import resolve_model
from arc.quant.rotated import saved_expert_bits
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
@device_option
@config_option
def command(folder: Path, **fields: Any) -> None:
    """Save a model to FOLDER with its routed experts requantised, which loses accuracy.

    Serving FOLDER gives what --expert-bits gives, without the download and the rounding at each start. It
    appears only once it is whole.
    """
    import structlog

    from arc.system.logs import configure_logging

    configure_logging()
    options = EngineOptions(**fields)
    machine = resolve_machine(options)
    nearest = _check_folder(folder)
    checkpoint = open_checkpoint(options)
    if checkpoint.adapters:
        raise UsageError(f"{options.model_id} has an adapter: convert its base, and serve that with --lora")
    if saved_expert_bits(checkpoint.config, options.model_id):
        raise UsageError(f"the experts of {options.model_id} are requantised already")
    config = resolve_model(machine, checkpoint)
    size = sum(spec.weight_bytes(2) for spec in (config.spec, config.spec.mtp) if spec)
    if size > (free := shutil.disk_usage(nearest).free):
        raise ArcError(f"{folder} would take {gigabytes(size)}, and {gigabytes(free)} is free there")
    if obstacle := config.download_obstacle():
        raise ArcError(obstacle)

    from arc.engine.convert import convert  # imports torch

    log = structlog.get_logger()
    log.info("converting", model=options.model_id, expert_bits=options.expert_bits, device=config.device)
    with stopping_as_interrupts():
        convert(config, folder)
    log.info(
        "saved", folder=str(folder), size=gigabytes(sum(file.stat().st_size for file in folder.iterdir()))
    )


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
    for draft in drafts:
        warn(f"{draft} is another conversion's; delete it if that was killed")
    return nearest
