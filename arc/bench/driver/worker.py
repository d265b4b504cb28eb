"""The process of one in-process arm: an engine, and the load that drives it."""

import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from arc.bench.driver.measure import measure
from arc.bench.driver.target import EngineTarget
from arc.config.announce import announce
from arc.config.resolve import resolve
from arc.system.logs import configure_logging
from arc.types.errors import ArcError


def serve(parent: Connection) -> None:
    """Receives options and answers with a status; then answers each task with heartbeats and a result."""
    config = resolve(parent.recv())
    announce(config)
    from arc.engine.engine import Engine  # imports torch, which takes seconds

    target = EngineTarget(Engine(config))
    parent.send(target.status())
    while True:
        parent.send(measure(target, parent.recv(), heartbeat=lambda: parent.send(None)))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent saves its record, then ends this process
    configure_logging()
    parent = Connection(int(sys.argv[1]))
    try:
        serve(parent)
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        if not isinstance(error, ArcError):
            traceback.print_exc()
        parent.send(str(error) if isinstance(error, ArcError) else f"{type(error).__name__}: {error}")
    sys.stderr.flush()
    os._exit(0)  # tearing down a broken CUDA context can hang


if __name__ == "__main__":
    main()
