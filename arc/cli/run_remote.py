"""`arc run --url`: a running server in place of an engine."""

import asyncio
import json
import re
from collections.abc import Generator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import aiohttp
import structlog

from arc.chat.reader import Reasoning, Text
from arc.cli.batch.entries import Entry, Outcome
from arc.config.origin import Origin
from arc.frontend.events import Completion, Usage
from arc.types.errors import ArcError, RequestError, UsageError

MAX_CONNECTIONS = 512  # each is an open file, and the usual limit is 1024
CONNECT_SECONDS = 30
RETRY_SECONDS = 1.0
REFUSALS = (400, 404, 413)  # statuses that fault the request, and not the server


class ServerGone(ArcError):
    """No further request would be answered."""


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        if not re.match(r"https?://[^/@]+(/|$)", url):
            raise UsageError("--url takes an address like http://127.0.0.1:1234; a key goes in --api-key")
        if api_key and not api_key.isprintable():
            raise UsageError("the API key holds a control character")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._loop = asyncio.new_event_loop()
        self._wait = self._loop.run_until_complete
        self._session = self._wait(_session({"Authorization": f"Bearer {api_key}"} if api_key else {}))

    def close(self) -> None:
        """Hangs up, which makes the server drop whatever is unanswered."""
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._wait(asyncio.gather(*tasks, return_exceptions=True))
        self._wait(self._session.close())
        self._loop.close()

    @cached_property
    def status(self) -> dict[str, Any]:
        with suppress(RequestError):
            status = self._wait(self._ask("/v1/arc/status"))
            if status.keys() >= {"model", "dummy_weights", "max_seqs", "cache"}:
                weights = "dummy" if status["dummy_weights"] else "real"
                structlog.get_logger().info("server", url=self._url, model=status["model"], weights=weights)
                return status
        raise ArcError(f"what answers at {self._url} is not Arc")

    @property
    def model(self) -> str:
        return self.status["model"]

    @cached_property
    def origin(self) -> Origin:
        status = self.status
        with suppress(RequestError):
            return self._wait(self._ask("/v1/arc/origin"))
        # A server of release 0.1 knows its weights only by name.
        return {
            "weights": "dummy" if status["dummy_weights"] else f"served as {self.model.rstrip('/')}",
            "dtype": status["dtype"],
            "expert_bits": str(status["expert_bits"] or "as stored"),
            "cache_type": status["cache"]["type"],
        }

    def answer(self, entries: list[Entry]) -> Generator[tuple[Entry, Outcome], None, None]:
        """Keeps the server's batch full, and leaves its queue to other clients."""
        waiting, most = iter(entries), min(self.status["max_seqs"], MAX_CONNECTIONS)
        running: dict[asyncio.Task[dict[str, Any]], Entry] = {}
        gone = None
        while True:
            # A server that is shutting down still finishes what it has taken.
            for entry in islice(waiting, 0 if gone else most - len(running)):
                running[self._loop.create_task(self._ask(entry.url, entry.body))] = entry
            if not running:
                break
            finished, _ = self._wait(asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))
            for task in finished:
                entry = running.pop(task)
                try:
                    yield entry, task.result()
                except ServerGone as error:
                    gone = error
                except ArcError as error:
                    yield entry, error
        if gone:
            raise gone

    def chunks(self, messages: Any, **settings: Any) -> Generator[Completion, None, None]:
        """Yields the pieces of one answer, as `LLM.chunks` does."""
        usage = {"include_usage": True, "continuous_usage_stats": True}
        body = {
            **settings,
            "model": self.model,
            "messages": messages,
            "stream": True,
            "stream_options": usage,
        }
        response = self._wait(self._send("/v1/chat/completions", body))
        try:
            while line := self._wait(response.content.readline()):
                chunk = json.loads(line.removeprefix(b"data: ")) if line.startswith(b"data: {") else {}
                if "error" in chunk:
                    raise ArcError(chunk["error"]["message"])
                for choice in chunk.get("choices", ()):
                    delta = choice["delta"]
                    yield Completion(
                        parts=[Reasoning(delta.get("reasoning") or ""), Text(delta.get("content") or "")],
                        finish_reason=choice["finish_reason"],
                        usage=Usage(completion_tokens=chunk["usage"]["completion_tokens"]),
                    )
                    if choice["finish_reason"]:
                        return
            raise aiohttp.ServerDisconnectedError
        except (aiohttp.ClientError, ValueError) as error:
            raise self._no_answer(error) from None
        finally:
            response.close()

    async def _ask(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        async with await self._send(path, body) as response:
            return await self._read(response)

    async def _send(self, path: str, body: dict[str, Any] | None) -> aiohttp.ClientResponse:
        """Sends a request, again for as long as the queue is full. Raises unless it is accepted."""
        method = "GET" if body is None else "POST"
        while True:
            try:
                response = await self._session.request(
                    method, self._url + path, json=body, allow_redirects=False
                )
            except (aiohttp.ClientError, ValueError) as error:
                raise self._no_answer(error) from None
            if response.status == 200:
                return response
            async with response:
                if response.status != 429:
                    raise await self._error(response)
            await asyncio.sleep(RETRY_SECONDS)

    async def _error(self, response: aiohttp.ClientResponse) -> ArcError:
        message = str(response.reason)
        with suppress(ServerGone, KeyError, TypeError):
            message = (await self._read(response))["error"]["message"]
        if response.status in REFUSALS:
            return RequestError(message)
        if response.status == 500:  # it may be this request's alone
            return ArcError(message)
        hint = "; give --api-key" if response.status == 401 else ""
        return ServerGone(f"{self._url} answered {response.status}: {message}{hint}")

    async def _read(self, response: aiohttp.ClientResponse) -> dict[str, Any]:
        try:
            return dict(await response.json())
        except (aiohttp.ClientError, ValueError, TypeError) as error:
            raise self._no_answer(error) from None

    def _no_answer(self, error: Exception) -> ServerGone:
        return ServerGone(f"no answer from {self._url}: {error}")


async def _session(headers: dict[str, str]) -> aiohttp.ClientSession:
    # A connection is never reused: the server may close an idle one just as a request sets out.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
    return aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout)
