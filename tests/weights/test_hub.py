"""The real hub client against a hub on loopback. It reads its settings on import, hence the subprocesses."""

import errno
import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest

from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.types.errors import ArcError
from arc.weights import hub
from tests.config.support import SMALL, model_folder, python

FILES = {
    "config.json": json.dumps(SMALL),
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}),
    "1.safetensors": "one",
    "2.safetensors": "two",
    "consolidated.safetensors": "not in the index",
}
FETCH = """
from arc.weights.checkpoint import Checkpoint
print(*(path.read_text() for path in Checkpoint.open("org/gated").weight_files()))
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        content = FILES.get(self.path.rpartition("/")[2])
        if not self.path.startswith("/org/gated/"):
            status, code = 404, "RepoNotFound"
        elif self.headers["Authorization"] != "Bearer hf_sesame":
            status, code = 401, "GatedRepo"
        else:
            status, code = (200, "") if content else (404, "EntryNotFound")
        body = content.encode() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def env(server, tmp_path):
    return {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": tmp_path,
        "HF_HUB_CACHE": tmp_path / "hub",
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_TOKEN": "",
    }


def the_one_message(model, env):
    result = python("-m", "arc", "run", "-m", model, "hello", env=env)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def test_only_the_indexed_shards_are_downloaded_and_then_work_offline(server, env):
    online = python("-c", FETCH, env=env | {"HF_TOKEN": "hf_sesame"})
    assert (online.stdout, online.stderr) == ("one two\n", "")
    assert not any("consolidated" in path for path in server.paths)
    server.paths.clear()
    assert python("-c", FETCH, env=env | {"HF_HUB_OFFLINE": "1"}).stdout == "one two\n"
    assert not server.paths


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("org/gated", {}, "is gated"),
        ("org/mistyped", {}, "check the spelling"),
        ("not a name", {}, "neither a folder nor a hub name"),
        ("org/gated", {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
    ],
)
def test_each_failure_is_one_message(env, model, changes, message):
    assert message in the_one_message(model, env | changes)


def test_no_network_is_one_message(env):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert "cannot be reached" in the_one_message("org/gated", env | {"HF_ENDPOINT": endpoint})


def test_a_disk_that_fills_up_is_named(monkeypatch):
    def download(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(hub, "_ask", lambda *arguments: "c" * 40)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ArcError, match=r"is full.*HF_HOME"):
        hub.download("org/model", "c" * 40, "model.safetensors")


def test_a_disk_that_is_too_small_is_noticed_before_the_download(monkeypatch, tmp_path):
    folder = Path(model_folder(tmp_path))
    monkeypatch.setattr(hub, "current_commit", lambda *arguments: "c" * 40)
    monkeypatch.setattr(hub, "snapshot", lambda *arguments: folder)
    monkeypatch.setattr(hub, "download", lambda *arguments: None)
    monkeypatch.setattr(hub, "set_cached_commit", lambda *arguments: None)
    monkeypatch.setattr(hub, "cache_space", lambda: (tmp_path, 1000))
    with pytest.raises(ArcError, match=r"more in .*HF_HOME"):
        resolve(EngineOptions(model_id="org/model", device="cpu"), {})
    assert resolve(EngineOptions(model_id="org/model", device="cpu", dummy_weights=True), {})
