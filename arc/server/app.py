"""The routes, and what stands before them: the key, readiness and the bound on the queue."""

import asyncio
import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from arc.engine.client import EngineClient
from arc.engine.telemetry import summarise
from arc.frontend.frontend import Service
from arc.frontend.generation import Job
from arc.server.exchange import Exchange
from arc.server.metrics import Metrics
from arc.server.openai import wire
from arc.server.openai.errors import ApiError
from arc.server.openai.listings import openai_model, openrouter_model
from arc.server.settings import ServerSettings
from arc.types.errors import RequestError

T = TypeVar("T")
_LARGE_BODY_BYTES = 1 << 16
_LANES = {"ordinary": 2, "large": 2, "grammar": 4}
_CLIENT_LEFT = 499
_REQUEST_ID = "X-Request-Id"
_FACTS = web.RequestKey("facts", dict[str, Any])  # for the request's log line


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json"
    )


def _digest(key: str) -> bytes:
    """Keys are compared by their digests, so that not even their length shows in the timing."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


class Api:
    service: Service  # set by `open`

    def __init__(self, settings: ServerSettings, engine: EngineClient) -> None:
        self.closed_because: str | None = "the model is loading"
        self.open_sequences = 0
        self._settings = settings
        self._engine = engine
        self._created = int(time.time())
        self._metrics: Metrics | None = None
        # Huge prompts and schemas have threads of their own, so ordinary requests never wait behind them.
        self._lanes = {lane: ThreadPoolExecutor(threads, lane) for lane, threads in _LANES.items()}

    def open(self, service: Service) -> None:
        self.service = service
        self._metrics = Metrics(service.name, self._engine.status)
        self.closed_because = None

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.shutdown(wait=False, cancel_futures=True)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._front], client_max_size=wire.MAX_BODY_BYTES)
        app.on_response_prepare.append(self._add_request_id)
        app.add_routes(
            [
                web.post("/v1/chat/completions", self._chat),
                web.post("/v1/completions", self._completion),
                web.post("/tokenize", self._tokenize),
                web.post("/detokenize", self._detokenize),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.get("/openrouter/v1/models", self._openrouter_models),
                web.get("/v1/arc/status", self._status),
                web.get("/metrics", self._prometheus),
                web.get("/health", self._health),
            ]
        )
        return app

    @web.middleware
    async def _front(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        started = time.monotonic()
        given = request.headers.get(_REQUEST_ID, "")
        request_id = given if re.fullmatch(r"[!-~]{1,128}", given) else secrets.token_hex(12)
        facts = request[_FACTS] = {"request_id": request_id, "path": request.path, "status": _CLIENT_LEFT}
        try:
            response = await self._respond(request, handler)
            facts["status"] = response.status
            return response
        except ConnectionError:
            return web.Response(status=_CLIENT_LEFT)
        finally:
            if request.method != "GET" or facts["status"] not in (200, 503):  # polling would drown the rest
                structlog.get_logger().info("request", **facts, seconds=round(time.monotonic() - started, 3))
            if self._metrics:
                self._metrics.responses.labels(facts["status"]).inc()

    async def _respond(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path != "/health":
                self._check_key(request)
            # A draining server still reports on itself.
            if self.closed_because and (request.method != "GET" or self._metrics is None):
                raise ApiError(503, self.closed_because)
            return await handler(request)
        except ApiError as refusal:
            error = refusal
        except RequestError as refusal:
            error = ApiError.refusing(refusal)
        except web.HTTPException as refusal:
            error = ApiError(refusal.status, f"{request.method} {request.path}: {refusal.reason}")
        except ConnectionError:
            raise
        except Exception:
            structlog.get_logger().exception("a request failed", request_id=request[_FACTS]["request_id"])
            error = ApiError(500, "the request failed; see the server's log")
        # Not the message, which may quote the prompt.
        request[_FACTS].update({"param": error.param} if error.param else {})
        return _json(error.body, error.status, error.headers)

    async def _add_request_id(self, request: web.Request, response: web.StreamResponse) -> None:
        if _FACTS in request:
            response.headers[_REQUEST_ID] = request[_FACTS]["request_id"]

    def _check_key(self, request: web.Request) -> None:
        if self._settings.api_key is None:
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(_digest(key.strip()), _digest(self._settings.api_key))
        if not matches or scheme.lower() != "bearer":
            raise ApiError(401, "send the API key as 'Authorization: Bearer KEY'", "invalid_api_key")

    def _check_room(self) -> None:
        """A request is let in if any place is free, so one of many sequences cannot be starved."""
        if self.open_sequences >= self.service.config.max_seqs + self._settings.max_queue:
            raise ApiError(429, "the server's queue is full; try again shortly", "queue_full")

    @contextmanager
    def _holding(self, sequences: int) -> Iterator[None]:
        self.open_sequences += sequences
        try:
            yield
        finally:
            self.open_sequences -= sequences

    async def _read(self, request: web.Request) -> bytes:
        too_large = ApiError(413, f"the body is larger than the limit of {wire.MAX_BODY_BYTES} bytes")
        if (request.content_length or 0) > wire.MAX_BODY_BYTES:
            raise too_large
        # Not `asyncio.wait_for`, which swallows the cancellation if the client hangs up as its body arrives.
        too_slow = ApiError(408, "the body took too long to arrive")
        timer = asyncio.get_running_loop().call_later(
            self._settings.client_timeout, request.content.set_exception, too_slow
        )
        try:
            return await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except web.RequestPayloadError:
            raise ApiError(400, "the body's encoding is broken") from None
        finally:
            timer.cancel()

    async def _prepare(self, request: web.Request, kind: type[wire.B], work: Callable[[wire.B], T]) -> T:
        """Parses the body and works on it, off the event loop."""
        self._check_room()
        data = await self._read(request)
        self._check_room()
        if self._settings.log_prompts:
            request[_FACTS]["body"] = data.decode(errors="replace")
        run = asyncio.get_running_loop().run_in_executor
        lane = self._lanes["large" if len(data) > _LARGE_BODY_BYTES else "ordinary"]
        with self._holding(1):
            body = await run(lane, wire.parse, kind, data)
            return await run(self._lanes["grammar"] if wire.may_be_constrained(body) else lane, work, body)

    async def _generate(
        self, request: web.Request, kind: type[wire.B], start: Callable[[wire.B], Job]
    ) -> web.StreamResponse:
        arrived = time.monotonic()
        job = await self._prepare(request, kind, start)
        job.include_usage |= self._settings.priced  # whoever bills for a stream needs its usage
        assert self._metrics is not None
        exchange = Exchange(job, self._engine, self._metrics, arrived, self._settings.client_timeout)
        try:
            with self._holding(len(job.requests)):
                return await exchange.run(request)
        finally:
            usage = job.usage()
            request[_FACTS].update(id=job.id, **{n: usage[n] for n in ("prompt_tokens", "completion_tokens")})
            if exchange.error:
                request[_FACTS]["error"] = exchange.error.status

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, wire.ChatRequest, self.service.chat)

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, wire.CompletionRequest, self.service.completion)

    async def _tokenize(self, request: web.Request) -> web.Response:
        return _json(await self._prepare(request, wire.TokenizeRequest, self.service.tokenize))

    async def _detokenize(self, request: web.Request) -> web.Response:
        return _json(await self._prepare(request, wire.DetokenizeRequest, self.service.detokenize))

    async def _models(self, request: web.Request) -> web.Response:
        return _json({"object": "list", "data": [openai_model(self.service, self._created)]})

    async def _model(self, request: web.Request) -> web.Response:
        self.service.check_model(request.match_info["name"])
        return _json(openai_model(self.service, self._created))

    async def _openrouter_models(self, request: web.Request) -> web.Response:
        return _json({"data": [openrouter_model(self.service, self._settings, self._created)]})

    async def _status(self, request: web.Request) -> web.Response:
        status = self._engine.status()
        return _json({**msgspec.structs.asdict(status), "telemetry": summarise(status.counters)})

    async def _prometheus(self, request: web.Request) -> web.Response:
        assert self._metrics is not None
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _health(self, request: web.Request) -> web.Response:
        if self.closed_because or not self._engine.advancing:
            raise ApiError(503, self.closed_because or "the engine is not advancing")
        return _json({"status": "ok"})
