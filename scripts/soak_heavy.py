"""The soak's heavy requests: each would stall a server without limits, or exhaust its memory.

Each function sends one kind, and returns whether the server's answer was right.
"""

import asyncio
import gzip
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

TEXT = "/v1/completions"
MIB = 1 << 20


@dataclass
class Target:
    session: aiohttp.ClientSession
    url: URL
    context: int  # in tokens
    max_seqs: int
    scale: float  # of the sizes and the waits

    async def post(self, body: dict[str, Any] | bytes, path: str = TEXT, **options: Any) -> int:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        async with self.session.post(path, data=aiohttp.BytesPayload(data), **options) as response:
            await response.read()
            return response.status

    async def abandon(self, start: bytes, count: int, seconds: float, then: bytes = b"") -> bool:
        """Sends these bytes on several sockets, reads nothing for a while, and hangs up."""

        async def one() -> bool:
            reader, writer = await asyncio.open_connection(self.url.host, self.url.port)
            status_line = b""
            with suppress(ConnectionError, asyncio.TimeoutError):
                writer.write(start)
                for at in range(0, len(then), MIB):
                    writer.write(then[at : at + MIB])
                    await writer.drain()
                await asyncio.sleep(seconds * self.scale)
                status_line = await asyncio.wait_for(reader.read(12), 0.01)
            writer.transport.abort()
            return b" 5" not in status_line

        return all(await asyncio.gather(*(one() for _ in range(count))))

    async def abandon_request(self, body: dict[str, Any], count: int, seconds: float) -> bool:
        data = json.dumps(body).encode()
        return await self.abandon(header(len(data)), count, seconds, data)


def header(length: int) -> bytes:
    return b"POST %b HTTP/1.1\r\nHost: soak\r\nContent-Length: %d\r\n\r\n" % (TEXT.encode(), length)


def constrained(schema: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": "x", "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


async def slow_schemas(target: Target) -> bool:
    body = constrained({"patternProperties": {f"^k{at}_.*$": {"type": "integer"} for at in range(1000)}})
    if not await target.abandon_request(body, count=4, seconds=1):
        return False
    return target.scale < 1 or await target.post(body) == 400  # which takes until the deadline


async def many_choices(target: Target) -> bool:
    prompts = [[5 + at] * min(30_000, target.context - 2) for at in range(16)]
    return await target.abandon_request({"prompt": prompts, "n": 128}, count=1, seconds=2)


async def a_full_cohort(target: Target) -> bool:
    prompts = [[5, 6]] * target.max_seqs
    return await target.post({"prompt": prompts, "max_tokens": 4, "start_together": True}) == 200


async def a_gzip_bomb(target: Target) -> bool:
    bomb = await asyncio.to_thread(gzip.compress, b" " * 4 * MIB) * 256
    return await target.post(bomb, headers={"Content-Encoding": "gzip"}) == 413


async def nearly_matching_stops(target: Target) -> bool:
    stops = [f"{'a' * 1000}{at}" for at in range(64)]
    return await target.post({"prompt": "a", "stop": stops, "max_tokens": 32}) == 200


async def the_longest_text(target: Target) -> bool:
    return await target.post({"prompt": "sun " * int(2 * MIB * target.scale)}, "/tokenize") == 200


async def a_prompt_far_past_the_context(target: Target) -> bool:
    return await target.post({"prompt": "sun " * max(750_000, target.context)}) == 400


async def unfinished_uploads(target: Target) -> bool:
    return await target.abandon(
        header(32 * MIB), count=40, seconds=1, then=b" " * int(31 * MIB * target.scale)
    )


async def unfinished_headers(target: Target) -> bool:
    return await target.abandon(header(1)[:-2] + b"Padding: %b\r\n" % (b"x" * 8000) * 8, count=200, seconds=1)


async def unread_logprobs(target: Target) -> bool:
    body = {"prompt": "x", "n": 4, "logprobs": 20, "max_tokens": 30_000, "ignore_eos": True}
    return all([await target.abandon_request(body | {"stream": stream}, 1, 2) for stream in (False, True)])


async def odd_spellings(target: Target) -> bool:
    return [await target.post({}, "/%1b%5b2J"), await target.post({"prompt": "x", "max_tokens": 2.0})] == [
        404,
        200,
    ]


KINDS = [
    slow_schemas,
    a_full_cohort,
    a_gzip_bomb,
    nearly_matching_stops,
    the_longest_text,
    a_prompt_far_past_the_context,
    unfinished_uploads,
    unfinished_headers,
    unread_logprobs,
    odd_spellings,
]
