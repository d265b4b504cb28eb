"""The host's planning and bookkeeping for one decode step. Run with `pytest benchmarks`; no GPU is needed."""

import pytest

from arc.scheduler.group import CacheGroup
from arc.scheduler.pages import PagePool
from arc.scheduler.policy import Policy
from arc.scheduler.scheduler import Scheduler
from arc.types.request import Limits, Request
from arc.types.step import StepResult

STEPS = 256


@pytest.mark.parametrize(("batch", "context"), [(32, 144), (128, 144), (320, 144), (32, 32768)])
def test_decode_step(benchmark, batch, context):
    length = context + 2 * STEPS
    policy = Policy(max_seqs=batch, step_tokens=batch * context, scratch_tokens=batch * context)
    limits = Limits(vocab_size=1000, max_seq_len=length, eos_token_ids=())
    scheduler = Scheduler(policy, limits, [CacheGroup(PagePool(batch * length // 32), 64)])
    for i in range(batch):
        scheduler.add(Request(id=str(i), prompt=[i] * context, max_tokens=2 * STEPS))
    result = StepResult({str(i): [7] for i in range(batch)}, {}, {})

    def step():
        return scheduler.record(scheduler.schedule(), result)

    step()  # the prefill
    assert len(benchmark.pedantic(step, rounds=STEPS)) == batch
