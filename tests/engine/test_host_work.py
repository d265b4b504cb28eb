"""What the host does for a decode step, counted in lines of Python: a time would depend on the machine."""

import sys

import pytest
import torch

from arc.testing import checkpoints
from arc.testing.harness import engine_for, prompts_of, requests_for

PAGE = 16


@pytest.fixture(scope="module")
def lines_per_step(tmp_path_factory):
    model = checkpoints.write(tmp_path_factory.mktemp("long"), "qwen3", max_position_embeddings=8192)
    engine = engine_for(model, max_seqs=320, pa_block_size=PAGE, pa_context_len=2**17, max_step_tokens=2**15)
    # On a GPU these run within a graph, or only for prefill.
    engine.model.forward = lambda tokens, batch: torch.zeros(len(batch.rows), engine.model.config.hidden_size)
    for store in engine.runner.cache.stores.values():
        store.plan_launches = store.plan_prefill = lambda tokens: None

    def lines_per_step(batch, context):
        prompts, lines = prompts_of([context] * batch, seed=batch + context), 0
        for request in requests_for(prompts, 2 * PAGE, logprobs=None, cohort="all"):
            engine.submit(request)
        settled = engine.status().counters.decode_steps + 3
        while engine.status().counters.decode_steps < settled:
            engine.step()

        def count(*_):
            nonlocal lines
            lines += 1
            return count

        before = sys.gettrace()
        sys.settrace(count)
        try:
            for _ in range(PAGE):  # in which each sequence fills one page
                engine.step()
        finally:
            sys.settrace(before)
        while not engine.idle:
            engine.step()
        return lines / PAGE

    return lines_per_step


def test_it_grows_no_faster_than_the_batch_and_not_with_the_context(lines_per_step):
    few = lines_per_step(32, 48)
    assert 5 * few < lines_per_step(320, 48) <= 10 * few
    assert lines_per_step(32, 3200) == pytest.approx(few, rel=0.01)
