"""Under a grammar, drafts, forced tokens and late masks change how fast tokens come, never which."""

import re
import threading
from contextlib import closing

import pytest
from llguidance import LLTokenizer
from msgspec.structs import replace

from arc.engine import constraints, grammar
from arc.testing import block_drafter
from arc.testing.harness import engine_for, prompts_of, requests_for
from arc.types.request import Request, Sampling
from tests.chat.tiny_tokenizer import EOS, TOKENIZER, text_of
from tests.deepseek4.conftest import tiny_v4  # noqa: F401
from tests.engine.test_graphs import replaying  # noqa: F401
from tests.engine.test_speculation import DEVICES, EXACT, assert_same
from tests.qwen3_5 import support as qwen3_5

PATTERN = "([a-f]{2,6}, and then the next: ){3}[0-9]{4}"
RECORDS = f"start: /{PATTERN}/"
LETTERS = "start: /[ -~]*/"
GUIDANCE = LLTokenizer(TOKENIZER.to_str(), 512, [EOS])


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """No mask is late because the machine is busy."""
    monkeypatch.setattr(grammar, "PATIENCE_SECONDS", 30)


def guided(engine):
    engine.grammars.tokenizer = GUIDANCE
    return engine


def records(count=3, **fields):
    """The last is free."""
    samplings = [Sampling(temperature=9, seed=i, top_k=40, frequency_penalty=0.5) for i in range(count)]
    return [
        Request(id=str(i), prompt=prompt, max_tokens=90, sampling=samplings[i], grammar=RECORDS, **fields)
        for i, prompt in enumerate(prompts_of(range(5, 20 * count, 20)))
    ] + [Request(id="free", prompt=[7], max_tokens=40, ignore_eos=True)]


def token_by_token(model, requests, **options):
    """Asking for logprobs rules out forced tokens."""
    engine = guided(engine_for(model, {"ARC_OVERLAP": "0"}, **EXACT | options))
    outputs = engine.generate(replace(request, logprobs=1) for request in requests)
    assert not engine.status().counters.forced_tokens
    return outputs


def tokens_of(outputs):
    return [(output.tokens, output.finish_reason) for output in outputs]


@pytest.fixture(scope="module")
def expected(tiny_qwen3):
    outputs = token_by_token(tiny_qwen3, records())
    assert all(re.fullmatch(PATTERN, text_of(output.tokens[:-1])) for output in outputs[:-1])
    return outputs


@pytest.mark.parametrize("device", DEVICES)
def test_a_constrained_request_decodes_in_every_step(tiny_qwen3, device):
    engine = guided(engine_for(tiny_qwen3, device=device, **EXACT))
    requests = requests_for(
        prompts_of((4, 9)), 30, grammar=LETTERS, cohort="all", min_tokens=30, ignore_eos=False
    )
    assert_same(engine.generate(requests), token_by_token(tiny_qwen3, requests))
    counters = engine.status().counters
    assert counters.decoded_sequences == 2 * counters.decode_steps == 2 * 29 <= 2 * counters.overlapped_steps


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("drafter", ["model", "block"])
def test_it_keeps_the_drafts_that_it_allows(tiny_qwen3, tmp_path, device, drafter):
    draft = tiny_qwen3 if drafter == "model" else block_drafter.write(tmp_path, tiny_qwen3)
    engine = guided(engine_for(tiny_qwen3, device=device, draft=str(draft), mtp_depth=3, **EXACT))
    sampling = Sampling(temperature=50, seed=1)  # the drafter, which has no mask, often draws a letter
    requests = requests_for(prompts_of((4, 9)), 60, grammar=LETTERS, sampling=sampling, ignore_eos=False)
    assert_same(engine.generate(requests), token_by_token(tiny_qwen3, requests))
    counters = engine.status().counters
    assert 0 < counters.accepted_tokens < counters.draft_tokens / 2


@pytest.mark.parametrize(
    "drafting", [{}, {"draft": "ngram", "mtp_depth": 2}, {"draft": "self", "mtp_depth": 1}]
)
def test_forced_tokens_take_no_step_of_their_own(tiny_qwen3, expected, replaying, drafting):  # noqa: F811
    drafting = {key: str(tiny_qwen3) if value == "self" else value for key, value in drafting.items()}
    engine = guided(replaying(tiny_qwen3, pa_cache_type="auto", pa_block_size=16, **drafting))
    assert tokens_of(engine.generate(records())) == tokens_of(expected)
    counters = engine.status().counters
    assert counters.forced_tokens > 50 and counters.graph_chunks and counters.steps < 60


