"""What every family must do. Subclass `Conformance` as `Test...`, and give it a `checkpoint` fixture.

Each test also asserts, by a counter, that the mechanism that it is named after really ran.
"""

from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch
from msgspec.structs import replace

from arc.cache.stores import CACHE_TYPES
from arc.engine.engine import Engine
from arc.engine.status import Counters
from arc.eval.repeatability import RepeatabilityTask
from arc.testing import block_drafter
from arc.testing.adapters import PROJECTIONS, lora_option, write_adapters
from arc.testing.block_drafts import draft_errors, record_drafts
from arc.testing.harness import (
    LENGTHS,
    config_for,
    distributions,
    engine_for,
    held_bytes,
    kl,
    oracle_logprobs,
    prompts_of,
    requests_for,
    rerouted_share,
    worst_error,
)
from arc.testing.host_tier import assert_host_tier_changes_nothing
from arc.types.errors import ArcError
from arc.types.request import Sampling

SAME = 1e-3  # in float32 with the unquantised cache, no logprob is further than this from transformers'
AGREE = 2e-3  # in 16 bits or under a quantised type, two modes agree when their KL is below this
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
LONG_PROMPTS = prompts_of((215, 170))  # beyond TurboQuant's exact window
# A twin's inputs are not rounded, and on a GPU those of FP8 weights would be.
UNROUNDED: dict[str, Any] = {"pa_cache_type": "auto", "fp8_activations": "off"}

Run = Callable[..., Counters]


