"""Logits that are not finite fail their own request, and no other."""

import pytest
import torch

from arc.testing import checkpoints
from arc.testing.harness import engine_for, prompts_of, requests_for
from arc.types.request import Sampling

BAD = 2  # `prompts_of` never draws it


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    def damage(model):
        model.model.embed_tokens.weight[BAD, 7] = torch.nan

    return checkpoints.write(tmp_path_factory.mktemp("damaged"), "qwen3", edit=damage)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("drafting", [{}, {"draft": "ngram", "mtp_depth": 2}], ids=["plain", "drafts"])
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1, "top_k": 5, "top_p": 0.9}], ids=["greedy", "top-k"]
)
def test_only_the_request_at_fault_fails(damaged, device, drafting, settings):
    engine = engine_for(damaged, device=device, pa_cache_type="auto", pa_block_size=8, **drafting)
    good, other = prompts_of([30, 20])
    sampling = Sampling(seed=1, logit_bias={BAD: -100}, **settings)
    [alone] = engine.generate(requests_for([other], 8, sampling=sampling, cache_salt="alone"))

    failed, spared = engine.generate(requests_for([[*good, BAD], other], 8, sampling=sampling, score_from=1))
    assert (failed.finish_reason, failed.fault, failed.tokens) == ("error", "engine", [])
    assert "not finite" in failed.error and spared.tokens == alone.tokens
    [sharing] = engine.generate(requests_for([good], 8, sampling=sampling))
    assert (sharing.finish_reason, sharing.cached_tokens) == ("length", 0)

    [late] = engine.generate(requests_for([other], 8, sampling=Sampling(logit_bias={BAD: 100})))
    assert (late.finish_reason, late.tokens) == ("error", [BAD])
    status = engine.status()
    assert (status.counters.nonfinite_logits, status.cache.pages_used) == (2, 0)
