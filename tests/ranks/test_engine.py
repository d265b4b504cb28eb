"""Several ranks give what one gives. The conformance suite runs each family on two."""

import signal
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from arc.distributed.launch import Launch
from arc.testing import checkpoints
from arc.testing.conformance import AGREE, LONG_PROMPTS, SAME
from arc.testing.harness import distributions, engine_for, kl, prompts_of, requests_for, worst_error
from arc.types.errors import ArcError
from arc.types.request import Sampling
from tests.deepseek4.published_format import write_published
from tests.deepseek4.support import PIN, v4_engine

RAGGED = prompts_of((1, 33, 70, 140))


def gap(first, second):
    assert [output.tokens for output in first] == [output.tokens for output in second]
    pairs = zip(
        *([entry for output in outputs for entry in output.logprobs] for outputs in (first, second)),
        strict=True,
    )
    return max(abs(a.logprob - b.logprob) for a, b in pairs)


def test_four_ranks_share_two_kv_heads(tmp_path):
    """With biases, of which a sum must count one; and a vocabulary that the ranks do not divide."""
    folder = checkpoints.write(tmp_path, "llama", attention_bias=True, mlp_bias=True, vocab_size=514)
    requests = requests_for(RAGGED, 6, score_from=1)
    with closing(engine_for(folder, tp=4)) as engine:
        assert worst_error(folder, requests, engine.generate(requests)) < SAME
        assert [(s.query_heads, s.kv_heads) for s in engine.runner.cache.stores] == [(1, 1)]
        with pytest.raises(ArcError, match="only one engine"):
            engine_for(folder, tp=2)
    assert not dist.is_initialized()


def test_turboquant_agrees(tiny_qwen3):
    exact = distributions(engine_for(tiny_qwen3), LONG_PROMPTS, 1)
    one = engine_for(tiny_qwen3, pa_cache_type="turboquant")
    with closing(engine_for(tiny_qwen3, pa_cache_type="turboquant", tp=2)) as two:
        alone, shared = (distributions(engine, LONG_PROMPTS, 1) for engine in (one, two))
        assert two.status().cache.page_bytes_per_token == one.status().cache.page_bytes_per_token / 2
    assert kl(alone, shared) < AGREE < kl(exact, shared)


def test_the_others_take_the_first_ranks_draws(tiny_qwen3):
    """They know nothing of a request's sampling, so any token of their own would show in the logprobs."""
    sampling = Sampling(temperature=1.5, seed=2**70, repetition_penalty=1.3, logit_bias={7: 3})
    requests = requests_for([*RAGGED, *prompts_of([1900])], 12, sampling=sampling)  # one needs a long order
    options = {"draft": str(tiny_qwen3), "mtp_depth": 3}
    with closing(engine_for(tiny_qwen3, tp=2, **options)) as engine:
        assert gap(engine_for(tiny_qwen3).generate(requests), engine.generate(requests)) < SAME
        counters = engine.status().counters
    assert 0 < counters.accepted_tokens < counters.draft_tokens


def test_v4_with_its_packed_weights_its_mtp_block_and_unpinned_rings(tmp_path):
    write_published(tmp_path)
    requests = requests_for(RAGGED, 5)
    with closing(v4_engine(tmp_path, {PIN: "0"}, tp=2, mtp_depth=2)) as engine:
        assert gap(v4_engine(tmp_path).generate(requests), engine.generate(requests)) < SAME
        counters = engine.status().counters
    assert (
        counters.draft_tokens and counters.ring_resizes and len(engine.model.layers[0].ffn.experts.held) == 4
    )


def test_a_failed_start_is_reported_and_leaves_no_worker(tiny_qwen3, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_bytes((tiny_qwen3 / "config.json").read_bytes())
    with pytest.raises(ArcError, match="safetensors"):
        engine_for(tmp_path, tp=2)
    assert not dist.is_initialized()
    monkeypatch.setattr("arc.distributed.world.WORKER_COMMAND", ("false",))
    with pytest.raises(ArcError, match="only 1 of the 2 ranks started"):
        engine_for(tiny_qwen3, tp=2)


def test_ctrl_c_waits_for_the_step_and_an_error_in_one_waits_for_no_rank(tiny_qwen3, monkeypatch):
    requests = requests_for(RAGGED)
    with closing(engine_for(tiny_qwen3, tp=2)) as engine:
        logits = engine.model.logits
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(engine.model, "logits", lambda x: signal.raise_signal(signal.SIGINT) or logits(x))
            engine.generate(requests)
        for request in requests:
            engine.cancel(request.id)
        engine.generate([])
        assert worst_error(tiny_qwen3, requests, engine.generate(requests)) < SAME

        monkeypatch.setattr(engine.model, "logits", lambda x: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.generate(requests)
        with pytest.raises(ArcError, match="out of step"):
            engine.step()
    assert not dist.is_initialized()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_group_of_one_runs_its_collectives(tiny_qwen3, monkeypatch, device):
    """As under `torchrun --nproc-per-node 1`. On a GPU they are NCCL's, and captured in the graphs."""
    captured, all_reduce = [], dist.all_reduce

    def counted(x, *arguments):
        if not arguments:
            captured.append(x.is_cuda and torch.cuda.is_current_stream_capturing())
        all_reduce(x, *arguments)

    monkeypatch.setattr(dist, "all_reduce", counted)
    launch = Launch(rank=0, count=1, local_rank=0, local_count=1, host="127.0.0.1", port=0, store_is_up=False)
    options = {
        "device": device,
        "dtype": "float32",
        "pa_cache_type": "auto",
        "draft": "ngram",
        "mtp_depth": 2,
    }
    requests = requests_for(RAGGED)
    with closing(engine_for(tiny_qwen3, launch.environ(), **options)) as engine:
        assert dist.get_backend() == {"cpu": "gloo", "cuda": "nccl"}[device]
        assert worst_error(tiny_qwen3, requests, engine.generate(requests)) < SAME
        counters = engine.status().counters
    assert captured and any(captured) == bool(counters.graph_steps) == (device == "cuda")