class Parity:
    """However a batch is scheduled, each sequence gets the logprobs that transformers gives it alone."""

    page_size: ClassVar[int] = 8  # small, so that short prompts span many pages
    lengths: ClassVar[tuple[int, ...]] = LENGTHS  # the longest must exceed any window

    @pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
    def device(self, request: pytest.FixtureRequest) -> str:
        return request.param

    @pytest.fixture
    def twin(self, checkpoint: Path) -> Path:
        """What transformers loads. Override it for a quantised checkpoint, with the dequantised one."""
        return checkpoint

    @pytest.fixture
    def run(self, checkpoint: Path, twin: Path, device: str) -> Run:
        """Runs unequal prompts at once, checks them, and returns the counters."""

        def run(
            repeats: int = 1,
            lengths: Iterable[int] = self.lengths,
            fields: Any = None,
            replays: bool = False,
            **options: Any,
        ) -> Counters:
            options.setdefault("pa_block_size", self.page_size)
            engine = engine_for(checkpoint, device=device, dtype="float32", **UNROUNDED, **options)
            requests = requests_for(prompts_of(lengths), **fields or {})
            for _ in range(repeats):
                assert worst_error(twin, requests, engine.generate(requests)) < SAME
            status = engine.status()
            assert status.cache.pages_used == 0
            assert (status.counters.graph_steps > 0) == (device == "cuda")
            if replays:
                assert bool(status.counters.graph_chunks) == (device == "cuda")
            return status.counters

        return run

    def test_ragged_batch(self, run: Run) -> None:
        counters = run(max_step_tokens=sum(self.lengths), fields={"score_from": 1})
        assert counters.decoded_sequences == len(self.lengths) * counters.decode_steps > 0
        assert counters.partial_chunks == counters.prefix_hit_tokens == counters.preemptions == 0

    def test_small_chunks_mixed_with_decoding(self, run: Run) -> None:
        counters = run(max_step_tokens=37, fields={"score_from": 1})
        assert counters.partial_chunks > 8
        assert counters.mixed_steps > 8

    def test_lone_chunks_which_a_gpu_replays(self, run: Run) -> None:
        assert run(lengths=self.lengths[-1:], max_step_tokens=64, replays=True).partial_chunks

    def test_prefix_hits(self, run: Run) -> None:
        size = self.page_size
        assert run(repeats=2).prefix_hit_tokens == sum((n - 1) // size * size for n in self.lengths) > 0

    @pytest.mark.parametrize("prefix_cache_n", [None, 0])
    def test_preemption(self, run: Run, prefix_cache_n: int | None) -> None:
        """The prompts fit together, but each grows past a page's end."""
        size = self.page_size
        counters = run(
            lengths=range(size - 6, size + 2),
            fields={"max_tokens": 30},
            pa_context_len=9 * size + 88,
            prefix_cache_n=prefix_cache_n,
        )
        assert counters.preemptions > 0
        assert counters.generated_tokens == 8 * 30


class Conformance(Parity):
    cache_types: ClassVar[tuple[str, ...]] = tuple(CACHE_TYPES)  # the others must be refused
    can_draft: ClassVar[bool] = True  # if not, `--draft` must refuse it
    adapter_targets: ClassVar[str] = PROJECTIONS  # transformers' names for the modules that take adapters

    @pytest.fixture
    def exact(self, twin: Path) -> torch.Tensor:
        return torch.cat([oracle_logprobs(str(twin), tuple(prompt)) for prompt in LONG_PROMPTS])

    def test_speculation_by_prompt_lookup(self, run: Run) -> None:
        """Only two tokens can be drawn, so lookups are often right and often wrong."""
        sampling = Sampling(temperature=5, seed=0, logit_bias={5: 100, 6: 100})
        counters = run(draft="ngram", mtp_depth=3, fields={"max_tokens": 30, "sampling": sampling})
        assert 0 < counters.accepted_tokens < counters.draft_tokens

    def test_speculation_as_its_own_draft_model(self, run: Run, checkpoint: Path) -> None:
        with nullcontext() if self.can_draft else pytest.raises(ArcError, match="draft model"):
            counters = run(draft=str(checkpoint), mtp_depth=3)
            assert counters.accepted_tokens > 0.5 * counters.draft_tokens > 0

    def test_speculation_by_a_block_drafter(self, checkpoint: Path, twin: Path, tmp_path: Path) -> None:
        """Through prefix hits and preemption, the drafter is given the states of transformers' layers."""
        size, plain = self.page_size, engine_for(checkpoint)
        residual = plain.config.spec.residual
        taps: dict[str, Any] = {"target_layer_ids": [0, residual.tappable - 1]} if residual else {}
        drafter = block_drafter.write(
            tmp_path / "drafter", checkpoint, vocab_size=plain.limits.vocab_size, **taps
        )
        options: dict[str, Any] = {"draft": str(drafter), "mtp_depth": 4, "pa_block_size": size}
        if not (residual and getattr(plain.model, "can_be_tapped", False)):
            with pytest.raises(ArcError, match="no single residual stream"):
                engine_for(checkpoint, **options)
            pytest.skip("block drafters are refused")
        new_tokens = max(size, 64)
        [shared] = prompts_of([new_tokens + 9])
        engine = engine_for(checkpoint, pa_context_len=len(shared) + new_tokens + size, **options)
        blocks = record_drafts(engine)
        # So hot that a random drafter, which draws with the same noise, is often right. With one seed the
        # two advance alike, and so need their last pages at the same time.
        requests = requests_for([shared] * 2, new_tokens, sampling=Sampling(temperature=15, seed=0))
        assert worst_error(twin, requests, engine.generate(requests)) < SAME
        counters = engine.status().counters
        assert counters.prefix_hit_tokens and counters.preemptions, counters
        assert 0 < counters.accepted_tokens < counters.draft_tokens
        assert max(draft_errors(twin, drafter, blocks[:2] + blocks[-2:])) < 10 * SAME

    def test_adapters(self, checkpoint: Path, twin: Path, device: str, tmp_path: Path) -> None:
        """They match peft, alone and beside each other and the base, and share no page."""
        pytest.importorskip("peft")
        adapters = write_adapters(tmp_path, twin, self.adapter_targets)
        options: dict[str, Any] = {"device": device, "dtype": "float32", **UNROUNDED}
        options |= {"pa_block_size": self.page_size, "max_step_tokens": 100, "lora": lora_option(adapters)}
        engine = engine_for(checkpoint, draft="ngram", mtp_depth=1, **options)
        plain = requests_for(prompts_of([max(self.page_size, 64) + 5]) * 3, 6)
        requests = [replace(each, adapter=name) for each, name in zip(plain, [*adapters, ""], strict=True)]
        alone = [engine.generate([request])[0] for request in requests]
        mixed = engine.generate(requests)
        assert not any(output.cached_tokens for output in alone) and all(o.cached_tokens for o in mixed)
        assert worst_error(twin, requests * 2, alone + mixed, adapters) < SAME
        for request, output in zip(requests, mixed[:2], strict=False):
            assert worst_error(twin, [request], [output]) > 10 * SAME, "the adapter changes nothing"

    def test_host_tier(self, checkpoint: Path, device: str) -> None:
        """Hits in host memory, and swapped-out answers, are as on an engine with room for all."""
        cache_type = "turboquant" if "turboquant" in self.cache_types else "auto"
        dtype = "bfloat16" if device == "cuda" else "float32"
        assert_host_tier_changes_nothing(checkpoint, device=device, dtype=dtype, pa_cache_type=cache_type)

    def test_two_ranks(self, checkpoint: Path, twin: Path) -> None:
        """On the CPU: a ragged batch in small chunks, with drafts, and then again from the prefix cache."""
        options: dict[str, Any] = {"pa_block_size": self.page_size, "max_step_tokens": 150}
        options |= {"draft": "ngram", "mtp_depth": 2}
        alone = engine_for(checkpoint, **options)
        if not alone.config.family.parallel:
            with pytest.raises(ArcError, match="--tp"):
                engine_for(checkpoint, tp=2, **options)
            return
        requests = requests_for(prompts_of(self.lengths), 8)
        expected = alone.generate(requests)
        with closing(engine_for(checkpoint, tp=2, **options)) as engine:
            for _ in range(2):
                outputs = engine.generate(requests)
                assert worst_error(twin, requests, outputs) < SAME
                assert [output.tokens for output in outputs] == [output.tokens for output in expected]
            counters = engine.status().counters
        assert (
            counters.parallel_steps == counters.steps and counters.prefix_hit_tokens and counters.mixed_steps
        )
        assert held_bytes(engine.model) < held_bytes(alone.model)

    @pytest.mark.parametrize("cache_type", [name for name in CACHE_TYPES if name != "auto"])
    def test_cache_type(self, checkpoint: Path, exact: torch.Tensor, device: str, cache_type: str) -> None:
        """It loses something but not much, and the same in a chunked batch as alone on the plain path."""

        def engine(flags: dict[str, str], **options: Any) -> Engine:
            return engine_for(
                checkpoint, flags, device=device, dtype="float32", pa_cache_type=cache_type, **options
            )

        if cache_type not in self.cache_types:
            with pytest.raises(ArcError, match=cache_type):
                engine({})
            return
        together = engine({}, max_step_tokens=50)
        batched = distributions(together, LONG_PROMPTS, 1)
        alone = distributions(
            engine({"ARC_CUDA_GRAPHS": "0", "ARC_OVERLAP": "0"}, max_seqs=1), LONG_PROMPTS, 1
        )
        assert (together.status().counters.graph_chunks > 0) == (device == "cuda")
        assert kl(alone, batched) < AGREE
        assert 1e-7 < kl(exact, batched) < 0.25

    @pytest.mark.parametrize("cache_type", ["auto", "turboquant"])
    def test_an_answer_is_the_same_however_it_is_run(
        self, checkpoint: Path, device: str, cache_type: str
    ) -> None:
        """In other batches and chunks, after a hit, preempted, with drafts. On a GPU, bit for bit."""
        if cache_type not in self.cache_types:
            pytest.skip(f"{cache_type} is refused")
        dtype = "bfloat16" if device == "cuda" else "float32"
        config = config_for(checkpoint, device=device, dtype=dtype, pa_cache_type=cache_type, max_seqs=40)
        # It takes answers of several pages to bring on preemption. On the CPU, `test_preemption` has those.
        new_tokens = 3 * config.page_size if device == "cuda" else 12
        task = RepeatabilityTask(config, text=None, window_tokens=300, prompts=6, max_tokens=new_tokens)
        for each in task.measure(config):
            assert each.count or (device, each.counter) == ("cpu", "preemptions"), (
                f"nothing was run {each.way}"
            )
            if device == "cuda":
                assert not each.differing, each
            assert each.largest_gap < (SAME if cache_type == "auto" else 0.05), each

    @pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
    @pytest.mark.parametrize("as_decoding", [True, False])
    def test_16_bits_lose_no_more_on_the_gpu(
        self, checkpoint: Path, exact: torch.Tensor, device: str, as_decoding: bool
    ) -> None:
        """Most products reach their kernels only in 16 bits. The CPU shows what the rounding alone costs."""
        engines = (
            engine_for(checkpoint, device=name, dtype="bfloat16", **UNROUNDED) for name in ("cpu", device)
        )
        cpu, gpu = (
            kl(exact, distributions(engine, LONG_PROMPTS, 1, as_decoding), rerouted_share(engine))
            for engine in engines
        )
        assert 0 < gpu < max(AGREE, 2 * cpu)
