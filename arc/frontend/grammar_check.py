"""Tries each new grammar in a process that can be killed, before the engine is given it.

A small schema can take hours, or all memory, to compile, and llguidance cannot be interrupted. A compiled
grammar cannot leave its process, so the engine compiles again those that have passed here.
"""

import hashlib
import os
import re
import resource
import signal
import sys
import threading
import time
import weakref
from contextlib import ExitStack, suppress
from contextvars import ContextVar

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from arc.chat.grammar import THREAD_STACK_BYTES
from arc.system.messages import Link, spawn
from arc.system.signals import leave_signals_to_the_server
from arc.types.errors import ArcError, RequestError

MAX_CPU_SECONDS = 5
MAX_MEMORY_BYTES = 512 << 20
SLOW_SECONDS = 1.0
MAX_SLOW = 4  # at once. A caller with more threads than this always has some for ordinary grammars
_REMEMBERED = 4096

# Set by a caller whose client may leave while its request is being prepared.
abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


class BusyError(RequestError):
    """The request may succeed later."""


class GrammarChecker:
    """Any thread may call it. It starts processes as they are needed, and keeps them for the next grammar."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._idle: list[_Process] = []
        self._slow = threading.Semaphore(MAX_SLOW)
        self._passed: set[bytes] = set()

    def fault(self, grammar: str) -> str | None:
        """Why the grammar cannot be enforced, or None if it can."""
        digest = hashlib.sha256(grammar.encode()).digest()
        if digest in self._passed:
            return None
        if fault := self._try(grammar):
            return fault
        if len(self._passed) >= _REMEMBERED:
            self._passed.clear()
        self._passed.add(digest)
        return None

    def close(self) -> None:
        self._idle.clear()  # a process ends with its object

    def _try(self, grammar: str) -> str:
        with ExitStack() as cleanup:
            process = self._take_process()
            cleanup.callback(process.kill)
            process.link.send(grammar)
            started, slow = time.monotonic(), False
            while (fault := process.answer()) is None:
                if (left := abandoned.get(None)) and left.is_set():
                    return "the client has left"
                if not slow and (slow := time.monotonic() - started > SLOW_SECONDS):
                    if not self._slow.acquire(blocking=False):
                        raise BusyError("too many slow schemas are being compiled; try again shortly")
                    cleanup.callback(self._slow.release)
            if not slow:  # or it would keep the memory of its peak
                self._idle.append(process)
                cleanup.pop_all()
            return fault

    def _take_process(self) -> "_Process":
        with suppress(IndexError):
            while (process := self._idle.pop()).child.poll() is not None:
                pass
            return process
        return _Process(self._vocab_size)


class _Process:
    def __init__(self, vocab_size: int) -> None:
        environ = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MALLOC_ARENA_MAX": "1"}
        self.child, connection = spawn([sys.executable, "-m", __name__], environ)
        self.link = Link(connection, str)
        self.link.send(str(vocab_size))
        stop = ExitStack()  # runs in reverse
        for step in (connection.close, self.child.wait, self.child.kill):
            stop.callback(step)
        self.kill = weakref.finalize(self, stop.close)
        while self.answer() is None:  # on a busy machine its start would make any grammar look slow
            pass

    def answer(self) -> str | None:
        """Waits a moment for the grammar's fault, which is empty if it has none."""
        try:
            return next(iter(self.link.receive(0.05)), None)
        except EOFError:
            status = self.child.wait()
        if status == -signal.SIGPROF:
            return f"it takes more than {MAX_CPU_SECONDS} s to compile"
        if status in (-signal.SIGABRT, -signal.SIGSEGV):
            return f"it takes more than {MAX_MEMORY_BYTES >> 20} MiB to compile"
        raise ArcError(f"the process that checks grammars ended with status {status}")


class _Bytes:
    """A vocabulary of single bytes, padded to the model's size. The model's own takes seconds to load."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self, size: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b""] * max(size - 256, 1)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _compile(tokenizer: LLTokenizer, grammar: str) -> str:
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # its signal ends the process, even an orphan
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    matcher.compute_bitmask()
    # Without the position in, and the listing of, a grammar that the client never saw.
    reason = re.sub(r"^at \S+ |\n\s*\d+ \|.*", "", matcher.get_error(), flags=re.DOTALL)
    return " ".join(reason.split())[:500]


def _serve(link: Link) -> None:
    tokenizer = None
    with suppress(EOFError):
        while True:
            for message in link.receive(60):
                if tokenizer is None:
                    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(int(message))), slices=[])
                    link.send("")
                else:
                    link.send(_compile(tokenizer, message))


if __name__ == "__main__":
    leave_signals_to_the_server()
    for limit, most in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_DATA, MAX_MEMORY_BYTES + THREAD_STACK_BYTES),
    ):
        with suppress(ValueError):  # the limit is already lower
            resource.setrlimit(limit, (most, most))
    threading.stack_size(THREAD_STACK_BYTES)
    thread = threading.Thread(target=_serve, args=[Link.to_parent(str)])
    thread.start()
    thread.join()
