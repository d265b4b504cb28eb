"""The routes, and what stands before them: the key, readiness and the bound on the queue."""

import asyncio
import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from arc.engine.client import EngineClient
from arc.engine.telemetry import summarise
from arc.frontend.frontend import Frontend
from arc.server.body import MAX_BODY_BYTES
from arc.server.exchange import Exchange
from arc.server.metrics import Metrics
from arc.server.protocol import ApiError, ApiProtocol, Listing, Query, Responder, Service
from arc.server.registry import PROTOCOLS
from arc.server.settings import ServerSettings
from arc.types.errors import RequestError

_LARGE_BODY_BYTES = 1 << 16
_POOL_THREADS = {"ordinary": 2, "large": 2, "grammar": 4}
_CLIENT_LEFT = 499
_REQUEST_ID = "X-Request-Id"
_LOG_FIELDS = web.RequestKey("log_fields", dict[str, Any])


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json"
    )


def _digest(key: str) -> bytes:
    """Hashes a key for comparison, so that not even its length shows in the timing."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


class App:
    service: Service  # set by `open`

    def __init__(self, settings: ServerSettings, engine: EngineClient) -> None:
        self.closed_because: str | None = "the model is loading"
        self.open_sequences = 0
        self._settings = settings
        self._engine = engine
        self._created = int(time.time())
        self._protocols: dict[str, ApiProtocol] = {}  # by route
        self._metrics: Metrics | None = None
        # Huge prompts and schemas have threads of their own, so ordinary requests never wait behind them.
        self._pools = {name: ThreadPoolExecutor(threads, name) for name, threads in _POOL_THREADS.items()}

    def open(self, frontend: Frontend) -> None:
        self.service = Service(frontend, self._settings, self._created)
        self._metrics = Metrics(frontend.name, self._engine.status)
        self.closed_because = None

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._log_and_count], client_max_size=MAX_BODY_BYTES)
        app.on_response_prepare.append(self._add_request_id)
        for protocol in PROTOCOLS:
            posts: dict[str, type[Responder] | Query] = {**protocol.responders, **protocol.queries}
            routes = [web.post(path, partial(self._post, kind)) for path, kind in posts.items()]
            routes += [web.get(path, partial(self._list, show)) for path, show in protocol.listings.items()]
            self._protocols |= {r.resource.canonical: protocol for r in app.add_routes(routes) if r.resource}
        app.router.add_get("/v1/arc/status", self._status)
        app.router.add_get("/metrics", self._prometheus)
        app.router.add_get("/health", self._health)
        return app

    @web.middleware
    async def _log_and_count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        started = time.monotonic()
        given = request.headers.get(_REQUEST_ID, "")
        request_id = given if re.fullmatch(r"[!-~]{1,128}", given) else secrets.token_hex(12)
        fields = request[_LOG_FIELDS] = {
            "request_id": request_id,
            "path": request.path,
            "status": _CLIENT_LEFT,
        }
        try:
            response = await self._respond(request, handler)
            fields["status"] = response.status
            return response
        except ConnectionError:
            return web.Response(status=_CLIENT_LEFT)
        finally:
            if request.method != "GET" or fields["status"] not in (200, 503):  # polling would drown the rest
                structlog.get_logger().info("request", **fields, seconds=round(time.monotonic() - started, 3))
            if self._metrics:
                self._metrics.responses.labels(fields["status"]).inc()

    async def _respond(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        protocol = self._protocols.get(resource.canonical if resource else request.path, PROTOCOLS[0])
        try:
            if request.path != "/health":
                self._check_key(request, protocol)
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
            structlog.get_logger().exception(
                "a request failed", request_id=request[_LOG_FIELDS]["request_id"]
            )
            error = ApiError(500, "the request failed; see the server's log")
        # Not the message, which may quote the prompt.
        request[_LOG_FIELDS].update({"param": error.param} if error.param else {})
        return _json(protocol.error_body(error), error.status, error.headers)

    async def _add_request_id(self, request: web.Request, response: web.StreamResponse) -> None:
        if _LOG_FIELDS in request:
            response.headers[_REQUEST_ID] = request[_LOG_FIELDS]["request_id"]

    def _check_key(self, request: web.Request, protocol: ApiProtocol) -> None:
        if self._settings.api_key is None:
            return
        key = protocol.read_key(request.headers)
        if key is None or not hmac.compare_digest(_digest(key), _digest(self._settings.api_key)):
            raise ApiError(401, f"send the API key as {protocol.key_header!r}", "invalid_api_key")

    def _check_room(self) -> None:
        """Refuses a request only if no place is free, so one of many sequences cannot be starved."""
        if self.open_sequences >= self.service.frontend.config.max_seqs + self._settings.max_queue:
            raise ApiError(429, "the server's queue is full; try again shortly", "queue_full")

    @contextmanager
    def _holding(self, sequences: int) -> Iterator[None]:
        self.open_sequences += sequences
        try:
            yield
        finally:
            self.open_sequences -= sequences

    async def _read(self, request: web.Request) -> bytes:
        too_large = ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
        if (request.content_length or 0) > MAX_BODY_BYTES:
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

    async def _post(self, kind: type[Responder] | Query, request: web.Request) -> web.StreamResponse:
        """Parses and prepares a request off the event loop, and then answers it."""
        arrived = time.monotonic()
        self._check_room()
        data = await self._read(request)
        self._check_room()
        if self._settings.log_prompts:
            request[_LOG_FIELDS]["body"] = data.decode(errors="replace")
        run = asyncio.get_running_loop().run_in_executor
        pool = self._pools["large" if len(data) > _LARGE_BODY_BYTES else "ordinary"]
        with self._holding(1):
            if not isinstance(kind, type):
                return _json(await run(pool, kind, self.service, data))
            responder = await run(pool, kind, self.service, data)
            pool = self._pools["grammar"] if responder.may_be_constrained else pool
            generation = await run(pool, responder.prepare)
        assert self._metrics is not None
        exchange = Exchange(responder, generation, self._metrics, arrived, self._settings.client_timeout)
        try:
            with self._holding(len(generation.choices)):
                return await exchange.run(request, self._engine)
        finally:
            usage = generation.usage()
            request[_LOG_FIELDS].update(
                id=responder.id, prompt_tokens=usage.prompt_tokens, completion_tokens=usage.completion_tokens
            )
            if exchange.error:
                request[_LOG_FIELDS]["error"] = exchange.error.status

    async def _list(self, listing: Listing, request: web.Request) -> web.Response:
        return _json(listing(self.service, **request.match_info))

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
