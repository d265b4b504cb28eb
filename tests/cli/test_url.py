"""`arc run --url`, against a real server, and against one that answers as it is told to."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from arc.cli import run_remote
from tests.cli.test_batch import ENDLESS, line
from tests.config.support import arc
from tests.server.harness import Server

STATUS = {"model": "m", "max_seqs": 1, "dummy_weights": False, "dtype": "float32", "expert_bits": None}
REPLY = {"id": "x", "choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}


@pytest.fixture(scope="module")
def server(talker, tmp_path_factory):
    options = ("--api-key", "key", "--max-seqs", 2, "--max-queue", 0)
    with Server(talker, *options, logs=tmp_path_factory.mktemp("logs")) as server:
        yield server.ready()


@pytest.fixture
def job(tmp_path):
    def job(url, lines, *more):
        requests, output = tmp_path / "in", tmp_path / "out"
        requests.write_text("\n".join(lines))
        result = arc("run", "--url", url, "--requests", requests, "-o", output, *more)
        return result, {each["custom_id"]: each for each in map(json.loads, output.read_text().splitlines())}

    return job


def test_a_job_gets_the_answers_of_a_local_one_and_resumes(server, job, llm, run, tmp_path):
    lines = [*map(line, "abcde"), line("hot", temperature=-1), line("x").replace("/v1/chat", "@other/v1")]
    assert "give --api-key" in job(server.url, lines)[0].stderr
    result, results = job(f"{server.url}/v1/", lines, "--api-key", "key")
    assert result.exit_code == 1 and "2 of 7" in result.stderr
    assert "temperature" in results["hot"]["error"]["message"]
    for key in "abcde":
        assert (
            results[key]["response"]["body"]["choices"][0]["message"]["content"]
            == llm.chat(key, **ENDLESS).text
        )
    result, again = job(server.url, map(line, "abcdef"), "--api-key", "key")
    assert result.exit_code == 0 and sorted(again) == [*"abcdef"] and again["a"] == results["a"]
    assert run("--requests", tmp_path / "in", "-o", tmp_path / "out").exit_code == 0


def test_a_while_read_loop_keeps_its_lines_and_is_warned(server, llm):
    command = f"{sys.executable} -m arc run -q --url {server.url} --api-key key --max-tokens 12"
    loop = f"printf 'a\\nb\\n' | while read -r word; do {command} $word; done"
    done = subprocess.run(loop, shell=True, capture_output=True)
    assert done.stdout.decode() == "".join(llm.chat(word, max_tokens=12).text + "\n" for word in "ab")
    assert done.stderr.count(b"\n") == 1 and b"left unread" in done.stderr


def test_what_cannot_reach_the_server_is_refused():
    for options in (
        ["--url", "http://127.0.0.1:1", "--dummy-weights"],
        ["--url", ""],
        ["--url", "127.0.0.1"],
    ):
        assert arc("run", *options, "hello").exit_code == 2


@pytest.fixture
def scripted(monkeypatch):
    """A server that answers each POST with the next of its `statuses`. For None, it hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200 if self.path == "/v1/arc/status" else 404, STATUS | {"cache": server.cache})

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if status := server.statuses.pop(0):
                self.reply(status, REPLY if status == 200 else {"error": {"message": "no"}})

        def reply(self, status, body):
            self.send_response_only(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    monkeypatch.setattr(run_remote, "RETRY_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.cache = f"http://127.0.0.1:{server.server_port}", {"type": "auto"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("ending", [503, None])
def test_a_full_queue_is_waited_for_and_a_lost_server_ends_the_job(scripted, job, ending):
    scripted.statuses = [429, 429, 200, 500, 200, ending]
    result, results = job(scripted.url, map(line, "abcde"))
    assert result.exit_code == 1 and "failed=1 left=2 answered=2" in result.stderr
    assert [key for key, each in results.items() if each["response"]] == ["a", "c"]

    scripted.statuses = [200] * 3
    assert job(scripted.url, map(line, "abcde"))[0].exit_code == 0
    scripted.cache = {"type": "turboquant"}
    assert "cache_type: auto then, turboquant now" in job(scripted.url, map(line, "abcde"))[0].stderr


def test_an_answer_that_breaks_off_is_a_failure(scripted):
    scripted.statuses = [200]
    result = arc("run", "--url", scripted.url, "hello")
    assert result.exit_code == 1 and "no answer from" in result.stderr
