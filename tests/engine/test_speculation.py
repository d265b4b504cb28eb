"""Drafts change how fast tokens come, never which."""

import math
from collections import Counter

import pytest
import torch
from msgspec.structs import replace

from arc.config.resolve import resolve
from arc.engine.engine import Engine
from arc.runner.readback import Readback
from arc.testing import checkpoints
from arc.testing.conformance import AGREE
from arc.testing.harness import distributions, engine_for, kl, oracle, prompts_of, requests_for
from arc.types.errors import UsageError
from arc.types.request import Request, Sampling

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
EXACT = {"dtype": "float32", "pa_cache_type": "auto"}


@pytest.fixture(scope="module")
def cousin(tmp_path_factory):
    """A drafter that often agrees with `tiny_qwen3`: the same weights, disturbed."""

    def disturb(model):
        generator = torch.Generator().manual_seed(1)
        for parameter in model.parameters():
            parameter.data *= 1 + 0.08 * torch.randn(parameter.shape, generator=generator)

    return str(checkpoints.write(tmp_path_factory.mktemp("cousin"), "qwen3", edit=disturb))


def run(engine, requests):
    """The merged outputs, and the sizes of the runs that each step gave its rows."""
    merged, runs = {}, []
    for request in requests:
        engine.submit(request)
    while not engine.idle:
        outputs = engine.step()
        runs.append(
            {len(output.tokens) for output in outputs if output.id in merged and not output.finish_reason}
        )
        for output in outputs:
            merged[output.id].extend(output) if output.id in merged else merged.update({output.id: output})
    assert engine.status().cache.pages_used == 0
    return [merged[request.id] for request in requests], runs


def assert_same(outputs, expected):
    for got, want in zip(outputs, expected, strict=True):
        assert (got.tokens, got.finish_reason) == (want.tokens, want.finish_reason)
        assert [entry.token for entry in got.logprobs] == [entry.token for entry in want.logprobs]
        values = [entry.logprob for entry in want.prompt_logprobs + want.logprobs]
        assert [e.logprob for e in got.prompt_logprobs + got.logprobs] == pytest.approx(values, abs=1e-3)


@pytest.mark.flag("ARC_PER_SEQ_ADVANCE", "on", "off")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("per_sequence", [True, False])
def test_rows_advance_on_their_own_unless_the_control_arm_holds_them_back(
    tiny_qwen3, cousin, device, per_sequence
):
    requests = requests_for(prompts_of((1, 33, 130)), 60)
    flags = {"ARC_PER_SEQ_ADVANCE": str(per_sequence)}
    engine = engine_for(tiny_qwen3, flags, device=device, draft=cousin, mtp_depth=3, **EXACT)
    outputs, runs = run(engine, requests)
    assert_same(outputs, engine_for(tiny_qwen3).generate(requests))
    counters = engine.status().counters
    assert 0 < counters.accepted_tokens < counters.draft_tokens == 3 * counters.decoded_sequences
    assert any(len(sizes) > 1 for sizes in runs) == (counters.per_seq_steps > 0) == per_sequence
    assert (counters.graph_steps > 0) == (device == "cuda")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("drafter", ["model", "ngram"])
def test_sampling_penalties_stops_chunks_hits_and_preemption_together(tiny_qwen3, cousin, device, drafter):
    few = dict.fromkeys(range(2, 8), 6.0)  # repetitive text, for prompt lookup; 2 ends a sequence
    samplings = [
        Sampling(temperature=0.8, top_p=0.9, seed=1),
        Sampling(temperature=0.5, seed=2, logit_bias=few, frequency_penalty=0.1, repetition_penalty=1.1),
        Sampling(logit_bias=few, presence_penalty=0.5),
    ]
    requests = [
        Request(
            id=str(i),
            prompt=[9] * 17 + prompt,
            max_tokens=50 + i,
            min_tokens=20,
            logprobs=2,
            sampling=samplings[i % 3],
        )
        for i, prompt in enumerate(prompts_of(range(1, 30, 4)))
    ]
    requests[0] = replace(requests[0], score_from=1)
    options = {"pa_block_size": 8, "pa_context_len": 200, "max_step_tokens": 29} | EXACT
    engine = engine_for(
        tiny_qwen3, device=device, draft=cousin if drafter == "model" else drafter, mtp_depth=2, **options
    )
    expected = engine_for(tiny_qwen3).generate(requests)
    assert {output.finish_reason for output in expected} == {"stop", "length"}
    assert_same(engine.generate(requests), expected)
    counters = engine.status().counters
    assert (
        min(counters.accepted_tokens, counters.preemptions, counters.prefix_hit_tokens, counters.mixed_steps)
        > 0
    )


