"""The process of one in-process arm: an engine, and the load that drives it."""

import os
import signal
import sys
import traceback

from msgspec import Struct

from arc.bench.cells import Measurement
from arc.bench.driver.measure import measure
from arc.bench.driver.target import EngineTarget
from arc.bench.record import Result
from arc.config.announce import announce
from arc.config.resolve import EngineConfig
from arc.engine.opening import open_engine
from arc.engine.status import Status
from arc.system.logs import configure_logging
from arc.system.messages import Link
from arc.types.errors import ArcError


class Order(Struct):
    """The first has a configuration, and each later one a task."""

    config: EngineConfig | None = None
    task: Measurement | None = None


class Reply(Struct):
    """An empty one is a heartbeat."""

    status: Status | None = None
    result: Result | None = None
    error: str | None = None


def serve(parent: Link) -> None:
    """Answers a configuration with a status, and then each task with heartbeats and a result."""
    while True:
        for order in parent.receive(1):
            if order.config:
                announce(order.config)
                target = EngineTarget(open_engine(order.config))
                parent.send(Reply(status=target.status()))
            else:
                parent.send(Reply(result=measure(target, order.task, heartbeat=lambda: parent.send(Reply()))))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent saves its record, then ends this process
    configure_logging()
    parent = Link.to_parent(Order)
    try:
        serve(parent)
    except EOFError:
        pass
    except ArcError as error:
        parent.send(Reply(error=str(error)))
    except Exception as error:
        traceback.print_exc()
        parent.send(Reply(error=f"{type(error).__name__}: {error}"))
    sys.stderr.flush()
    os._exit(0)  # tearing down a broken CUDA context can hang


if __name__ == "__main__":
    main()
