"""The routes, and what stands before them: the key, readiness, and the bounds on queue and memory."""

import asyncio
import contextvars
import hashlib
import hmac
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import msgspec
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from arc.config.origin import LoadedOrigin
from arc.engine.client import EngineClient
from arc.engine.telemetry import summarise
from arc.frontend.frontend import Frontend
from arc.frontend.grammar_check import MAX_SLOW, abandoned
from arc.server.http.connections import mark_in_use
from arc.server.http.cors import cors_headers, is_preflight
from arc.server.http.exchange import Exchange, Places
from arc.server.http.memory import Claim, RequestMemory
from arc.server.http.uploads import Uploads
from arc.server.http.writer import Writer
from arc.server.metrics import Metrics
from arc.server.protocol import ApiError, ApiProtocol, Listing, Query, Responder, Service
from arc.server.registry import PROTOCOLS
from arc.server.settings import ServerSettings
from arc.types.errors import ArcError, RequestError

_LARGE_BODY_BYTES = 1 << 16
_POOL_THREADS = {"ordinary": 2, "large": 2, "inflate": 2, "grammar": 2 * MAX_SLOW}
_CLIENT_LEFT = 499
_REQUEST_ID = "X-Request-Id"
_LOG_FIELDS = web.RequestKey("log_fields", dict[str, Any])

T = TypeVar("T")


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
        self.open_requests = 0
        self.memory = RequestMemory(settings.request_memory_mb)
        self._places = Places()
        self._settings = settings
        self._engine = engine
        self._created = int(time.time())
        self._protocols: dict[str, ApiProtocol] = {}  # by route
        self._metrics: Metrics | None = None
        # Huge prompts and schemas have threads of their own, so ordinary requests never wait behind them.
        self._pools = {name: ThreadPoolExecutor(threads, name) for name, threads in _POOL_THREADS.items()}
        self._uploads = Uploads(settings.client_timeout, self._pools["inflate"])

    def open(self, frontend: Frontend) -> None:
        self.service = Service(frontend, self._settings, self._created)
        self._loaded_origin = LoadedOrigin(frontend.config)
        self._metrics = Metrics(frontend.name, self._engine.status, self.memory)
        self.closed_because = None

    def stop_admitting(self) -> None:
        self.closed_because = "the server is shutting down"
        self._uploads.close(self.closed_because)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[mark_in_use, self._log_and_count])
        app.on_response_prepare.append(self._add_headers)
        for protocol in PROTOCOLS:
            posts: dict[str, type[Responder] | Query] = {**protocol.responders, **protocol.queries}
            routes = [web.post(path, partial(self._post, kind)) for path, kind in posts.items()]
            routes += [web.get(path, partial(self._list, show)) for path, show in protocol.listings.items()]
            self._protocols |= {r.resource.canonical: protocol for r in app.add_routes(routes) if r.resource}
        app.router.add_get("/v1/arc/status", self._status)
        app.router.add_get("/v1/arc/origin", self._origin)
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

    def _protocol_of(self, request: web.Request) -> ApiProtocol:
        resource = request.match_info.route.resource
        return self._protocols.get(resource.canonical if resource else request.path, PROTOCOLS[0])

    async def _respond(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._settings.allowed_origins and is_preflight(request):  # a browser sends no key with it
            return web.Response(status=204)
        protocol = self._protocol_of(request)
        try:
            if request.path != "/health":
                self._check_key(request, protocol)
            # A draining server still reports on itself.
            if self.closed_because and (request.method != "GET" or self._metrics is None):
                raise ApiError(503, self.closed_because)
            return await handler(request)
        except (ApiError, RequestError) as refusal:
            refusal.__traceback__ = None  # or a cycle would keep the body until the next full collection
            error = refusal if isinstance(refusal, ApiError) else ApiError.refusing(refusal)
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

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if _LOG_FIELDS in request:
            for name in filter(None, (_REQUEST_ID, self._protocol_of(request).request_id_header)):
                response.headers[name] = request[_LOG_FIELDS]["request_id"]
            response.headers.update(cors_headers(request, self._settings.allowed_origins))

    def _check_key(self, request: web.Request, protocol: ApiProtocol) -> None:
        if self._settings.api_key is None:
            return
        key = protocol.read_key(request.headers)
        if key is None or not hmac.compare_digest(_digest(key), _digest(self._settings.api_key)):
            raise ApiError(401, f"send the API key as {protocol.key_header!r}", "invalid_api_key")

    def _check_room(self) -> None:
        """Refuses a request only if no place is free, so one of many sequences cannot be starved."""
        if self._places.taken >= self.service.frontend.config.max_seqs + self._settings.max_queue:
            raise ApiError(429, "the server's queue is full; try again shortly", "queue_full")

    async def _post(self, kind: type[Responder] | Query, request: web.Request) -> web.StreamResponse:
        """Reads a request, parses and prepares it off the event loop, and then answers it."""
        arrived = time.monotonic()
        self._check_room()
        with self._opened(request) as claim:
            data = await self._uploads.read(request, claim)
            self._check_room()
            if self._settings.log_prompts:
                request[_LOG_FIELDS]["body"] = data.decode(errors="replace")
            pool = "large" if len(data) > _LARGE_BODY_BYTES else "ordinary"
            if not isinstance(kind, type):
                body = msgspec.json.encode(await self._work(pool, kind, self.service, data))
                claim.add(len(body))
                return await Writer(request, self._settings.client_timeout).send_json(body)
            responder = await self._work(pool, kind, self.service, data)
            generation = await self._work(
                "grammar" if responder.may_be_constrained else pool, responder.prepare
            )
            assert self._metrics is not None
            exchange = Exchange(responder, generation, self._metrics, arrived, claim, self._places)
            try:
                return await exchange.run(Writer(request, self._settings.client_timeout), self._engine)
            finally:
                usage = generation.usage()
                request[_LOG_FIELDS].update(
                    id=responder.id,
                    prompt_tokens=usage.prompt_tokens,
                    completion_tokens=usage.completion_tokens,
                )
                if exchange.error:
                    request[_LOG_FIELDS]["error"] = exchange.error.status

    @contextmanager
    def _opened(self, request: web.Request) -> Iterator[Claim]:
        self.open_requests += 1
        try:
            with self.memory.claim() as claim:
                claim.add(2 * sum(len(name) + len(value) for name, value in request.raw_headers))
                yield claim
        finally:
            self.open_requests -= 1

    async def _work(self, pool: str, function: Callable[..., T], *arguments: Any) -> T:
        """Calls the function in a thread, which can learn that the client has left. This takes a place."""
        context, left = contextvars.Context(), threading.Event()
        context.run(abandoned.set, left)
        call = partial(context.run, function, *arguments)
        self._places.taken += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pools[pool], call)
        finally:
            self._places.taken -= 1
            left.set()

    async def _list(self, listing: Listing, request: web.Request) -> web.Response:
        return _json(listing(self.service, **request.match_info))

    async def _status(self, request: web.Request) -> web.Response:
        status = self._engine.status()
        return _json({**msgspec.structs.asdict(status), "telemetry": summarise(status.counters)})

    async def _origin(self, request: web.Request) -> web.Response:
        try:
            return _json(await asyncio.to_thread(self._loaded_origin.get))
        except ArcError as error:
            raise ApiError(409, str(error)) from None

    async def _prometheus(self, request: web.Request) -> web.Response:
        assert self._metrics is not None
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _health(self, request: web.Request) -> web.Response:
        if self.closed_because or not self._engine.advancing:
            raise ApiError(503, self.closed_because or "the engine is not advancing")
        return _json({"status": "ok"})
