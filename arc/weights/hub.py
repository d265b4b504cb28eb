"""Files from the Hugging Face hub, through its own cache, token and offline settings."""

import errno
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from arc.system.textfile import replacing
from arc.types.errors import ArcError


class NoAnswer(ArcError):
    """The hub could not be asked, or would not say. The message is the reason alone."""


def is_switched_off() -> bool:
    from huggingface_hub.constants import HF_HUB_OFFLINE

    return HF_HUB_OFFLINE


def cache_space() -> tuple[Path, int]:
    """The cache's folder, which may not exist yet, and the bytes that are free there."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE).absolute()
    return folder, shutil.disk_usage(next(filter(os.path.exists, [folder, *folder.parents]))).free


def cached_bytes(model_id: str) -> int:
    """How much of the model is in the cache, unfinished downloads included."""
    sizes = {}  # by target, so that a link adds nothing
    for path in _cache(model_id).rglob("*"):
        with suppress(OSError):  # a broken link, or a download that has just been renamed
            sizes[path.resolve()] = path.stat().st_size
    return sum(sizes.values())


def snapshot(model_id: str, commit: str) -> Path:
    return _cache(model_id) / "snapshots" / commit


def cached_commit(model_id: str, revision: str) -> str | None:
    """The commit that a branch, tag or commit stands for in the cache, if any of its files are there."""
    with suppress(OSError, ValueError):
        ref = _cache(model_id) / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        if commit and snapshot(model_id, commit).is_dir():
            return commit
    return None


def set_cached_commit(model_id: str, revision: str, commit: str) -> None:
    """Points the cache's branch or tag at a commit, unless the cache is read-only."""
    if cached_commit(model_id, revision) != commit:
        with suppress(OSError, ArcError), replacing(_cache(model_id) / "refs" / revision) as draft:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(commit)


def cached_listing(model_id: str, commit: str) -> list[str] | None:
    """All the files of a commit, if `hf download` has left their names in the cache."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return list(json.loads((_cache(model_id) / "trees" / f"{commit}.json").read_bytes())["files"])
    return None


def is_known_absent(model_id: str, commit: str, name: str) -> bool:
    """Whether the cache has a record that the commit lacks this file or folder."""
    if (listing := cached_listing(model_id, commit)) is not None:
        return not any(name in (path, path.partition("/")[0]) for path in listing)
    return (_cache(model_id) / ".no_exist" / commit / name).is_file()


def current_commit(model_id: str, revision: str, name: str) -> str | None:
    """The commit that the hub gives for a revision; None if it lacks this file. Leaves the cache as it is."""
    from huggingface_hub import errors

    with _explained(model_id, name):
        try:
            return _ask(model_id, name, revision)
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError:
            raise ArcError(
                f"{model_id} has no branch, tag or commit {revision!r}: check --revision"
            ) from None


def exists(model_id: str, commit: str, name: str) -> bool:
    from huggingface_hub import errors

    with _explained(model_id, name):
        try:
            _ask(model_id, name, commit)
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            _note_absence(model_id, commit, name, error)
            return False
    return True


def download(model_id: str, commit: str, name: str) -> Path | None:
    """Downloads one file, and returns its path; None if the hub says that there is no such file."""
    from huggingface_hub import hf_hub_download, utils

    if not exists(model_id, commit, name):
        return None
    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    with _explained(model_id, name):
        return Path(hf_hub_download(model_id, name, revision=commit))


def list_folder(model_id: str, commit: str, folder: str) -> list[str]:
    """The paths of the files in one folder of a commit."""
    from huggingface_hub import errors, hf_api, list_repo_tree

    with _explained(model_id, folder):
        try:
            entries = list(list_repo_tree(model_id, folder, revision=commit))
        except errors.HfHubHTTPError as error:
            # A mirror that lists nothing may answer with any of these.
            if error.response.status_code not in (403, 404, 405, 501):
                raise
            _note_absence(model_id, commit, folder, error)
            return []
    return [entry.path for entry in entries if isinstance(entry, hf_api.RepoFile)]


def _cache(model_id: str) -> Path:
    """The model's folder in the cache. The hub's own function imports an HTTP client, which is slow."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, "--".join(["models", *model_id.split("/")])).absolute()


def _note_absence(model_id: str, commit: str, name: str, error: Exception) -> None:
    """Records a missing file as the hub's client does. A mirror's bare 404 is too little to keep for good."""
    from huggingface_hub import errors

    if isinstance(error, errors.RemoteEntryNotFoundError):
        with suppress(OSError):
            record = _cache(model_id) / ".no_exist" / commit / name
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def _ask(model_id: str, name: str, revision: str) -> str:
    """The commit that holds a file. Tries twice; left to itself, the client retries for half a minute."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(model_id, name, revision=revision)
    if is_switched_off():
        raise NoAnswer("HF_HUB_OFFLINE is set")
    for is_last in (False, True):
        try:
            if commit := get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash:
                return commit
        except errors.HfHubHTTPError as error:
            if is_last or error.response.status_code < 500:
                raise
        except Exception:  # those of whichever HTTP library the client is built on
            pass
        time.sleep(0 if is_last else 1)
    raise NoAnswer(f"{constants.ENDPOINT} cannot be reached")


@contextmanager
def _explained(model_id: str, name: str) -> Iterator[None]:
    """Turns the errors of the hub's client into one line."""
    from huggingface_hub import constants, errors

    try:
        yield
    except ArcError:
        raise
    except errors.HFValidationError:
        raise ArcError(f"{model_id!r} is neither a folder nor a hub name such as Qwen/Qwen3-8B") from None
    except errors.GatedRepoError:
        raise NoAnswer(
            f"the model is gated (request access at {constants.ENDPOINT}/{model_id}, "
            "then set HF_TOKEN to a token of that account)"
        ) from None
    except errors.RepositoryNotFoundError:
        raise NoAnswer(
            "it is neither a folder nor a model on the hub (check the spelling, and if it is private, "
            "set HF_TOKEN)"
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        hint = " (check the name, and HF_TOKEN)" if status in (401, 403, 404) else ""
        raise NoAnswer(f"the hub answered {status}{hint}") from None
    except Exception as error:
        # The hub's transfer back ends share no error type, and one has only the text of a full disk.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            raise ArcError(
                f"the disk that holds {constants.HF_HUB_CACHE} is full, so {name} of {model_id} could not be "
                "downloaded: free some space, or set HF_HOME to a folder on a larger disk"
            ) from None
        raise NoAnswer(f"the download failed: {' '.join(str(error).split())}") from error
