"""Reads the bodies of requests, within the limits on their size, time and memory."""

import asyncio
import gzip
import io
import zlib
from concurrent.futures import Executor
from typing import Any

from aiohttp import StreamReader, web

from arc.server.body import MAX_BODY_BYTES
from arc.server.http.memory import BODY_BYTE, Claim
from arc.server.protocol import ApiError


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")


async def _receive(content: StreamReader, claim: Claim) -> bytes:
    data = bytearray()
    try:
        while chunk := await content.readany():
            _check_size(len(data) + len(chunk))
            claim.add(BODY_BYTE * len(chunk))
            data += chunk
        return bytes(data)
    except web.RequestPayloadError:
        raise ApiError(400, "the body's encoding is broken") from None
    finally:
        data.clear()  # an error's traceback would keep it


def _inflate(data: bytes, encoding: str) -> bytes:
    """Decompresses a body, and stops as soon as it is past the limit."""
    try:
        if encoding == "gzip":
            return gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BODY_BYTES + 1)
        has_header = data and data[0] & 0xF == zlib.DEFLATED  # clients send "deflate" with and without
        window = zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS
        return zlib.decompressobj(window).decompress(data, MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise ApiError(400, "the body's encoding is broken") from None


class Uploads:
    def __init__(self, timeout: float, inflaters: Executor) -> None:
        self._timeout = timeout
        self._inflaters = inflaters
        self._closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def read(self, request: web.Request, claim: Claim) -> bytes:
        """The body, decompressed. Its memory is added to the claim as it arrives."""
        _check_size(request.content_length or 0)
        data = await self._receive_in_time(request.content, claim)
        if (encoding := request.headers.get("Content-Encoding", "").lower()) in ("gzip", "deflate"):
            claim.remove(BODY_BYTE * len(data))
            data = await asyncio.get_running_loop().run_in_executor(self._inflaters, _inflate, data, encoding)
            _check_size(len(data))
            claim.add(BODY_BYTE * len(data))
        return data

    def close(self, reason: str) -> None:
        """Answers the unfinished uploads with a 503."""
        if not self._closed.done():
            self._closed.set_result(reason)

    async def _receive_in_time(self, content: StreamReader, claim: Claim) -> bytes:
        if content.is_eof():  # as it usually is
            return await _receive(content, claim)
        # Not `asyncio.wait_for`, which swallows the cancellation if the client hangs up as its body arrives.
        body = asyncio.create_task(_receive(content, claim))
        endings: list[asyncio.Future[Any]] = [body, self._closed]
        try:
            await asyncio.wait(endings, timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED)
            if body.done():
                return body.result()
        finally:
            body.cancel()
        if self._closed.done():
            raise ApiError(503, self._closed.result())
        raise ApiError(408, "the body took too long to arrive")
