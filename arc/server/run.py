"""The server's life: take the port, start the engine, serve, drain, and leave nothing behind."""

import asyncio
import gc
import ipaddress
import logging
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

import structlog
from aiohttp import web

from arc.config.announce import announce
from arc.config.options import EngineOptions
from arc.config.resolve import EngineConfig, resolve
from arc.engine.client import EngineClient
from arc.engine.telemetry import log_lines
from arc.frontend.frontend import Frontend, load_codec
from arc.server.app import App
from arc.server.http.connections import Connections
from arc.server.http.memory import return_freed_memory
from arc.server.settings import ServerSettings
from arc.system import logs
from arc.types.errors import ArcError, UsageError

_BACKLOG = 4096
_LAST_WRITES_SECONDS = 2.0


def serve(options: EngineOptions, settings: ServerSettings) -> None:
    """Serves until a signal. Raises ArcError if the engine cannot start, dies or stalls."""
    for name in options.lora_paths.keys() & settings.served_model_name:
        raise UsageError(f"--lora and --served-model-name both give the name {name!r}")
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
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a closed terminal loses the log, and nothing else
        logs.output.waits = False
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
        app.application(), handler_cancellation=True, shutdown_timeout=_LAST_WRITES_SECONDS
    )
    await runner.setup()
    assert runner.server is not None
    connections = Connections(runner.server, app.memory.for_sockets, settings.client_timeout)
    accepting = await asyncio.get_running_loop().create_server(
        connections.accept, sock=listener, backlog=_BACKLOG
    )
    await engine.start(config, settings.log_format == "json")
    working = asyncio.create_task(_open_and_report(app, engine, config, settings, listener))
    trimming = asyncio.create_task(return_freed_memory())
    try:
        endings: list[asyncio.Future[Any]] = [working, engine.failure, asyncio.create_task(signals.get())]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
        if not engine.failure.done():
            app.stop_admitting()
            log.info("draining", requests=app.open_requests, timeout=settings.drain_timeout)
            deadline = time.monotonic() + settings.drain_timeout
            while app.open_requests and signals.empty() and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
        if engine.failure.done():
            raise engine.failure.result()
    finally:
        app.stop_admitting()
        accepting.close()
        working.cancel()
        trimming.cancel()
        engine.close()
        await runner.cleanup()
        app.close()
    log.info("stopped")


async def _open_and_report(
    app: App, engine: EngineClient, config: EngineConfig, settings: ServerSettings, listener: socket.socket
) -> None:
    log = structlog.get_logger()
    codec = await asyncio.to_thread(load_codec, config)
    engine.use_tokenizer(codec.tokenizer if codec else None)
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
        request_memory_mb=settings.request_memory_mb,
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
