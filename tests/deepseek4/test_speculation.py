"""Drafts through the engine: they change no logprob, and the MTP block's are those of its definition."""

import pytest
import torch

from arc.cache.stores import CACHE_TYPES
from arc.cache.stores.base import CacheSettings
from arc.models.loading import checkpoint_tensors
from arc.testing.conformance import ON_GPU
from arc.testing.harness import prompts_of, requests_for, worst_error
from arc.types.errors import UsageError
from tests.deepseek4.support import PIN, Passes, random_model, v4_engine
from tests.deepseek4.test_mtp import by_definition


@pytest.mark.parametrize("pin", ["0", "1"])
@pytest.mark.parametrize("depth", [3, 16])
def test_rollbacks_across_every_boundary(tiny_v4, pin, depth):
    """Pages end where groups of 128 do. A draft is the plain path's token, or at random a wrong one."""
    prompts = prompts_of((2, 109, 118, 247))
    plain = v4_engine(tiny_v4).generate(requests_for(prompts, 30))
    texts = torch.zeros(len(prompts), 384, dtype=torch.int32)
    for text, prompt, output in zip(texts, prompts, plain, strict=True):
        text[: len(prompt) + 30] = torch.tensor(prompt + output.tokens)

    engine = v4_engine(tiny_v4, {PIN: pin}, draft="ngram", mtp_depth=depth)
    tables, generator, crossed = engine.runner.rows, torch.Generator().manual_seed(0), set()

    def propose(rows, depth):
        which = (tables.tokens[rows, :1] == texts[:, 0]).int().argmax(1)
        positions = tables.span(rows, 1, depth)
        wrong = torch.rand(positions.shape, generator=generator) < 0.4
        tables.tokens[rows[:, None], positions] = texts[which[:, None], positions] ^ wrong
        undone = positions[wrong.cumsum(1) > 0] + 1
        crossed.update(ratio for ratio in (4, 128) if (undone % ratio == 0).any())

    engine.runner.verifier.drafter.propose = propose
    requests = requests_for(prompts, 30)
    outputs = engine.generate(requests)
    assert [output.tokens for output in outputs] == [output.tokens for output in plain]
    assert worst_error(tiny_v4, requests, outputs) < 1e-3
    counters = engine.status().counters
    assert crossed == {4, 128} and 40 < counters.accepted_tokens < counters.draft_tokens
    assert (counters.ring_resizes > 0) == (pin == "0")

    # Of those pages, only the one that a prompt filled serves another request.
    requests = requests_for([texts[1, :135].tolist(), texts[3, :270].tolist()], 3)
    assert worst_error(tiny_v4, requests, engine.generate(requests)) < 1e-3
    assert engine.status().counters.prefix_hit_tokens == 128


def record_drafts(engine):
    """Fills a list with (request id, the newest token's position, the drafts after it), even under graphs."""
    seen, steps, launch, logits = [], [], engine.runner.launch, engine.model.logits

    def before_acceptance(hidden):
        step, tables = steps[-1], engine.runner.rows
        for segment in filter(lambda segment: segment.kind == "decode", step.segments):
            length = tables.lengths[segment.row].item()
            drafts = tables.tokens[segment.row, length : length + step.drafts].tolist()
            seen.append((segment.request.id, length - 1, drafts))
        return logits(hidden)

    engine.runner.launch = lambda step, masks: steps.append(step) or launch(step, masks)
    engine.model.logits = before_acceptance
    return seen


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
def test_mtp_drafts_follow_the_definition(tiny_v4_with_mtp, device):
    model, prompts = random_model(mtp=True), prompts_of((3, 124, 140))
    plain = v4_engine(tiny_v4_with_mtp).generate(requests_for(prompts, 8))
    tensors, expected = checkpoint_tensors(model), {}
    for prompt, output in zip(prompts, plain, strict=True):
        text, remembered = torch.tensor(prompt + output.tokens), []
        passes = Passes(model.config.spec().streams, CacheSettings(CACHE_TYPES["auto"], 128, 4), 1)
        trunk = model(text[:-1], passes.prefill([len(text) - 1]))
        states, logits = by_definition(tensors, text[1:], trunk, remembered)
        for newest in range(len(prompt), len(text)):
            state, drafts, cache = states[newest - 1], [logits[newest - 1].argmax()], remembered[:newest]
            for _ in range(2):
                state, scores = by_definition(tensors, drafts[-1:], state, cache)
                drafts.append(scores.argmax())
            expected[output.id, newest] = [draft.item() for draft in drafts]

    engine = v4_engine(tiny_v4_with_mtp, device=device, mtp_depth=3, max_step_tokens=37)
    seen = record_drafts(engine)
    for hit in (0, 128):
        requests = requests_for(prompts, 8)
        outputs = engine.generate(requests)
        assert [output.tokens for output in outputs] == [output.tokens for output in plain]
        assert worst_error(tiny_v4_with_mtp, requests, outputs) < 1e-3
        assert engine.status().counters.prefix_hit_tokens == hit
    checked = [(drafts, expected[id, newest]) for id, newest, drafts in seen if (id, newest) in expected]
    assert len(checked) > 30 and all(drafts == wanted for drafts, wanted in checked)
    assert (engine.status().counters.graph_steps > 0) == (device == "cuda")


def test_what_cannot_be_drafted_is_refused(tiny_v4):
    with pytest.raises(UsageError, match="roll back at most 16"):
        v4_engine(tiny_v4, draft="ngram", mtp_depth=17)
    with pytest.raises(UsageError, match="no MTP block"):
        v4_engine(tiny_v4, mtp_depth=1)
