"""`--url`, against a mock server on loopback."""

import asyncio
import json
import threading

import msgspec
import pytest
from aiohttp import web

from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.types.request import Request
from tests.bench.fakes import Clock, FakeEngine


class MockServer:
    """Takes one step for each look at its status, so a loaded machine cannot shorten a window."""

    def __init__(self, model):
        options = EngineOptions(model_id=model, dummy_weights=True, device="cpu")
        self.engine = FakeEngine(resolve(options), Clock())
        self.bodies, self.streams = [], {}
        self.status_code, self.refusal, self.cut_after = 200, None, None

    async def status(self, request):
        if request.headers.get("Authorization") != "Bearer key":
            return web.Response(status=401)
        for output in [] if self.engine.idle else self.engine.step():
            index, queue = self.streams[output.id]
            queue.put_nowait(
                {"index": index, "token_ids": output.tokens, "finish_reason": output.finish_reason}
            )
        return web.Response(status=self.status_code, body=msgspec.json.encode(self.engine.status()))

    async def completions(self, request):
        self.bodies.append(body := await request.json())
        if self.refusal:
            return web.Response(status=429, text=self.refusal)
        prompts, queue = body["prompt"] if body["start_together"] else [body["prompt"]], asyncio.Queue()
        for index, prompt in enumerate(prompts):
            self.streams[name := str(len(self.streams))] = index, queue
            self.engine.submit(Request(id=name, prompt=prompt, max_tokens=body["max_tokens"]))
        await (response := web.StreamResponse()).prepare(request)
        for _ in range(self.cut_after or len(prompts) * body["max_tokens"]):
            event = f": keep-alive\n\ndata: {json.dumps({'choices': [await queue.get()]})}\n\n".encode()
            await response.write(event[:30])
            await response.write(event[30:])
        return response


@pytest.fixture
def server(model, monkeypatch):
    monkeypatch.setattr("arc.bench.driver.load.HTTP_STATUS_SECONDS", 0.005)
    mock, app, loop = MockServer(model), web.Application(), asyncio.new_event_loop()
    app.add_routes([web.get("/v1/arc/status", mock.status), web.post("/v1/completions", mock.completions)])
    runner = web.AppRunner(app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield mock
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def against(arc, server, tmp_path):
    path = tmp_path / "record.json"
    shared = ["--url", f"{server.url}/v1", "--api-key", "key", "--cell", "B=3 new=60", "--json", path]
    return lambda *arguments: arc(*shared, *arguments, path=path)


@pytest.mark.parametrize(("transport", "requests"), [("http", 1), ("http-clients", 3)])
def test_a_running_server_is_measured(against, server, transport, requests):
    run = against("--transport", transport)
    (cell,) = run.cells
    assert run.status == 0 and cell.tok_s > 0 and cell.ms_per_step > 0
    assert cell.offered_per_step == pytest.approx(3, rel=0.05)  # separate clients may finish a step apart
    assert run.record.foreign_processes.startswith("could not be checked")
    assert [body["start_together"] for body in server.bodies] == [requests == 1] * requests
    assert all(body["ignore_eos"] and body["temperature"] == 0 for body in server.bodies)


@pytest.mark.parametrize(
    ("fault", "verdict", "reason"),
    [
        ({"status_code": 404}, "fail", "engine: /v1/models answered 404, and listed no model"),
        ({"refusal": "busy"}, "fail", "request: a request failed: HTTP 429: busy"),
        ({"cut_after": 10}, "fail", "request: a request failed: its stream ended early"),
    ],
)
def test_a_faulty_server_voids_the_cell(against, server, fault, verdict, reason):
    vars(server).update(fault)
    run = against()
    assert (run.status, run.cells[0].verdict, run.cells[0].reason) == (3, verdict, reason)


def test_tokens_without_counters_cannot_answer(against, server):
    server.engine.count = lambda **amounts: None
    (cell,) = against().cells
    assert (cell.verdict, cell.tok_s) == ("cannot-answer", None) and "180 tokens arrived" in cell.reason


def test_a_wrong_key_is_named(against):
    assert against("--api-key", "wrong").cells[0].reason.endswith("401; give --api-key")
