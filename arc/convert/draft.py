"""The folder in which a conversion works. It outlives an interruption, so that the next run can resume."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from arc.config.origin import hash_json
from arc.config.resolve import EngineConfig
from arc.system.textfile import draft_prefix, publish
from arc.types.errors import ArcError, UsageError

FORMAT = "arc-conversion/1"
SETTINGS_FILE = "conversion.json"
LAYER_FILES = "model-experts-*.safetensors"


def draft_of(folder: Path) -> Path:
    return folder.resolve().with_name(f"{draft_prefix(folder)}conversion")


@contextmanager
def resuming(folder: Path, config: EngineConfig, windows: Sequence[list[int]]) -> Iterator[Path]:
    """Yields the draft of `folder`, with the layers that earlier runs finished, and then publishes it."""
    draft, settings = draft_of(folder), _settings(config, windows)
    try:
        draft.mkdir(parents=True, exist_ok=True)
        with (draft / SETTINGS_FILE).open("a+") as file:
            if not filelock.lock_descriptor(file.fileno(), blocking=False):
                raise UsageError(f"another conversion is writing {folder}")
            if any(draft.glob(LAYER_FILES)):
                _check_settings(draft, settings)
            else:
                (draft / SETTINGS_FILE).write_text(json.dumps(settings, indent=2))
            for unfinished in draft.glob(".*"):  # of a run that was killed
                unfinished.unlink()
            try:
                yield draft
            except BaseException:
                if not any(draft.glob(LAYER_FILES)):
                    shutil.rmtree(draft)
                raise
            publish(draft, folder)
            (folder / SETTINGS_FILE).unlink()
    except OSError as error:
        raise ArcError(f"cannot write {folder}: {error.strerror or error}") from None


def _settings(config: EngineConfig, windows: Sequence[list[int]]) -> dict[str, object]:
    """What the layers' files depend on. Hashing the weights would take as long as rounding them can."""
    checkpoint = config.checkpoint
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in checkpoint.weight_files()]
    return {
        "format": FORMAT,
        "model": hash_json([checkpoint.config, checkpoint.commit or files]),
        "--expert-bits": config.expert_bits,
        "--expert-code": config.expert_code,
        "calibration": hash_json(windows) if windows else None,
    }


def _check_settings(draft: Path, settings: dict[str, object]) -> None:
    try:
        earlier = dict(json.loads((draft / SETTINGS_FILE).read_bytes()))
    except (ValueError, TypeError):
        earlier = {}
    if differing := next((key for key, value in settings.items() if earlier.get(key) != value), None):
        raise UsageError(
            f"{draft} holds part of a conversion with another {differing}: "
            "repeat that command to finish it, or delete the folder to start again"
        )
