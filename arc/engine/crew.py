"""Threads for many short jobs, a few of which may be slow."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

T = TypeVar("T")

THREADS = 4
LOOK_SECONDS = 0.001
SHORT_JOBS = 4  # if a look finds so many more done, another thread would only fight for the interpreter


class Crew(Generic[T]):
    """One thread works through the jobs, and others join it only if they turn out slow."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Future[T], Callable[[], T]]] = deque()
        self._threads = ThreadPoolExecutor(THREADS)

    def add(self, job: Callable[[], T]) -> Future[T]:
        """Queues a job, for `work` to start."""
        future: Future[T] = Future()
        self._jobs.append((future, job))
        return future

    def work(self, awaited: Iterable[Future[T]], patience: float) -> None:
        """Starts the jobs, and waits for these until none has ended for `patience` seconds."""
        missing, came, quiet = set(awaited), set[Future[T]](), 0.0
        while True:
            if self._jobs and len(came) < SHORT_JOBS:
                self._threads.submit(self._drain)
            if not missing or quiet >= patience:
                return
            came, missing = wait(missing, LOOK_SECONDS)
            quiet = 0 if came else quiet + LOOK_SECONDS

    def close(self) -> None:
        self._jobs.clear()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _drain(self) -> None:
        while True:
            try:
                future, job = self._jobs.popleft()
            except IndexError:
                return
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
