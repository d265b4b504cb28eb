"""A rank other than the first. It has no scheduler and no clients: it launches the steps that it is sent.

Each draw, and each count of accepted drafts, is then overwritten on the device with the first rank's, so the
ranks cannot disagree on a token.
"""

import gc
import logging
import os
import sys
from typing import NoReturn

import msgspec
import structlog

from arc.config.options import EngineOptions, option_name
from arc.distributed.launch import Launch
from arc.engine.orders import Brief, Order
from arc.system.logs import configure_logging
from arc.system.messages import decode
from arc.system.revision import revision
from arc.system.signals import end_with_parent, leave_signals_to_the_server
from arc.types.errors import ArcError
from arc.types.request import Request


def follow(launch: Launch, asked: EngineOptions | None = None) -> NoReturn:
    """Follows the first rank until it ends. `asked` is this rank's own command line, if it has one."""
    leave_signals_to_the_server()
    configure_logging(level=logging.WARNING)
    try:
        _follow(launch, asked)
    except ArcError as error:
        structlog.get_logger().error(str(error), rank=launch.rank)
    except Exception:
        structlog.get_logger().exception("a rank failed", rank=launch.rank)
    else:
        os._exit(0)
    os._exit(1)  # no clean-up, which a broken GPU context can hang


def _follow(launch: Launch, asked: EngineOptions | None) -> None:
    from arc.distributed.world import World, connect
    from arc.engine.startup import start

    store = connect(launch)
    brief: Brief = decode(store.get("brief"), Brief)
    configure_logging(brief.json_logs, logging.WARNING)
    store.add("arrived", 1)
    world = World(launch, store, brief.config.device, [])
    if brief.revision != revision():
        raise ArcError(f"this rank runs Arc {revision()}, and the first runs {brief.revision}")
    for field, value in msgspec.structs.asdict(asked).items() if asked else ():
        if value != (first := getattr(brief.config.options, field)) and field != "file_flags":
            raise ArcError(f"{option_name(field)} is {value} here, and {first} on the first rank")
    with world.explaining_loss():
        runner, _, _ = start(brief.config.for_rank(launch.rank), None, world)
        requests: dict[int, Request] = {}
        while order := world.broadcast(None, Order):
            runner.launch(order.step(requests), {})
    del runner
    gc.unfreeze()
    gc.collect()
    world.disband()


if __name__ == "__main__":
    if sys.argv[1:]:
        end_with_parent(int(sys.argv[1]))
    if given := Launch.read(os.environ):
        follow(given)
