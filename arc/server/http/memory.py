"""The one budget for the host memory that clients can make the server hold.

Each request has a claim, which grows before the memory is taken. The sizes here are estimates of what
Python's objects take at their peak, in this process and the engine's.
"""

import asyncio
import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from arc.frontend.generation import Generation
from arc.server.protocol import ApiError
from arc.types.request import Request

BODY_BYTE = 20  # parsed, rendered and kept; a list of short strings is the worst
PROMPT_TOKEN = 96  # once, however many choices share it
GRAMMAR_BYTE = 128
SEQUENCE = 16 << 10
REPLY_TOKEN = 64
LOGPROB = 512  # of a token, and of each alternative to it

_GRAIN = 64 << 10  # so a stream that keeps up never has to ask again
_SOCKETS_SHARE = 1 / 16
_TRIM_SECONDS = 2.0


async def return_freed_memory() -> None:
    """Keeps handing free pages back to the system. By itself malloc holds on to those amid its heaps."""
    trim = ctypes.CDLL(None).malloc_trim
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        await asyncio.to_thread(trim, 0)


def starting_bytes(generation: Generation) -> int:
    """What a generation takes before its first token, with the prompts that it will echo or score."""
    first = generation.choices[0].request
    size = PROMPT_TOKEN * generation.usage().prompt_tokens + GRAMMAR_BYTE * len(first.grammar or "")
    echoing = [choice for choice in generation.choices if choice.echoes or choice.request.score_from]
    echoed = sum(len(choice.request.prompt) for choice in echoing)
    return size + SEQUENCE * len(generation.choices) + echoed * reply_token_bytes(first)


def reply_token_bytes(request: Request) -> int:
    """What each token of a reply takes until the client has been sent it."""
    return REPLY_TOKEN + (0 if request.logprobs is None else LOGPROB * (1 + request.logprobs))


class RequestMemory:
    """A claim may hold half of what the others leave. So the largest fail first, and leave room for less."""

    def __init__(self, megabytes: int) -> None:
        self.for_sockets = int((megabytes << 20) * _SOCKETS_SHARE)
        self.total = (megabytes << 20) - self.for_sockets
        self.used = 0

    @contextmanager
    def claim(self) -> Iterator["Claim"]:
        claim = Claim(self)
        try:
            yield claim
        finally:
            self.used -= claim.granted


class Claim:
    """The memory of one request."""

    def __init__(self, memory: RequestMemory) -> None:
        self.granted = 0  # the peak of what it has held, rounded up
        self._held = 0
        self._memory = memory

    def add(self, size: int) -> None:
        """Takes more. Raises a 429 if others hold too much, or a 400 if no wait could help."""
        self._held += size
        if self._held <= self.granted:
            return
        memory, wanted = self._memory, self._held + _GRAIN
        if wanted > memory.total // 2:
            raise ApiError(
                400,
                f"this request needs more than the {memory.total >> 21} MiB of memory that one may hold "
                "(--request-memory-mb); send less, or ask for fewer choices, tokens or logprobs",
                "request_too_large",
            )
        others = memory.used - self.granted
        if wanted > (memory.total - others) // 2:
            raise ApiError(429, "the server's memory for requests is full; try again shortly", "memory_full")
        memory.used, self.granted = others + wanted, wanted

    def remove(self, size: int) -> None:
        self._held -= size
