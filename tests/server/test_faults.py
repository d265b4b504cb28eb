"""However the server ends, its clients hear of it, and no process or port is left."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.chat.tiny_tokenizer import ids
from tests.server.harness import PATIENCE, eventually


def gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def assert_ends(server, engine_pid, status):
    assert server.process.wait(PATIENCE) == status, server.log
    eventually(lambda: gone(engine_pid))
    socket.create_server(("127.0.0.1", server.port)).close()


@pytest.mark.parametrize(
    "fault, message",
    [("raise", "scripted fault"), ("kill", "signal 9"), ("hang", "not advanced"), ("spin", "not advanced")],
)
def test_an_engine_that_dies_or_stalls_fails_its_requests_and_the_process(launch, fault, message):
    server = launch("--stall-timeout", 3).ready()
    engine_pid = server.engine_pid
    stream = server.complete(max_tokens=30000, stream=True)
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(server.complete, max_tokens=30000)
        server.wait_for(running=2)
        if fault == "kill":
            os.kill(engine_pid, signal.SIGKILL)
        else:
            pool.submit(server.complete, extra=server.script(fault))
        if message == "not advanced":
            eventually(lambda: server.fetch("/health").status == 503)
        with pytest.raises(openai.APIError, match=message):
            list(stream)
        with pytest.raises(openai.InternalServerError, match=message):
            whole.result()
    assert_ends(server, engine_pid, 1)
    assert message in server.log.splitlines()[-1]


def test_an_engine_that_waits_for_a_grammar_has_not_stalled(launch):
    server = launch("--stall-timeout", 1).ready()
    waiting = server.send("/v1/completions", {"prompt": "x", "stream": True, **server.script("pause")})
    lines = waiting.getresponse()
    # They come 0.3 s apart.
    assert [next(lines) for _ in range(16)][::2] == [b": keep-alive\n"] * 8
    assert server.fetch("/health").status == 200
    waiting.close()


def test_sigterm_during_an_upload_is_a_503(launch):
    server = launch("--drain-timeout", PATIENCE).ready()
    engine_pid = server.engine_pid
    upload = server.send("/v1/completions", b'{"prompt": ', {"Content-Length": "100"})
    eventually(lambda: server.metric("arc:request_memory_bytes"))
    server.process.terminate()
    eventually(lambda: "status=503" in server.log)
    upload.send(b" " * 89)  # a client may read nothing until it has sent all
    assert upload.getresponse().status == 503
    upload.close()
    assert_ends(server, engine_pid, 0)


def test_sigterm_to_the_whole_group_drains_and_then_exits(launch):
    server = launch("--drain-timeout", PATIENCE).ready()
    engine_pid = server.engine_pid
    endless = server.complete(max_tokens=30000, stream=True)
    finite = server.complete(max_tokens=500, stream=True)
    os.killpg(server.process.pid, signal.SIGTERM)
    eventually(lambda: server.fetch("/health").status == 503)
    assert server.fetch("/v1/completions", {"prompt": "x"}).status == 503
    assert "".join(chunk.choices[0].text for chunk in finite) == "a" * 500
    endless.close()
    assert_ends(server, engine_pid, 0)


@pytest.mark.parametrize("impatient", [False, True])
def test_the_drain_ends_at_its_timeout_or_a_second_signal(launch, impatient):
    server = launch("--drain-timeout", PATIENCE if impatient else 0.2).ready()
    engine_pid = server.engine_pid
    stream = server.complete(max_tokens=30000, stream=True)
    server.process.send_signal(signal.SIGINT)
    if impatient:
        eventually(lambda: "draining" in server.log)
        server.process.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    assert_ends(server, engine_pid, 0)


def test_killing_the_server_ends_even_a_hung_engine(launch):
    server = launch("--stall-timeout", 8).ready()
    engine_pid = server.engine_pid
    stream = server.complete(extra=server.script(ids("a"), "hang"), stream=True)
    next(stream)
    server.process.kill()
    stream.close()
    assert_ends(server, engine_pid, -signal.SIGKILL)


def test_while_loading_health_fails_the_port_is_held_and_a_signal_stops_it(launch, tmp_path):
    (tmp_path / "loading").touch()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = launch("--port", port)
    server.port, engine_pid = port, server.engine_pid
    assert [server.fetch(path).status for path in ("/health", "/v1/models")] == [503, 503]

    # The folder holds no model, so the port must have been tried first.
    (empty := tmp_path / "empty").mkdir()
    second = launch("--port", port, model=empty)
    assert second.process.wait(PATIENCE) == 1 and f"port {port}: Address already in use" in second.log

    server.process.terminate()
    assert_ends(server, engine_pid, 0)


def test_weights_that_cannot_be_loaded_are_one_clear_error(launch):
    server = launch(scripted=False)
    assert server.process.wait(PATIENCE) == 1
    assert "safetensors" in server.log.splitlines()[-1] and "Traceback" not in server.log
