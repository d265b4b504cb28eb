"""`--url`, against a mock of a server that has only OpenAI's routes."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from arc.bench.driver.guards import UNCHECKED

FIELDS = {"model", "prompt", "max_tokens", "stream", "stream_options", "temperature", "top_p", "ignore_eos"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "theirs"}]}')

    def do_POST(self):
        server = self.server
        server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()
        tokens = server.ends_after or body["max_tokens"]
        for _ in range(0, tokens, server.tokens_per_chunk):
            self.send({"choices": [{"text": "a", "finish_reason": None}], "usage": None})
            time.sleep(0.01)
        self.send({"choices": [{"text": "", "finish_reason": "stop" if server.ends_after else "length"}]})
        if server.has_usage:
            self.send({"choices": [], "usage": {"completion_tokens": tokens}})
        self.wfile.write(b"data: [DONE]\r\n\r\n")

    def send(self, chunk):
        self.wfile.write(f"data:{json.dumps(chunk)}\r\n\r\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(bodies=[], tokens_per_chunk=1, has_usage=True, ends_after=None)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def against(arc, server, tmp_path):
    path = tmp_path / "record.json"
    return lambda *arguments: arc("--url", server.url, "--json", path, *arguments, path=path)


@pytest.mark.parametrize("mode", ["decode", "closed"])
def test_it_is_measured_and_marked(against, server, arc, mode):
    run = against("--mode", mode, "--cell", "B=2 new=40")
    (cell,) = run.cells
    assert (run.status, cell.unchecked, cell.ms_per_step) == (0, UNCHECKED, None) and cell.tok_s > 0
    assert "theirs, on unknown hardware" in run.stdout and "could not be checked: drain" in run.stdout
    assert all(body.keys() == FIELDS and body["model"] == "theirs" for body in server.bodies)
    assert arc("show", run.path, "--view", "capacity").status == 0


@pytest.mark.parametrize("tokens_per_chunk, has_usage", [(1, True), (3, True), (3, False)])
def test_tokens_are_counted_however_they_are_chunked(against, server, tokens_per_chunk, has_usage):
    vars(server).update(tokens_per_chunk=tokens_per_chunk, has_usage=has_usage)
    (cell,) = against("--mode", "job", "--cell", "B=2 new=12").cells
    assert cell.tok_s * cell.seconds == pytest.approx(24)


def test_no_run_repeats_the_prompts_of_another(against, server):
    for _ in range(2):
        against("--mode", "job", "--cell", "B=1 prompt=20 new=2")
    first, second = (body["prompt"] for body in server.bodies)
    assert first[:8] != second[:8] and first[8:] == second[8:] and len(first) == 20


def test_a_server_that_ends_a_reply_early_is_void(against, server):
    server.ends_after = 3
    run = against("--mode", "job", "--cell", "B=1 new=12")
    assert (run.status, run.cells[0].reason) == (
        3,
        "request: a request failed: it ended after 3 of 12 tokens",
    )


def test_it_can_be_an_arm_beside_arcs_own_engine(arc, model, server, tmp_path):
    arms = ["--arm", f"ours: -m {model} --dummy-weights --device cpu", "--arm", f"other: --url {server.url}"]
    run = arc(
        *arms, "--mode", "job", "--cell", "B=1 prompt=8 new=4", "--json", path := tmp_path / "r", path=path
    )
    ours, other = run.cells
    assert (run.status, ours.unchecked, run.record.model) == (0, (), model) and other.ratio > 0
