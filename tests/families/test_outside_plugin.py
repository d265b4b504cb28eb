"""The tutorial's package, installed apart from Arc as a user would install it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "arc-seed-oss"


def test_it_is_found_and_passes_the_conformance_suite(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))

    def python(*arguments):
        command, environ = [sys.executable, "-m", *map(str, arguments)], os.environ | {"PYTHONPATH": path}
        result = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
        return result.stdout

    assert "seed_oss" not in python("arc", "plugins")
    python("pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, source)
    shutil.rmtree(source / "arc_seed_oss")
    assert "seed_oss" in python("arc", "plugins")
    assert int(re.search(r"(\d+) passed", python("pytest", "-q", source / "tests"))[1]) >= 12


def test_the_tutorial_shows_every_file_as_it_is():
    page = (ROOT / "docs" / "plugins.md").read_text()
    files = [EXAMPLE / "pyproject.toml", *EXAMPLE.glob("arc_seed_oss/*.py"), *EXAMPLE.glob("tests/*.py")]
    assert len(files) == 5
    assert [file.name for file in files if file.read_text() not in page] == []
