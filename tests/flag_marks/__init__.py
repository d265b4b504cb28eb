"""A pytest plugin that fails a test if its `pytest.mark.flag(NAME, *STATES)` is untrue.

A mark claims that the cases of its function, taken together, step an engine with the flag in effect in each
state. It is judged as the last of them passes, so a selection of only some cases is not judged. The
engine may be in a process that the test starts. The mark of a GPU test is judged only on a GPU.
"""

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.flag_marks import witness

HERE = Path(__file__).parent


@dataclass
class Claim:
    flag: str
    unseen_states: set[str]
    cases_left: set[str] = field(default_factory=set)


CLAIMS = pytest.StashKey[list[Claim]]()


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Gives each case its claims. This hook sees all the cases of one function, whichever are selected."""
    collected = yield
    claims = {}
    for case in collected if isinstance(collected, list) else ():
        on_gpu = bool(case.get_closest_marker("gpu"))  # these run apart, so each kind must bear the mark out
        for mark in case.iter_markers("flag"):
            flag, *states = mark.args
            claim = claims.setdefault((mark.args, on_gpu), Claim(flag, set(states)))
            claim.cases_left.add(case.name)
            case.stash.setdefault(CLAIMS, []).append(claim)
    return collected


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if CLAIMS not in item.stash:
        return (yield)
    with tempfile.NamedTemporaryFile("r") as log, pytest.MonkeyPatch.context() as patch:
        patch.setenv(witness.LOG_VARIABLE, log.name)
        # A subprocess finds sitecustomize.py here, and through it the witness.
        patch.setenv("PYTHONPATH", f"{HERE}{os.pathsep}{HERE.parents[1]}", prepend=os.pathsep)
        witness.install(patch.setattr)
        outcome = yield
        seen = [line.split() for line in log]
    for claim in item.stash[CLAIMS]:
        claim.unseen_states -= {state for flag, state in seen if flag == claim.flag}
        claim.cases_left.discard(item.name)
        if claim.unseen_states and not claim.cases_left:
            states = " or ".join(sorted(claim.unseen_states))
            pytest.fail(f"despite the mark, no engine took a step with {claim.flag} {states}", pytrace=False)
    return outcome