def test_a_forced_run_ends_at_a_stop_or_the_limit(tiny_qwen3, expected):
    request, tokens = records()[0], expected[0].tokens
    comma = text_of(tokens).index(",")
    requests = [
        replace(request, id="limit", max_tokens=comma + 9),
        replace(request, id="stop", stop_token_ids=(tokens[comma + 7],)),
    ]
    engine = guided(engine_for(tiny_qwen3))
    assert tokens_of(engine.generate(requests)) == [
        (tokens[: comma + 9], "length"),
        (tokens[: comma + 8], "stop"),
    ]
    assert engine.status().counters.forced_tokens


def delay_masks(engine, monkeypatch, every):
    """Holds back every n-th mask until the engine has put its draw off."""
    guide, defer = engine.grammars._guide, engine.scheduler.defer
    calls, deferred = [], threading.Semaphore(0)

    def slow(*arguments):
        calls.append(None)
        if len(calls) % every == 0:
            deferred.acquire(timeout=1)
        return guide(*arguments)

    monkeypatch.setattr(grammar, "PATIENCE_SECONDS", 0.003)
    engine.grammars._guide = slow
    engine.scheduler.defer = lambda *arguments: deferred.release() or defer(*arguments)
    return engine


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("host_memory", [None, 8], ids=["replayed", "swapped"])
def test_late_masks_among_drafts_and_preemptions(tiny_qwen3, expected, device, host_memory, monkeypatch):
    options = {"pa_block_size": 8, "pa_context_len": 200, "pa_host_memory_mb": host_memory} | EXACT
    engine = guided(engine_for(tiny_qwen3, device=device, draft="ngram", mtp_depth=2, **options))
    delay_masks(engine, monkeypatch, every=3)
    assert_same(engine.generate(replace(each, logprobs=1) for each in records()), expected)
    assert tokens_of(engine.generate(records())) == tokens_of(expected)
    counters = engine.status().counters
    assert (
        min(counters.late_masks, counters.preemptions, counters.accepted_tokens, counters.forced_tokens) > 0
    )
    assert bool(counters.swaps) == bool(host_memory) and engine.status().cache.pages_used == 0


def test_a_mask_that_does_not_come_holds_up_no_other_request(tiny_qwen3, expected, monkeypatch):
    engine, released = guided(engine_for(tiny_qwen3)), threading.Event()
    monkeypatch.setattr(grammar, "PATIENCE_SECONDS", 0.003)
    guide = engine.grammars._guide
    engine.grammars._guide = lambda *arguments: released.wait(30) and guide(*arguments)
    ended = []

    def on_output(output):
        if output.finish_reason:
            ended.append(output.id)
            released.set()

    assert tokens_of(engine.generate(records()[2:], on_output)) == tokens_of(expected[2:])
    assert ended == ["free", "2"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5-mtp", "deepseek4"])
def test_state_that_cannot_be_cut_back(request, tmp_path, device, family, monkeypatch):
    model = request.getfixturevalue("tiny_v4") if family == "deepseek4" else qwen3_5.write(tmp_path)
    drafting = {"mtp_depth": 2} if family.endswith("mtp") else {}
    requests = [replace(each, sampling=Sampling(), max_tokens=55) for each in records(1)[:1]]
    engine = delay_masks(guided(engine_for(model, device=device, **EXACT, **drafting)), monkeypatch, every=4)
    outputs = engine.generate(requests)
    assert min(engine.status().counters.late_masks, engine.status().counters.forced_tokens) > 0
    assert tokens_of(outputs) == tokens_of(token_by_token(model, requests))


def test_other_ranks_get_the_tokens_that_the_host_chose(tiny_qwen3, expected, tmp_path, monkeypatch):
    drafting = {"draft": str(block_drafter.write(tmp_path, tiny_qwen3)), "mtp_depth": 2}
    with closing(guided(engine_for(tiny_qwen3, tp=2, **drafting))) as engine:
        assert tokens_of(delay_masks(engine, monkeypatch, every=5).generate(records())) == tokens_of(expected)
        assert min(engine.status().counters.late_masks, engine.status().counters.forced_tokens) > 0


def test_a_large_batch_draws_its_forced_tokens(tiny_qwen3, expected, monkeypatch):
    monkeypatch.setattr(constraints, "FORCING_COST", 100)
    engine = guided(engine_for(tiny_qwen3))
    assert tokens_of(engine.generate(records())) == tokens_of(expected)
    assert not engine.status().counters.forced_tokens