def test_a_run_is_cut_at_its_stop_or_its_limit(tiny_qwen3):
    [prompt] = prompts_of([9])
    [plain] = engine_for(tiny_qwen3).generate(requests_for([prompt], 9))
    engine = engine_for(tiny_qwen3, draft=str(tiny_qwen3), mtp_depth=4, max_seq_len=14)
    for fields, count, reason in [
        ({"max_tokens": 4, "stop_token_ids": (plain.tokens[2],)}, 3, "stop"),
        ({"max_tokens": 2, "stop_token_ids": (plain.tokens[2],)}, 2, "length"),
        ({"max_tokens": 9}, 5, "length"),
    ]:
        before = engine.status().counters
        [output] = engine.generate(requests_for([prompt], **fields))
        assert (output.tokens, len(output.logprobs), output.finish_reason) == (
            plain.tokens[:count],
            count,
            reason,
        )
        after = engine.status().counters
        assert after.generated_tokens - before.generated_tokens == count
        assert after.accepted_tokens - before.accepted_tokens == 4


def decoded_distributions(engine, requests, monkeypatch):
    """The outputs, and the distributions [tokens, vocab] from which all but their first tokens came."""
    seen, add_draws = {request.id: [] for request in requests}, Readback.add_draws

    def spy(self, drawing, tokens, logits):
        for request, token, row in zip(drawing, tokens.tolist(), logits.float().cpu(), strict=True):
            seen[request.id] += [row] * (token >= 0)
        add_draws(self, drawing, tokens, logits)

    with monkeypatch.context() as patch:
        patch.setattr(Readback, "add_draws", spy)
        outputs = engine.generate(requests)
    return outputs, torch.stack([row for o in outputs for row in seen[o.id][1 : len(o.tokens)]]).log_softmax(
        -1
    )


def forced_distributions(engine, requests, outputs):
    pairs = zip(requests, outputs, strict=True)
    return torch.cat([distributions(engine, [r.prompt + o.tokens], len(r.prompt) + 1) for r, o in pairs])


@pytest.mark.parametrize("device", DEVICES)
def test_a_packed_cache_holds_no_trace_of_rejected_drafts(tiny_qwen3, cousin, device, monkeypatch):
    options = {"device": device, "pa_cache_type": "turboquant", "pa_block_size": 32}
    engine = engine_for(
        tiny_qwen3, draft=cousin, mtp_depth=3, dtype="float16" if device == "cuda" else "auto", **options
    )
    requests = requests_for(prompts_of((3, 70, 100)), 150, sampling=Sampling(temperature=0.7, seed=0))
    outputs, drafted = decoded_distributions(engine, requests, monkeypatch)
    counters = engine.status().counters
    assert 0.2 < counters.accepted_tokens / counters.draft_tokens < 0.9
    plain = engine_for(tiny_qwen3, dtype=engine.config.dtype, **options)
    assert kl(forced_distributions(plain, requests, outputs), drafted) < AGREE
    assert kl(forced_distributions(engine_for(tiny_qwen3), requests, outputs), drafted) > AGREE


PASSAGE = (
    "The harbour master keeps three ledgers: one for ships that have arrived, one for ships that have left, "
    "and one for ships that were expected and never came. Each evening she copies the day's entries onto a "
    "card, which a boy carries up the hill to the lighthouse. The keeper there reads it, signs it and sends "
    "it back with a note on the weather. In forty years the two have never met, and neither has missed a day."
)


@pytest.mark.parametrize(
    ("model", "draft", "task"),
    [
        (
            "HuggingFaceTB/SmolLM2-360M-Instruct",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "Write a story about this.",
        ),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", "ngram", "Copy this text exactly."),
    ],
    ids=["model", "ngram"],
)
def test_real_weights(model, draft, task, monkeypatch):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": f"{task}\n\n{PASSAGE[:size]}"}] for size in (148, 262, 999)]
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats
    ]
    requests = requests_for(prompts, 24)
    plain = engine_for(model, pa_context_len=1024)

    def sibling(**options):
        return Engine(resolve(replace(plain.config.options, **options), {}), plain.model)

    engine = sibling(draft=draft, mtp_depth=3)
    outputs, runs = run(engine, requests)
    assert_same(outputs, plain.generate(requests))
    counters = engine.status().counters
    assert 0 < counters.accepted_tokens < counters.draft_tokens
    assert any(len(sizes) > 1 for sizes in runs)

    packed = {"pa_cache_type": "turboquant", "pa_block_size": 32}
    outputs, drafted = decoded_distributions(
        sibling(draft=draft, mtp_depth=3, **packed), requests, monkeypatch
    )
    gap = kl(forced_distributions(sibling(**packed), requests, outputs), drafted)
    print(f"{draft}: {counters.accepted_tokens} of {counters.draft_tokens} drafts kept; packed, KL {gap:.1e}")
    assert gap < AGREE


