"""A log that cannot be written costs only its lines, and users' text in it stays text."""

import os
import pty
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
import structlog

from arc.system import logs
from tests.server.harness import PATIENCE, eventually

SMALL = {"prompt": "x", "max_tokens": 1}


def healthy(server):
    with suppress(ConnectionError):
        return server.fetch("/health").status == 200


@pytest.mark.parametrize("kind", ["closed pipe", "unread pipe", "closed terminal", "full disk"])
def test_the_server_outlives_its_log(launch, kind):
    reader, writer = pty.openpty() if kind == "closed terminal" else os.pipe()
    if kind == "full disk":
        os.dup2(full := os.open("/dev/full", os.O_WRONLY), writer)
        os.close(full)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = launch("--port", port, "--log-prompts", stderr=writer)
    server.port = port
    os.close(writer)
    with open(reader) as log:
        eventually(lambda: healthy(server))
        stream = server.send("/v1/completions", {"prompt": "x", "max_tokens": 300, "stream": True})
        if kind != "unread pipe":
            log.close()
        if kind == "closed terminal":
            os.killpg(server.process.pid, signal.SIGHUP)
        for _ in range(8):
            assert server.fetch("/v1/completions", SMALL | {"user": "u" * (1 << 20)}).status == 200
        assert stream.getresponse().read().count(b'"text":"a') > 0
        stream.close()
        eventually(lambda: server.metric("arc:log_lines_dropped_total") > 0)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("redirect", ["2>/dev/full", "2>&-"])
def test_any_process_can_log_and_warn_without_a_log(redirect):
    code = "from arc.system.logs import *; import warnings; guard_stderr(); configure_logging()"
    code += "; structlog.get_logger().info('x'); warnings.warn('x'); print('x', file=sys.stderr); print('ok')"
    result = subprocess.run(
        ["sh", "-c", f'"$0" -c "$1" {redirect}', sys.executable, code], capture_output=True
    )
    assert (result.returncode, result.stdout) == (0, b"ok\n")


def test_a_log_that_recovers_has_whole_lines_in_order_and_the_rest_are_counted(monkeypatch):
    monkeypatch.setattr(logs, "MAX_BACKLOG_BYTES", 1 << 16)
    reader, writer = os.pipe()
    output, lines = logs.LossyOutput(writer), [b"%999d\n" % number for number in range(500)]
    output.waits = False
    for line in lines:
        output.write(line)
    assert 0 < output.dropped_lines < 500
    with open(reader, "rb") as log:
        kept = [log.readline() for _ in range(500 - output.dropped_lines)]
        threading.Thread(target=output.write, args=[b"again\n"]).start()
        assert log.readline() == b"again\n"
    os.close(writer)
    assert kept == sorted(set(kept) & set(lines))


def test_the_next_line_says_how_many_were_dropped(monkeypatch, capsys):
    monkeypatch.setattr(logs.output, "dropped_lines", 7)
    logs.configure_logging()
    for event in ("first", "second"):
        structlog.get_logger().info(event)
    assert ["dropped_lines=7" in line for line in capsys.readouterr().err.splitlines()] == [True, False]


def test_an_exception_cannot_steer_the_terminal_or_forge_a_line(capsys):
    logs.configure_logging()
    structlog.get_logger().error("a\x1b[2J", exc_info=ValueError("b\x1b[2J\nforged"))
    text = capsys.readouterr().err
    assert "\x1b" not in text and "\nforged" not in text and r"b\x1b[2J" in text


def test_escapes_in_a_url_or_a_field_are_spelled_out(scripted):
    scripted.fetch("/%1b%5b2J%07%c2%9b%e2%80%ae%0d%0aone")
    scripted.fetch("/v1/completions", SMALL | {"\x1b[2Jtwo": 1})
    eventually(lambda: "2Jtwo" in scripted.log)
    assert r"\x1b[2J\x07" in scripted.log and scripted.log.replace("\n", "").isprintable()
