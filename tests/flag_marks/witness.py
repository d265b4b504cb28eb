"""Logs the flags that are in effect in each engine that takes a step, in whichever process."""

import os
from weakref import WeakSet

from flags import show

LOG_VARIABLE = "FLAG_MARKS_LOG"


def install(set_attribute=setattr):
    from arc.engine.engine import Engine

    step, logged, path = Engine.step, WeakSet(), os.environ[LOG_VARIABLE]

    def log_and_step(engine):
        if engine not in logged:
            logged.add(engine)
            with open(path, "a") as log:  # at once, since an engine's process may end by being killed
                log.writelines(f"{flag.name} {show(flag.effective)}\n" for flag in engine.status().flags)
        return step(engine)

    set_attribute(Engine, "step", log_and_step)
