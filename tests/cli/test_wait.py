import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.config.support import arc


@contextmanager
def answering(*statuses):
    """A server that gives these answers, and then closes its port."""
    left = list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(left.pop(0) if self.path == "/health" else 404)
            self.end_headers()

    server = HTTPServer(("127.0.0.1", 0), Handler)

    def serve():
        with server:
            for _ in statuses:
                server.handle_request()

    threading.Thread(target=serve, daemon=True).start()
    yield server.server_port
    assert not left


@pytest.fixture
def closed_port():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield deaf.getsockname()[1]


def test_it_waits_through_loading():
    with answering(503, 503, 200) as port:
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
