"""Users' files: read however their editor saved them, and rewritten without risk to what they hold."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from arc.types.errors import ArcError, UsageError

# Controls, what reorders or breaks a line, and what XML cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def read_text(path: Path, keep_bad_bytes: bool = False) -> str:
    try:
        return decode_text(path.read_bytes(), str(path), keep_bad_bytes)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def decode_text(data: bytes, name: str, keep_bad_bytes: bool = False) -> str:
    """Decodes UTF-8 or UTF-16, with or without a byte-order mark, and ends each line in a newline alone.

    With `keep_bad_bytes`, bytes that are not UTF-8 become lone surrogates, to be refused line by line.
    """
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape" if keep_bad_bytes else "strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Numbers the lines that are not blank. `splitlines` would also split at U+2028 in a JSON string."""
    # Files that were joined with `cat` have byte-order marks in the middle.
    lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def printable(text: str) -> str:
    """Spells out, as Python would, each character that a terminal or a parser might act on."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def replace_file(path: Path, content: bytes) -> None:
    """Writes a file atomically, or a pipe or a device directly."""
    if not is_special(path):
        with replacing(path) as draft:
            draft.write_bytes(content)
        return
    try:
        path.write_bytes(content)
    except OSError as error:
        raise ArcError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft path for a file or a folder, which then takes the place of `path`.

    All or nothing, so that an interruption or a full disk leaves what was there. Who may read it is kept.
    """
    draft = path.resolve().with_name(f"{draft_prefix(path)}{secrets.token_hex(4)}")  # no other writer's
    try:
        if path.is_file():
            draft.touch(0o600)
        yield draft
        publish(draft, path)
    except OSError as error:
        raise ArcError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            if draft.is_dir():
                shutil.rmtree(draft)
            else:
                draft.unlink()


def publish(draft: Path, path: Path) -> None:
    """Renames a draft to `path`, and gives it the owner and the mode of what it replaces."""
    if path.exists():
        with suppress(OSError):  # only root may give a file away, and some file systems have no owners
            os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        with suppress(OSError):
            shutil.copymode(path, draft)
    draft.replace(path.resolve())


def draft_prefix(path: Path) -> str:
    return f".{path.resolve().name}.partial-"


def is_special(path: Path) -> bool:
    """Whether this is a pipe or a device such as /dev/null, which may be written to but never replaced."""
    return path.exists() and not (path.is_file() or path.is_dir())
