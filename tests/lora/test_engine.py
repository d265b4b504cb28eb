"""Adapters in the engine. The conformance suite compares every family's with peft."""

from contextlib import closing
from itertools import cycle

import pytest
from msgspec.structs import replace

from arc.testing.adapters import lora_option, write_adapter
from arc.testing.harness import engine_for, prompts_of, requests_for, worst_error

SAME = 1e-3


def mixed_requests(names, lengths=(70, 9, 33, 20, 65, 5)):
    requests = requests_for(prompts_of(lengths), 6)
    return [replace(request, adapter=name) for request, name in zip(requests, cycle(names))]


def test_adapters_take_turns_in_one_slot(base, adapters):
    engine = engine_for(base, lora=lora_option(adapters), max_loras=1)
    requests = mixed_requests([*adapters, ""])
    assert worst_error(base, requests, engine.generate(requests), adapters) < SAME
    assert engine.status().counters.lora_loads == 4


def test_ranks_share_an_adapter(base, adapters):
    requests = mixed_requests([*adapters, ""])
    with closing(engine_for(base, lora=lora_option(adapters), max_loras=1, tp=2)) as engine:
        assert worst_error(base, requests, engine.generate(requests), adapters) < SAME
        assert engine.status().counters.parallel_steps


def test_the_largest_rank_beside_a_small_one(base, adapters, tmp_path):
    adapters = adapters | {"whole": write_adapter(tmp_path, base, r=256, lora_alpha=256)}
    requests = mixed_requests(adapters, (20, 9))
    outputs = engine_for(base, lora=lora_option(adapters)).generate(requests)
    assert worst_error(base, requests, outputs, adapters) < SAME


def test_pages_are_shared_by_contents_and_not_by_name(base, adapters):
    engine = engine_for(base, lora=lora_option(adapters | {"again": adapters["whole"]}))
    [request] = requests_for(prompts_of([70]), 1)
    outputs = [engine.generate([replace(request, adapter=name)])[0] for name in ("whole", "uneven", "again")]
    assert [output.cached_tokens for output in outputs] == [0, 0, 64]


@pytest.mark.gpu
@pytest.mark.parametrize("weights", [{}, {"quantize": "fp8"}])
def test_no_bit_depends_on_the_other_adapters_of_a_batch(base, weights):
    options = {"device": "cuda", "dtype": "bfloat16", "prefix_cache_n": 0, "max_seqs": 32}
    engine = engine_for(base, dummy_loras=5, max_loras=3, **options | weights)
    requests = mixed_requests(["", *(f"dummy-{number}" for number in range(5))], range(5, 300, 10))
    alone = [engine.generate([request])[0].logprobs for request in requests]
    loads = engine.status().counters.lora_loads
    assert [output.logprobs for output in engine.generate(requests)] == alone
    assert engine.status().counters.lora_loads > loads
    assert engine.generate([replace(requests[1], adapter="")])[0].logprobs != alone[1]
