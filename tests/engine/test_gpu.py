"""The tuned path against the plain one: no graphs, no overlap, or torch references on the CPU."""

import pytest
import torch
import triton

from arc.cache.stores import CACHE_TYPES
from arc.testing import checkpoints
from arc.testing.conformance import AGREE
from arc.testing.harness import distributions, engine_for, kl, prompts_of, requests_for
from arc.types.request import Sampling

pytestmark = pytest.mark.gpu

PLAIN = {"ARC_CUDA_GRAPHS": "0", "ARC_OVERLAP": "0"}
PROMPTS = prompts_of((330, 400, 290))  # three rows, in a graph captured for four


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("wide"), "qwen3", head_dim=128, num_attention_heads=8)


def gpu_engine(model, cache_type, flags=None, **options):
    return engine_for(
        model, flags, device="cuda", pa_cache_type=cache_type, **{"dtype": "bfloat16"} | options
    )


def poison(engine):
    with torch.inference_mode():
        for store in engine.runner.cache.stores.values():
            for tensor in (store.pages, store.scratch, getattr(store, "rings", store.scratch)):
                tensor.view(torch.uint8).fill_(255)  # NaN in every floating type


@pytest.mark.flag("ARC_CUDA_GRAPHS", "on", "off")
@pytest.mark.parametrize("cache_type", ["turboquant", "auto"])
def test_graphs_and_overlap_agree_with_the_plain_path(model, cache_type):
    tuned, plain = gpu_engine(model, cache_type), gpu_engine(model, cache_type, PLAIN)
    for as_decoding in (True, False):
        expected, got = (distributions(e, PROMPTS, 200, as_decoding) for e in (plain, tuned))
        assert kl(expected, got) < AGREE
    assert tuned.status().counters.graph_chunks > plain.status().counters.graph_chunks == 0
    requests = requests_for(prompts_of(seed=1), 150, sampling=Sampling(temperature=1, top_p=0.9, seed=3))
    assert [o.tokens for o in tuned.generate(requests)] == [o.tokens for o in plain.generate(requests)]
    on, off = tuned.status().counters, plain.status().counters
    assert min(on.graph_steps, on.overlapped_steps) > 100
    assert off.graph_steps == off.overlapped_steps == 0


@pytest.mark.parametrize("cache_type", [name for name in CACHE_TYPES if name != "auto"])
def test_each_type_loses_on_the_gpu_what_it_loses_on_the_cpu(model, cache_type):
    def loss(**options):
        exact, lossy = (
            distributions(engine_for(model, pa_cache_type=name, **options), PROMPTS, 200)
            for name in ("auto", cache_type)
        )
        return kl(exact, lossy)

    cpu, gpu = loss(), loss(device="cuda", dtype="bfloat16")
    print(f"{cache_type}: KL against auto is {cpu:.5f} on the CPU and {gpu:.5f} on the GPU")
    assert cpu > 1e-4
    assert gpu == pytest.approx(cpu, rel=0.25)


@pytest.mark.parametrize("cache_type", ["turboquant", "auto", "f8e4m3"])
def test_padding_rows_write_nowhere_and_stale_nans_are_never_read(model, cache_type):
    """The three sequences end up in every row and every page, the last slot included."""
    prompts, pages = prompts_of([193] * 3), 3 * (4 + (cache_type == "turboquant"))
    options = {
        "pa_context_len": 64 * (pages - (cache_type == "turboquant")),
        "max_seqs": 4,
        "prefix_cache_n": 0,
    }
    results = []
    for flags in (None, PLAIN):
        engine = gpu_engine(model, cache_type, flags, **options)
        poison(engine)
        for request in requests_for([prompt[:100] for prompt in prompts], 156):
            engine.submit(request)
        logprobs, fullest = [], 0
        while not engine.idle:
            logprobs += [output.logprobs[0].logprob for output in engine.step()]
            fullest = max(fullest, engine.status().cache.pages_used)
        status = engine.status()
        assert fullest == status.cache.pages_total == pages
        assert (status.counters.preemptions, status.counters.graph_steps > 0) == (0, flags is None)
        results.append(torch.tensor(logprobs))
    assert results[0].min() > -20
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


@pytest.mark.parametrize("cache_type", ["turboquant", "auto"])
def test_the_highest_pages_of_a_huge_cache_read_as_the_lowest_do(model, cache_type):
    engine = gpu_engine(model, cache_type, pa_context_len=None, pa_memory_mb=9000, prefix_cache_n=0)
    [store], [group] = engine.runner.cache.stores.values(), engine.scheduler.groups
    assert store.pages[0].numel() > 2**31
    low = distributions(engine, PROMPTS, 200)
    poison(engine)
    for page in range(group.pool.total - 30, group.pool.total):
        group.pool.free.move_to_end(page, last=False)
    assert torch.equal(distributions(engine, PROMPTS, 200), low)
    assert store.table[:3, :4].min() >= group.pool.total - 30
    engine.close()


@pytest.mark.parametrize("cache_type", ["turboquant", "auto"])
def test_serving_neither_compiles_nor_waits_for_the_device(model, cache_type, monkeypatch):
    engine = gpu_engine(model, cache_type, max_seqs=80, max_step_tokens=333, pa_context_len=20000)
    compiled, launch = [], engine.runner.launch
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"])
    )

    def launch_without_waiting(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(engine.runner, "launch", launch_without_waiting)
    sampling = Sampling(temperature=1, top_k=9, top_p=0.9, repetition_penalty=1.2, logit_bias={5: 1.0})
    prompts = prompts_of([*range(1, 400, 7), 1500])
    engine.generate(requests_for(prompts, 70, sampling=sampling, min_tokens=3, score_from=1))
    engine.generate(requests_for(prompts, 3))
    engine.generate(requests_for(prompts_of([20], seed=1), 3))
    assert engine.status().counters.prefix_hit_tokens and engine.status().counters.graph_chunks
    assert not compiled
