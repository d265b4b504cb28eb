"""The real hub client against a hub on loopback. It reads its settings on import, hence the subprocesses."""

import errno
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.types.errors import ArcError
from arc.weights import hub
from tests.config.support import SMALL, model_folder, python

OLD, NEW = "c" * 40, "d" * 40
FILES = {
    "config.json": json.dumps(SMALL),
    "generation_config.json": json.dumps({"eos_token_id": 7}),
    "tokenizer.json": "{}",
    "tokenizer_config.json": "{}",
    "chat_template.jinja": "template",
    "additional_chat_templates/tool_use.jinja": "tools",
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}),
    "1.safetensors": "one",
    "2.safetensors": "two",
    "consolidated.safetensors": "not in the index",
}
START = """
import sys
from arc.config.announce import announce
from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.types.errors import ArcError
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
try:
    config = resolve(EngineOptions(model_id="org/gated", device="cpu", **options))
    announce(config)
    checkpoint = config.checkpoint
    texts = [checkpoint.file("chat_template.jinja"), *checkpoint.files("additional_chat_templates")]
    texts += checkpoint.weight_files()
    print(*checkpoint.eos_token_ids, *(path.read_text() for path in texts if path))
except ArcError as error:
    print(error)
"""
WHOLE = "7 template tools one two"
TOKEN = {"HF_TOKEN": "hf_sesame"}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.paths.append(self.path)
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        model, action, revision, name = re.fullmatch(r"/(.+?/.+?)/(\w+)/([^/]+)/?(.*)", path).groups()
        commit = hub.refs.get(revision, revision)
        files = hub.commits.get(commit, {})
        content = files.get(name)
        if action == "tree" and (inside := [each for each in files if each.startswith(name)]):
            content = json.dumps([{"type": "file", "path": each, "size": 1, "oid": "0"} for each in inside])
        if name in hub.failing:
            status, code = 503, ""
        elif model not in ("org/gated", "org/open"):
            status, code = 404, "RepoNotFound"
        elif model == "org/gated" and self.headers["Authorization"] != "Bearer hf_sesame":
            status, code = 401, "GatedRepo"
        elif not files:
            status, code = 404, "RevisionNotFound"
        else:
            status, code = (200, "") if content else (404, "EntryNotFound")
        body = content.encode() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", commit)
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
        server.paths, server.failing, server.refs = [], set(), {"main": OLD, "v2": NEW}
        server.commits = {
            OLD: dict(FILES),
            NEW: FILES | {"1.safetensors": "uno", "chat_template.jinja": "newer"},
        }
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


def start(env, *options):
    """The end token, the templates and the weights that a start gets, or its error; and its log."""
    result = python("-c", START, *options, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1], result.stdout + result.stderr


def test_only_the_indexed_shards_are_downloaded_and_then_need_no_token_and_no_hub(server, env):
    found, log = start(env | TOKEN)
    assert found == WHOLE and OLD in log and "cache alone" not in log
    assert not any("consolidated" in path for path in server.paths)
    server.paths.clear()
    assert start(env | {"HF_HUB_OFFLINE": "1"})[0] == WHOLE and not server.paths
    found, log = start(env)
    assert found == WHOLE and re.search("using the cache alone.*gated", log) and len(server.paths) == 1
    server.failing = {"config.json"}
    found, log = start(env | TOKEN)
    assert found == WHOLE and re.search("using the cache alone.*503", log)


@pytest.mark.parametrize(
    "name", ["generation_config.json", "chat_template.jinja", "additional_chat_templates"]
)
def test_an_unreachable_file_is_not_an_absent_one(server, env, name):
    server.failing = {name}
    assert re.match(f"{name} .*503", start(env | TOKEN)[0])


def test_without_the_hub_a_usual_file_is_absent_only_on_someones_word(env):
    start(env | TOKEN)
    cache = env["HF_HUB_CACHE"] / "models--org--gated"
    (cache / "snapshots" / OLD / "chat_template.jinja").unlink()
    assert re.match("chat_template.jinja .*HF_HUB_OFFLINE=1", start(env)[0])
    assert start(env | {"HF_HUB_OFFLINE": "1"})[0] == "7 tools one two"
    (cache / "trees").mkdir()
    listing = {name: {} for name in FILES if name != "chat_template.jinja"}
    (cache / "trees" / f"{OLD}.json").write_text(json.dumps({"files": listing}))
    assert start(env)[0] == "7 tools one two"


def test_the_caches_branch_moves_only_once_the_new_weights_are_whole(server, env):
    start(env | TOKEN)
    server.refs["main"], offline = NEW, env | {"HF_HUB_OFFLINE": "1"}
    assert python("-m", "arc", "doctor", "-m", "org/gated", env=env | TOKEN).returncode == 0
    assert any(NEW in path for path in server.paths)
    assert start(offline)[0] == WHOLE
    assert start(env | TOKEN)[0] == start(offline)[0] == "7 newer tools uno two"
    assert start(offline, "revision", OLD)[0] == WHOLE


def test_a_revision_and_another_models_tokenizer(env):
    assert start(env | TOKEN, "revision", "v2")[0] == "7 newer tools uno two"
    options, mixed = ("revision", "v2", "tokenizer", "org/open"), "7 template tools uno two"
    assert start(env | TOKEN, *options)[0] == start(env | {"HF_HUB_OFFLINE": "1"}, *options)[0] == mixed
    assert "no branch, tag or commit 'v3'" in start(env | TOKEN, "revision", "v3")[0]


def test_doctor_sees_that_a_hub_model_has_no_safetensors(server, env):
    server.commits[OLD] = {"config.json": FILES["config.json"], "pytorch_model.bin": "pickle"}
    result = python("-m", "arc", "doctor", "-m", "org/open", env=env)
    assert result.returncode == 1 and "only safetensors" in result.stdout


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
    monkeypatch.setattr(hub, "is_known_absent", lambda *arguments: True)
    monkeypatch.setattr(hub, "set_cached_commit", lambda *arguments: None)
    monkeypatch.setattr(hub, "cache_space", lambda: (tmp_path, 1000))
    with pytest.raises(ArcError, match=r"more in .*HF_HOME"):
        resolve(EngineOptions(model_id="org/model", device="cpu"), {})
    assert resolve(EngineOptions(model_id="org/model", device="cpu", dummy_weights=True), {})
