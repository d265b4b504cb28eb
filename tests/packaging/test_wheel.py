import configparser
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.config.support import python

ROOT = Path(__file__).parents[2]
PACKAGES = ("arc", "arc_plugins", "flags")
PRINT_REVISION = "from arc.system.revision import revision; print(revision())"


@pytest.fixture
def source(tmp_path):
    """A copy, since a build leaves files behind."""
    folder = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitattributes"):
        shutil.copy(ROOT / name, folder)
    return folder


def test_the_wheel_holds_every_file_and_registers_every_plugin(source, tmp_path):
    expected = {
        str(p.relative_to(source)) for name in PACKAGES for p in (source / name).rglob("*") if p.is_file()
    }
    (source / "tests").mkdir()
    (source / "tests" / "__init__.py").touch()
    built = python(
        "-c", f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})", cwd=source
    )
    assert built.returncode == 0, built.stderr
    (path,) = tmp_path.glob("arc_engine-*.whl")
    with zipfile.ZipFile(path) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        entries = configparser.ConfigParser()
        entries.read_string(wheel.read(next(n for n in wheel.namelist() if "entry_points" in n)).decode())
    assert entries["console_scripts"]["arc"] == "arc.cli:main"
    plugins = {f"arc_plugins.{path.parent.name}" for path in (ROOT / "arc_plugins").glob("*/__init__.py")}
    assert set(entries["arc"].values()) == plugins


def test_the_revision_comes_from_git_and_survives_an_archive(source, tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=source, text=True).strip()

    def revision(folder):
        return python("-c", PRINT_REVISION, cwd=folder).stdout.strip()

    (source / "arc/system/archived_commit.txt").write_text("$Format:%H$\n")  # this tree may be an archive
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Test")
    commit = git("rev-parse", "HEAD")[:12]
    assert revision(source) == commit
    git("archive", "-o", str(tmp_path / "arc.zip"), "HEAD")
    shutil.unpack_archive(tmp_path / "arc.zip", tmp_path / "unpacked")
    assert revision(tmp_path / "unpacked") == commit
    (source / "README.md").write_text("changed")
    assert revision(source) == f"{commit}-dirty"
