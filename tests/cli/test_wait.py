import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from arc.cli.commands import wait
from tests.config.support import arc


@contextmanager
def answering(*statuses, linger=False):
    """A server that gives these answers, and then closes its port: at once, unless it is to linger."""
    left, over = list(statuses), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(left.pop(0) if self.path == "/health" else 404)
            self.end_headers()

    server = HTTPServer(("127.0.0.1", 0), Handler)

    def serve():
        with server:
            for _ in statuses:
                server.handle_request()
            if linger:
                over.wait()

    threading.Thread(target=serve, daemon=True).start()
    yield server.server_port
    over.set()
    assert not left


@pytest.fixture
def closed_port():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield deaf.getsockname()[1]


def test_it_waits_through_loading():
    with answering(503, 503, 200, linger=True) as port:
        result = arc("wait", "-p", port, "--pid", os.getpid())
    assert (result.exit_code, result.output) == (0, "")


@pytest.mark.parametrize(("status", "message"), [(503, "has exited"), (404, "is not Arc")])
def test_a_server_that_dies_or_is_not_arc(status, message):
    with answering(status) as port:
        result = arc("wait", "-p", port, "--timeout", 60)
    assert result.exit_code == 1 and message in result.stderr


def test_a_dead_process_counts_even_before_it_is_collected(closed_port):
    with subprocess.Popen([sys.executable, "-c", ""]) as process:
        result = arc("wait", "-p", closed_port, "--pid", process.pid, "--timeout", 60)
    assert result.exit_code == 1 and "has exited" in result.stderr


def test_both_timeouts(closed_port):
    assert "nothing listens" in arc("wait", "-p", closed_port, "--connect-timeout", 0).stderr
    living = ("--pid", os.getpid(), "--connect-timeout", 0)
    assert "not ready after 0.2 s" in arc("wait", "-p", closed_port, *living, "--timeout", 0.2).stderr


@contextmanager
def newcomer():
    """A process that has no port, like a server that has yet to find its own taken."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process


def test_an_older_server_on_the_port_is_not_the_one_awaited(monkeypatch):
    monkeypatch.setattr(wait, "PIPELINE_SECONDS", 0)
    with answering(200, linger=True) as port, newcomer() as process:
        result = arc("wait", "-p", port, "--pid", process.pid)
    assert result.exit_code == 1 and f"older server (process {os.getpid()})" in result.stderr


def test_the_server_may_be_a_wrappers_child():
    with answering(200, linger=True) as port:
        assert arc("wait", "-p", port, "--pid", os.getppid(), "--timeout", 60).exit_code == 0


@pytest.mark.parametrize("survives", [True, False])
def test_where_the_ports_owner_is_hidden_the_process_must_survive(monkeypatch, survives):
    monkeypatch.setattr(wait, "BIND_SECONDS", 0 if survives else 60)
    with answering(200) as port, newcomer() as process:

        def hidden(port):
            if not survives:
                process.kill()
            return set()

        monkeypatch.setattr(wait, "listeners", hidden)
        assert arc("wait", "-p", port, "--pid", process.pid).exit_code == (0 if survives else 1)
