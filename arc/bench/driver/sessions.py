"""Starting, using and ending the engine of one arm."""

import math
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from arc.bench.arms import Arm, as_arguments
from arc.bench.cells import Measurement
from arc.bench.driver.foreign import ForeignTarget
from arc.bench.driver.guards import Void
from arc.bench.driver.http import HttpTarget
from arc.bench.driver.measure import measure
from arc.bench.driver.worker import Order, Reply
from arc.bench.plan import Plan
from arc.bench.record import Result
from arc.engine.status import Status
from arc.system.messages import STDERR, Link, spawn

SMALLEST_VOCABULARY = 256  # a running server does not say how large its own is
SERVER_EXIT_SECONDS = 20


class Session(Protocol):
    """Any method may raise `Void`, after which only `close` is called."""

    def start(self) -> Status | str:
        """The engine's status; or only its model's name, from a server that is not an Arc."""

    def measure(self, task: Measurement, heartbeat: Callable[[], None]) -> Result: ...

    def close(self) -> None: ...


def open_session(arm: Arm, plan: Plan) -> Session:
    return WorkerSession(arm, plan) if arm.transport == "in-process" else HttpSession(arm, plan)


class WorkerSession:
    """An engine in a process of its own, with the load that drives it."""

    def __init__(self, arm: Arm, plan: Plan) -> None:
        self.config = plan.configs[arm.name]
        self.process, connection = spawn([sys.executable, "-m", "arc.bench.driver.worker"], arm.environ)
        self.link = Link(connection, Reply)

    def start(self) -> Status:
        # No time limit: starting may include a download.
        return self._ask(Order(config=self.config), math.inf, lambda: None)

    def measure(self, task: Measurement, heartbeat: Callable[[], None]) -> Result:
        return self._ask(Order(task=task), task.patience, heartbeat)

    def _ask(self, order: Order, patience: float, heartbeat: Callable[[], None]) -> Any:
        self.link.send(order)
        heard = time.monotonic()
        try:
            while (left := heard + patience - time.monotonic()) > 0:
                for reply in self.link.receive(min(left, 1)):
                    if reply.error:
                        raise Void("engine", reply.error)
                    if answer := reply.status or reply.result:
                        return answer
                    heard = time.monotonic()
                    heartbeat()
        except EOFError:
            raise Void("engine", f"its process ended with status {self.process.wait()}") from None
        raise Void("stall", f"a step has not returned after {patience:g} s")

    def close(self) -> None:
        self.process.kill()  # it holds nothing worth an orderly exit, which takes seconds on a GPU
        self.process.wait()
        self.link.socket.close()


class HttpSession:
    """The server at the arm's --url, or else an `arc serve` of its own on a free loopback port."""

    def __init__(self, arm: Arm, plan: Plan) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        url, vocab_size = arm.client.url, SMALLEST_VOCABULARY
        if url is None:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            url, vocab_size = f"http://127.0.0.1:{port}", plan.configs[arm.name].spec.vocab_size
            self.process = subprocess.Popen(
                [sys.executable, "-m", "arc", "serve", f"--port={port}", *as_arguments(arm.options)],
                env=arm.environ,
                stdin=subprocess.DEVNULL,
                stdout=STDERR,
            )
        self._client: dict[str, Any] = {
            "vocab_size": vocab_size,
            "api_key": plan.api_key,
            "patience": plan.patience,
        }
        self._arc = HttpTarget(url, **self._client)
        self._arc.separate_clients = arm.transport == "http-clients"
        self.target: HttpTarget | ForeignTarget = self._arc

    def start(self) -> Status | str:
        while self.process and not self._arc.healthy():
            self._check_alive()
            time.sleep(0.05)
        if not self._arc.is_foreign():
            return self._arc.status()
        self._arc.close()
        self.target = ForeignTarget(self._arc.url, **self._client)
        return self.target.find_model()

    def measure(self, task: Measurement, heartbeat: Callable[[], None]) -> Result:
        result = measure(self.target, task, heartbeat)
        self._check_alive()
        return result

    def _check_alive(self) -> None:
        if self.process and self.process.poll() is not None:
            raise Void("engine", f"arc serve ended with status {self.process.returncode}")

    def close(self) -> None:
        try:
            self.target.close()
        finally:
            if self.process:
                self.process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(SERVER_EXIT_SECONDS)
                self.process.kill()
                self.process.wait()