def test_the_sampled_distribution_is_the_models_and_a_wrong_rule_is_noticed(
    tiny_qwen3, tiny_llama, monkeypatch
):
    """The second token is the first that can be a draft; here an unrelated model drafts among four tokens."""
    [prompt], allowed, count = prompts_of([6]), [10, 11, 12, 13], 600

    def chances(tokens):
        with torch.no_grad():
            return oracle(str(tiny_qwen3))(torch.tensor([tokens])).logits[0, -1, allowed].softmax(0)

    expected = {
        (first, second): count * p * q
        for first, p in zip(allowed, chances(prompt).tolist(), strict=True)
        for second, q in zip(allowed, chances([*prompt, first]).tolist(), strict=True)
    }

    def chi_square(agrees=torch.eq):
        engine = engine_for(tiny_qwen3, draft=str(tiny_llama), mtp_depth=1, max_seqs=64, pa_block_size=8)
        engine.runner.verifier.agrees = agrees
        head = engine.runner.verifier.drafter.network.logits
        monkeypatch.setattr(engine.runner.verifier.drafter.network, "logits", lambda h: head(h) + favoured)
        samplings = [
            Sampling(temperature=1, seed=i, logit_bias=dict.fromkeys(allowed, 50)) for i in range(count)
        ]
        requests = [Request(id=str(s.seed), prompt=prompt, max_tokens=2, sampling=s) for s in samplings]
        seen = Counter(tuple(output.tokens) for output in engine.generate(requests))
        assert engine.status().counters.accepted_tokens > 0
        return sum((seen[pair] - n) ** 2 / n for pair, n in expected.items())

    favoured = torch.zeros(512).index_fill(0, torch.tensor(allowed), 50)
    limit = 15 + 4 * math.sqrt(2 * 15)  # four deviations above the mean, for 15 degrees of freedom
    assert chi_square() < limit
    assert chi_square(agrees=torch.le) > limit


def test_an_adaptive_depth_may_drop_to_zero_and_return(tiny_qwen3, cousin):
    engine = engine_for(tiny_qwen3, draft=cousin, pa_block_size=8)
    assert [len(seconds) for seconds in engine.scheduler.depth.step_seconds.values()] == [4, 4, 4]
    depths = iter([3, 1, 0, 2] * 500)
    engine.scheduler.depth.choose = lambda *_: next(depths)
    requests = requests_for(prompts_of(), 30, sampling=Sampling(temperature=0.5, seed=4))
    assert_same(engine.generate(requests), engine_for(tiny_qwen3).generate(requests))
    counters = engine.status().counters
    assert 0 < counters.per_seq_steps < counters.decode_steps


def test_simulated_acceptance_is_drawn_per_sequence_at_its_rate(tiny_qwen3, tiny_llama):
    torch.manual_seed(0)
    engine = engine_for(tiny_qwen3, draft=str(tiny_llama), mtp_depth=3, simulated_acceptance=0.7)
    _, runs = run(engine, requests_for(prompts_of(), 100))
    status = engine.status()
    assert status.simulated_acceptance == 0.7
    assert status.counters.accepted_tokens / status.counters.decoded_sequences == pytest.approx(
        1.533, rel=0.15
    )
    assert any(len(sizes) > 2 for sizes in runs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mtp_depth": 2}, "no MTP block"),
        ({"draft": "ngram", "mtp_depth": 17}, "the most is 16"),
        ({"draft": "ngram", "max_step_tokens": 3}, "a token and its drafts"),
        ({"draft": "other"}, "another vocabulary"),
        ({"simulated_acceptance": 0.5}, "needs drafts"),
    ],
)
def test_refusals(tiny_qwen3, tmp_path, monkeypatch, options, message):
    checkpoints.write(tmp_path / "other", "llama", vocab_size=256)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        engine_for(tiny_qwen3, **options)
