"""Too many clients, and clients that leave or stop reading."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.chat.tiny_tokenizer import ids
from tests.server.harness import PATIENCE, eventually, user

ENDLESS = {"prompt": "x", "max_tokens": 30000}


def test_past_the_queue_comes_a_429_and_leaving_makes_room(scripted):
    scripted.wait_idle()
    held = [scripted.send("/v1/completions", ENDLESS | {"n": 2, "stream": bool(at % 2)}) for at in range(4)]
    scripted.wait_for(running=4, waiting=4)
    with pytest.raises(openai.RateLimitError) as refusal:
        scripted.complete(stream=True)
    assert refusal.value.response.headers["Retry-After"] == "1"
    assert scripted.fetch("/health").status == 200
    for connection in held:
        connection.close()
    scripted.wait_idle()
    assert len(scripted.complete(n=20, max_tokens=1).choices) == 20


def test_finished_choices_give_up_their_places(scripted):
    scripted.wait_idle()
    # Seven prompts leave room for one token each, and the eighth runs on.
    prompts = [[5] * 32767] * 7 + [[5]]
    held = scripted.send("/v1/completions", ENDLESS | {"prompt": prompts})
    scripted.wait_for(running=1, waiting=0)
    assert scripted.complete(max_tokens=1).choices[0].text == "a"
    held.close()
    scripted.wait_idle()


def test_the_default_queue_takes_a_burst_beside_the_largest_request(launch):
    server = launch().ready()
    held = server.send("/v1/completions", ENDLESS | {"prompt": [[5]] * 16, "n": 128})
    server.wait_for(idle=False)
    burst = [server.send("/v1/completions", {"prompt": "x", "max_tokens": 1}) for _ in range(500)]
    eventually(lambda: (status := server.status())["running"] + status["waiting"] == 2548)
    held.close()
    assert {connection.getresponse().status for connection in burst} == {200}
    for connection in burst:
        connection.close()


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_a_request_that_is_still_queued(scripted, stream):
    running = scripted.send("/v1/completions", ENDLESS | {"n": 4})
    scripted.wait_for(running=4, waiting=0)
    queued = scripted.send("/v1/completions", ENDLESS | {"stream": stream})
    scripted.wait_for(running=4, waiting=1)
    queued.close()
    scripted.wait_for(running=4, waiting=0)
    running.close()
    scripted.wait_idle()


def test_hanging_up_straight_after_sending_is_noticed_too(scripted):
    script = scripted.script(*["wait"] * 100_000)
    for _ in range(30):
        scripted.send("/v1/completions", ENDLESS | script).close()
        scripted.complete(max_tokens=1)
    scripted.wait_idle()


def test_a_client_that_stops_reading_is_dropped_and_delays_nobody(launch):
    server = launch("--client-timeout", 1).ready()
    script = server.script(*[ids("a" * 10)] * 3000)
    body = {"messages": user("x"), "stream": True, "logprobs": True, "top_logprobs": 20, **script}
    stuck = server.send("/v1/chat/completions", body)
    stuck.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    assert server.complete(max_tokens=3).choices[0].text == "aaa"
    eventually(lambda: "dropped a client" in server.log and "status=499" in server.log)
    server.wait_idle()
    stuck.close()

    half_sent = server.fetch("/v1/completions", b"{", {"Content-Length": "100"})
    assert half_sent.status == 408
    for unfinished in (b"", b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"):
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as quiet:
            quiet.sendall(unfinished)
            assert quiet.recv(1) == b""


def test_a_stream_that_falls_behind_gets_larger_chunks_and_loses_nothing(scripted):
    script = scripted.script(*[ids("a" * 20)] * 500)
    body = {"messages": user("x"), "max_tokens": 10000, "stream": True, "logprobs": True, "top_logprobs": 20}
    before = scripted.wait_idle()["counters"]["generated_tokens"]
    connection = scripted.send("/v1/chat/completions", body | script)
    eventually(lambda: scripted.status()["counters"]["generated_tokens"] == before + 10000)
    events = [line[6:] for line in connection.getresponse() if line.startswith(b"data: {")]
    sizes = [len(json.loads(event)["choices"][0]["delta"]["content"]) for event in events]
    assert sum(sizes) == 10000 and len(sizes) < 500
    connection.close()


def test_huge_prompts_are_tokenised_aside(scripted):
    with ThreadPoolExecutor() as pool:
        huge = pool.submit(scripted.fetch, "/tokenize", {"prompt": "word " * 400_000})
        answered = 0
        while not huge.done():
            answered += len(list(scripted.complete(max_tokens=2, stream=True))) > 0
    # On the event loop, or with the interpreter locked, it would let none through while it ran.
    assert huge.result().json["count"] == 2_000_001 and answered >= 5


def test_neither_many_choices_nor_a_cohort_keeps_another_request_waiting(launch):
    server = launch("--dummy-weights", "--max-seqs", 2, scripted=False).ready()
    endless = {"ignore_eos": True}
    with server.complete(n=128, max_tokens=50, stream=True, extra=endless) as many:
        next(many)
        server.complete(max_tokens=1)
        assert server.status()["waiting"] > 64
    server.wait_idle()
    with server.complete(max_tokens=30000, stream=True, extra=endless) as older:
        next(older)
        cohort = server.complete(["a", "b"], max_tokens=3, extra=endless | {"start_together": True})
        assert cohort.usage.completion_tokens == 6
        assert server.status()["counters"]["generated_tokens"] < 30000
