"""The step loop: schedule, launch, record."""

import gc
import random
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext

import torch
from msgspec.structs import replace

from arc.config.resolve import EngineConfig
from arc.distributed.world import World
from arc.engine.grammar import Grammars
from arc.engine.orders import Brief, Order
from arc.engine.startup import start
from arc.engine.status import Counters, Status
from arc.models.causal_lm import CausalLM
from arc.plugins.discovery import all_flags
from arc.runner.readback import Readback
from arc.system.logs import logs_json
from arc.system.messages import encode
from arc.system.revision import revision
from arc.system.signals import noting_interrupts
from arc.types.errors import ArcError
from arc.types.request import Output, Request
from arc.types.step import Step
from flags import OVERLAP, PER_SEQ_ADVANCE


class Engine:
    """Takes and gives token ids. It is not thread-safe: one thread submits, cancels and steps."""

    def __init__(self, config: EngineConfig, model: CausalLM | None = None) -> None:
        """Loads the model, unless another engine's is given, and is ready when it returns."""
        self.config = config
        self._world = None
        if config.ranks.joined:
            brief = encode(Brief(revision(), config, logs_json()))
            self._world = World.lead(config.launch, config.ranks.count, config.device, brief)
        self._explaining_loss = self._world.explaining_loss if self._world else nullcontext
        try:
            with self._explaining_loss():
                self.runner, self.scheduler, self._cache_status = start(config, model, self._world)
        except BaseException:
            if self._world:
                self._world.abandon()
            raise
        self.model, self.limits = self.runner.model, self.scheduler.limits
        self._grammars = Grammars(config.checkpoint, self.limits)
        self._overlap = config.flags[OVERLAP]
        self._in_flight: tuple[Step, Readback] | None = None
        self._launching = False  # stays set if a launch is interrupted
        self._counts = Counter({flag.counter: 0 for flag in all_flags()})
        self._seeds = random.Random(config.options.seed)
        self._every_step = Counter(
            steps=1,
            turboquant_steps=int(config.cache_type.packed),
            eager_turboquant_steps=int(config.cache_type.packed and not config.paged),
            parallel_steps=int(config.ranks.joined),
        )

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and self._in_flight is None

    def submit(self, request: Request) -> None:
        if request.sampling.seed is None:
            request = replace(request, sampling=replace(request.sampling, seed=self._seeds.getrandbits(63)))
        self.scheduler.add(request)
        if request.grammar is not None:
            self.scheduler.paused.add(request.id)
            self._grammars.start(request.id, request.grammar)

    def cancel(self, request_id: str) -> None:
        self._counts["cancellations"] += self.scheduler.remove(request_id)
        self._grammars.forget(request_id)

    def step(self) -> list[Output]:
        """Launches the next step, then reads the one before it, so the device never waits for the host."""
        if not self._world:
            return self._step()
        if self._launching:
            raise ArcError("a step failed midway, which has left the ranks out of step")
        with noting_interrupts(then_raise=True):
            return self._step()

    def _step(self) -> list[Output]:
        failures = self._collect_masks()
        if self.scheduler.host and self.runner.host:
            self.scheduler.host.finish(self.runner.host.poll())
        step = self.scheduler.schedule()
        launched = (step, self._launch(step)) if step else None
        if self._overlap:
            launched, self._in_flight = self._in_flight, launched
        return failures + (self._record(*launched) if launched else [])

    def generate(
        self, requests: Iterable[Request], on_output: Callable[[Output], None] | None = None
    ) -> list[Output]:
        """Runs an otherwise idle engine until these requests end; one merged output for each."""
        merged = {}
        for request in requests:
            self.submit(request)
            merged[request.id] = Output(id=request.id)
        while not self.idle:
            for output in self.step():
                merged[output.id].extend(output)
                if on_output:
                    on_output(output)
        return list(merged.values())

    def status(self) -> Status:
        config, groups = self.config, self.scheduler.groups
        host = self.scheduler.host
        used = sum(group.pool.total - len(group.pool.free) for group in groups)
        return Status(
            revision=revision(),
            model=config.options.model_id,
            dummy_weights=config.options.dummy_weights,
            simulated_acceptance=config.options.simulated_acceptance if config.drafting else None,
            device=config.gpu.name if config.gpu else "cpu",
            dtype=config.dtype,
            max_seqs=config.max_seqs,
            tp=config.ranks.count,
            expert_bits=config.expert_bits,
            quantize=config.quantize,
            fp8_activations=config.fp8_activations,
            routing=config.spec.routing,
            weight_bytes_per_step=config.spec.weight_bytes_per_step(config.budget.settings.itemsize),
            flags=list(config.flags.states),
            unused_flags=config.unused_flags,
            cache=replace(
                self._cache_status, pages_used=used, host_pages_used=host.slots_used if host else 0
            ),
            counters=Counters(self._counts),
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            idle=self.idle,
        )

    def close(self) -> None:
        """Frees the cache and the graphs, and ends any other ranks. The model stays, for another engine."""
        self._grammars.close()
        if self._world and self._launching:  # the ranks are out of step, and any wait might never end
            self._world.abandon()
            return
        if self._in_flight:
            self._in_flight[1].wait()
        if self.runner.host:
            self.runner.host.close()
        self.runner.passes.graphs = None  # a traceback may still hold the runner
        del self.runner
        if self.config.gpu:
            gc.unfreeze()
            gc.collect()
            torch.cuda.empty_cache()
        if self._world:
            with self._explaining_loss():
                self._world.broadcast(None, Order)
            self._world.disband()

    def _launch(self, step: Step) -> Readback:
        masks = self._grammars.masks
        self._launching = True
        with self._explaining_loss():
            if self._world:
                self._world.broadcast(Order.of(step), Order)
            readback = self.runner.launch(step, masks)
        self._launching = False
        if step.segments:
            step.counts.update(self._every_step, overlapped_steps=int(self._in_flight is not None))
            step.counts.update(self.model.counts(step))
        if step.counts["draft_tokens"] and self.config.flags[PER_SEQ_ADVANCE]:
            step.counts["per_seq_steps"] += 1
        for segment in step.segments:
            if masks and segment.samples and masks.pop(segment.request.id, None) is not None:
                self.scheduler.paused.add(segment.request.id)
        return readback

    def _record(self, step: Step, readback: Readback) -> list[Output]:
        result = readback.wait()
        outputs = self.scheduler.record(step, result)
        step.counts["expert_reads"] += result.expert_reads
        self._counts.update(step.counts, generated_tokens=sum(len(output.tokens) for output in outputs))
        for output in outputs:
            if output.finish_reason:
                self._grammars.forget(output.id)
            elif output.id in self.scheduler.paused:
                self._grammars.advance(output.id, output.tokens[0])
        return outputs

    def _collect_masks(self) -> list[Output]:
        failures = []
        only_paused = self._in_flight is None and len(self.scheduler.paused) == len(self.scheduler.sequences)
        for request_id, error in self._grammars.finished(only_paused):
            self.scheduler.paused.discard(request_id)
            if error is not None:
                self.scheduler.remove(request_id)
                self._grammars.forget(request_id)
                failures.append(Output(id=request_id, finish_reason="error", error=error))
        return failures
