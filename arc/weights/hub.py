"""Files from the Hugging Face hub, through its own cache, token and offline settings."""

import errno
import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from arc.types.errors import ArcError


class HubUnreachable(ArcError):
    """A file is not in the cache, and the hub could not be asked for it."""


def cache_space() -> tuple[Path, int]:
    """The cache's folder, which may not exist yet, and the bytes that are free there."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE).absolute()
    return folder, shutil.disk_usage(next(filter(os.path.exists, [folder, *folder.parents]))).free


def cached_bytes(model_id: str) -> int:
    """How much of the model is in the cache, unfinished downloads included."""
    from huggingface_hub import constants, file_download

    name = file_download.repo_folder_name(repo_id=model_id, repo_type="model")
    sizes = {}  # by target, so that a link adds nothing
    for path in Path(constants.HF_HUB_CACHE, name).rglob("*"):
        with suppress(OSError):  # a broken link, or a download that has just been renamed
            sizes[path.resolve()] = path.stat().st_size
    return sum(sizes.values())


def cached_snapshot(model_id: str) -> Path | None:
    """The cache's folder for the model's main branch, if its config.json is there.

    The hub's own `try_to_load_from_cache` imports its HTTP client, which `arc flags` is too quick for.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "--".join(["models", *model_id.split("/")]))
    try:
        snapshot = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None
    return snapshot if (snapshot / "config.json").is_file() else None


def fetch(model_id: str, name: str, commit: str | None = None) -> Path | None:
    """Downloads one file unless it is cached, and returns its path; None if the model has no such file."""
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    try:
        # A commit never changes, so what the cache knows of it needs no network: that it lacks a file, too.
        cached = try_to_load_from_cache(model_id, name, revision=commit)
        if commit and cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        offline = cached is None and not _is_reachable(model_id, name, commit)
        return Path(hf_hub_download(model_id, name, revision=commit, local_files_only=offline))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError:
        raise ArcError(f"{model_id!r} is neither a folder nor a hub name such as Qwen/Qwen3-8B") from None
    except errors.GatedRepoError:
        raise ArcError(
            f"{model_id} is gated: request access at {constants.ENDPOINT}/{model_id}, "
            "then set HF_TOKEN to a token of that account"
        ) from None
    except errors.RepositoryNotFoundError:
        raise ArcError(
            f"{model_id} is neither a folder nor a model on the hub: check the spelling, "
            "and if it is private, set HF_TOKEN"
        ) from None
    except errors.LocalEntryNotFoundError as error:
        if constants.HF_HUB_OFFLINE:
            why = "HF_HUB_OFFLINE is set"
        elif isinstance(cause := error.__cause__, errors.HfHubHTTPError):
            if commit and cause.response.status_code == 404:  # a mirror, which does not say what is missing
                return None
            why = f"the hub answered {cause.response.status_code}: check the name, and HF_TOKEN"
        else:
            why = f"{constants.ENDPOINT} cannot be reached: check the network, or give a folder to -m"
        raise HubUnreachable(f"{name} of {model_id} is not in the cache, and {why}") from None
    except Exception as error:
        # The hub's transfer back ends share no error type, and one has only the text of a full disk.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            raise ArcError(
                f"the disk that holds {constants.HF_HUB_CACHE} is full, so {name} of {model_id} could not be "
                "downloaded: free some space, or set HF_HOME to a folder on a larger disk"
            ) from None
        raise ArcError(f"could not download {name} of {model_id}: {' '.join(str(error).split())}") from error


def _is_reachable(model_id: str, name: str, commit: str | None) -> bool:
    """Whether the hub can be reached. Left to itself, its client retries aloud for half a minute a file."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    if constants.HF_HUB_OFFLINE:
        return False
    url = hf_hub_url(model_id, name, revision=commit)
    for pause in (0, 1):
        time.sleep(pause)
        with suppress(Exception):  # those of whichever HTTP library the client is built on
            with suppress(errors.HfHubHTTPError):  # a refusal is an answer
                get_hf_file_metadata(url)
            return True
    return False
