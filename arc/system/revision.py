"""Which Arc this is, for logs and records."""

import json
import subprocess
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ARCHIVE_STAMP = Path(__file__).with_name("archived_commit.txt")  # `git archive` fills it in
DIGITS = 12


@cache
def revision() -> str:
    """The commit, ending in -dirty if tracked files differ from it; failing that, the package's version."""
    return _from_git() or _from_archive() or _from_package()


def _from_git() -> str | None:
    # An installed Arc may lie inside someone else's repository, whose commit says nothing about it.
    if not (ROOT / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", f"--abbrev={DIGITS}", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _from_archive() -> str | None:
    stamp = ARCHIVE_STAMP.read_text().strip()
    return None if stamp.startswith("$") else stamp[:DIGITS]


def _from_package() -> str:
    try:
        package = distribution("arc-engine")
    except PackageNotFoundError:
        return "unknown"
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id", "")[:DIGITS] or package.version
