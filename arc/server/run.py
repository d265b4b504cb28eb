"""The server's life: take the port, start the engine, serve, drain, and leave nothing behind."""

import asyncio
import gc
import ipaddress
import logging
import resource
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import structlog
from aiohttp import web

from arc.chat.grammar import THREAD_STACK_BYTES
from arc.config.announce import announce
from arc.config.options import EngineOptions
from arc.config.resolve import EngineConfig, resolve
from arc.engine.client import EngineClient
from arc.engine.telemetry import log_lines
from arc.frontend.frontend import Frontend, load_codec
from arc.server.app import App
from arc.server.settings import ServerSettings
from arc.types.errors import ArcError

_BACKLOG = 4096
_LAST_WRITES_SECONDS = 2.0


def serve(options: EngineOptions, settings: ServerSettings) -> None:
    """Serves until a signal. Raises ArcError if the engine cannot start, dies or stalls."""
    with _listen(settings) as listener:
        config = resolve(options)
        announce(config)
        # Each client is an open file, and the usual soft limit is 1024.
        with suppress(ValueError, OSError):
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        # The event loop gives up the interpreter at each send, and waits this long to get it back from a
        # thread that is rendering a prompt. The default, 5 ms, would be paid once for each open stream.
        sys.setswitchinterval(0.0001)
        threading.stack_size(THREAD_STACK_BYTES)
        for library in ("aiohttp", "asyncio"):
            logging.getLogger(library).addHandler(_LibraryLog(logging.WARNING))
        asyncio.run(_serve(config, settings, listener))


class _LibraryLog(logging.Handler):
    """Logs only an error's first line: aiohttp quotes unparsed bytes, which may hold a key or a prompt."""

    def emit(self, record: logging.LogRecord) -> None:
        kind = record.exc_info[0].__name__ if record.exc_info and record.exc_info[0] else None
        structlog.get_logger().warning(record.getMessage().partition("\n")[0], source=record.name, error=kind)


def _listen(settings: ServerSettings) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4, if the name has both
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise ArcError(f"cannot listen on {settings.host} port {settings.port}: {reason}") from error
    if settings.api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
        structlog.get_logger().warning(
            "listening beyond loopback without --api-key: whoever can reach this port can use the model",
            host=settings.host,
        )
    return listener


async def _serve(config: EngineConfig, settings: ServerSettings, listener: socket.socket) -> None:
    log = structlog.get_logger()
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    engine = EngineClient(settings.stall_timeout)
    app = App(settings, engine)
    runner = web.AppRunner(
        app.application(), handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WRITES_SECONDS
    )
    await runner.setup()
    await engine.start(config, settings.log_format == "json")
    working = asyncio.create_task(_open_and_report(app, engine, config, settings, listener))
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        endings: list[asyncio.Future[Any]] = [working, engine.failure, asyncio.create_task(signals.get())]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
        if not engine.failure.done():
            app.closed_because = "the server is shutting down"
            log.info("draining", sequences=app.open_sequences, timeout=settings.drain_timeout)
            deadline = time.monotonic() + settings.drain_timeout
            while app.open_sequences and signals.empty() and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
        if engine.failure.done():
            raise engine.failure.result()
    finally:
        app.closed_because = "the server is shutting down"
        working.cancel()
        engine.close()
        await runner.cleanup()
        app.close()
    log.info("stopped")


async def _open_and_report(
    app: App, engine: EngineClient, config: EngineConfig, settings: ServerSettings, listener: socket.socket
) -> None:
    log = structlog.get_logger()
    codec = await asyncio.to_thread(load_codec, config)
    frontend = Frontend(config, codec, await asyncio.shield(engine.ready), settings.served_model_name)
    frontend.announce()
    gc.freeze()  # or each full collection would walk the vocabulary, with every stream waiting
    app.open(frontend)
    host, port = listener.getsockname()[:2]
    log.info(
        "serving",
        url=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}",
        model=frontend.name,
        max_queue=settings.max_queue,
        stall_timeout=settings.stall_timeout,
        client_timeout=settings.client_timeout,
        key="not required" if settings.api_key is None else "required",
    )
    before = engine.status().counters
    while True:
        await asyncio.sleep(settings.log_interval)
        now = engine.status().counters
        for line in log_lines(now.since(before)):
            log.info(line)
        before = now
