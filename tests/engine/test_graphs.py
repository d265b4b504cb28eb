"""Padded steps against plain ones. The CPU has no graphs, so there a replay runs the padded pass again."""

import pytest
import torch

from arc.runner import graphs
from arc.runner.graphs import buckets, mixed_shapes
from arc.testing.conformance import AGREE, SAME
from arc.testing.harness import distributions, engine_for, kl, prompts_of, requests_for, worst_error
from arc.types.request import Output
from tests.deepseek4.conftest import tiny_v4  # noqa: F401
from tests.families import test_gemma3n
from tests.qwen3_5 import support as qwen3_5


class Rerun:
    def record(self, run, rehearse):
        run()
        return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def replaying(request, monkeypatch):
    def replaying(model, **options):
        options = {"dtype": "float32", "max_step_tokens": 400, "max_seq_len": 900, "max_seqs": 4} | options
        engine = engine_for(model, device=request.param, **options)
        if request.param == "cpu":
            monkeypatch.setattr(graphs, "Recorder", Rerun)
            config, depth = engine.config, engine.scheduler.depth.most
            generated = 4 * (1 + depth) + config.page_size
            limits = (config.max_step_tokens, generated, 900, config.spec.shares_streams)
            with torch.inference_mode():
                engine.runner.passes.capture(
                    dict.fromkeys(buckets(4), range(depth + 1)), mixed_shapes(1, *limits)
                )
        return engine

    return replaying


def staggered(engine, requests):
    """Each request arrives while the others decode."""
    merged = {request.id: Output(id=request.id) for request in requests}
    for request in requests:
        engine.submit(request)
        for _ in range(3):
            for output in engine.step():
                merged[output.id].extend(output)
    while not engine.idle:
        for output in engine.step():
            merged[output.id].extend(output)
    return list(merged.values())


@pytest.mark.parametrize("kind", ["qwen3", "drafted", "deepseek4", "gemma3n", "qwen3_5"])
def test_replayed_chunks_match_transformers(request, replaying, tmp_path, kind):
    model = request.getfixturevalue("tiny_v4" if kind == "deepseek4" else "tiny_qwen3")
    model = test_gemma3n.write(tmp_path) if kind == "gemma3n" else model
    drafting = {"draft": str(model), "mtp_depth": 2} if kind == "drafted" else {}
    if kind == "qwen3_5":
        model, drafting = qwen3_5.write(tmp_path), {"draft": "mtp", "mtp_depth": 2}
    engine = replaying(model, pa_cache_type="auto", max_mixed_tokens=101, **drafting)
    requests = requests_for(prompts_of((33, 2, 290, 64)), 25)
    for _ in range(2):  # the second time after prefix hits
        assert worst_error(model, requests, staggered(engine, requests)) < SAME
    counters = engine.status().counters
    assert counters.graph_chunks >= 10 and counters.mixed_steps >= 8 and counters.prefix_hit_tokens
    assert counters.graph_steps == counters.decode_steps


@pytest.mark.parametrize("cache_type", ["turboquant", "f8e4m3"])
def test_replayed_chunks_read_and_write_a_quantised_cache(tiny_qwen3, replaying, cache_type):
    replayed, plain = (replaying(tiny_qwen3, pa_cache_type=cache_type, max_step_tokens=90) for _ in range(2))
    plain.runner.passes.graphs, prompts = None, prompts_of([400])
    expected, got = (distributions(engine, prompts, 1, as_decoding=False) for engine in (plain, replayed))
    assert kl(expected, got) < AGREE / 10
    assert replayed.status().counters.graph_chunks > plain.status().counters.graph_chunks == 0


def test_what_no_graph_holds_is_launched_from_python(tiny_qwen3, replaying, monkeypatch):
    monkeypatch.setattr(graphs, "HISTORY", 128)
    monkeypatch.setattr(graphs, "CHUNKS", 3)
    engine = replaying(tiny_qwen3, pa_cache_type="auto", max_step_tokens=64, prefix_cache_n=0)
    # The first has too long a history for its last chunks, and the last too many chunks.
    for lengths, replayed in (([300], 3), ([20] * 3, 3), ([15] * 4, 0)):
        requests, before = requests_for(prompts_of(lengths), 2), engine.status().counters.graph_chunks
        assert worst_error(tiny_qwen3, requests, engine.generate(requests)) < SAME
        assert engine.status().counters.graph_chunks - before == replayed


def test_a_long_step_is_padded_to_the_next_graph_which_holds_more_chunks(tiny_qwen3, replaying, monkeypatch):
    for name, value in {"CHUNKS": 2, "EVERY_SIZE_UNTIL": 64, "COARSE_STEP": 448}.items():
        monkeypatch.setattr(graphs, name, value)
    engine = replaying(tiny_qwen3, pa_cache_type="auto", max_step_tokens=512)
    requests = requests_for(prompts_of([70, 40, 90, 33]), 2)
    assert worst_error(tiny_qwen3, requests, engine.generate(requests)) < SAME
    assert engine.status().counters.graph_chunks == 4


def test_a_larger_model_replays_only_smaller_steps():
    def sizes(weight_bytes, step_tokens):
        return [
            shape.bounds.tokens for shape in mixed_shapes(int(weight_bytes), step_tokens, 1, 10**6, False)
        ]

    assert [sizes(size * 1e9, 8192)[-1] for size in (1.2, 28, 64)] == [5632, 1152, 512]
    assert sizes(9e9, 8192)[-3:] == [2432, 2560, 3584]
    assert sizes(1e9, 100) == [32, 64, 128] and sizes(2e12, 8192) == []
