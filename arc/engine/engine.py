"""The step loop: schedule, launch, record."""

import gc
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext

import torch
from msgspec.structs import replace

from arc.config.resolve import EngineConfig
from arc.distributed.world import World
from arc.engine.constraints import Constraints
from arc.engine.grammar import Grammars
from arc.engine.orders import Brief, Order
from arc.engine.startup import start
from arc.engine.status import Counters, Status, first_status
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
                self.runner, self.scheduler, cache = start(config, model, self._world)
        except BaseException:
            if self._world:
                self._world.abandon()
            raise
        self.model, self.limits = self.runner.model, self.scheduler.limits
        self._at_start = first_status(config, cache)
        self.grammars = Grammars(config.checkpoint, self.limits)
        self._constraints = Constraints(self.grammars, self.scheduler)
        self._overlap = config.flags[OVERLAP]
        self._in_flight: deque[tuple[Step, Readback]] = deque()  # oldest first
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
        return self.scheduler.idle and not self._in_flight

    def submit(self, request: Request) -> None:
        if request.sampling.seed is None:
            request = replace(request, sampling=replace(request.sampling, seed=self._seeds.getrandbits(63)))
        self.scheduler.add(request)
        self._constraints.start(request)

    def cancel(self, request_id: str) -> None:
        self._counts["cancellations"] += self.scheduler.remove(request_id)
        self._constraints.forget(request_id)

    def step(self) -> list[Output]:
        """Launches the next step, then reads the one before it, so the device never waits for the host."""
        if not self._world:
            return self._step()
        if self._launching:
            raise ArcError("a step failed midway, which has left the ranks out of step")
        with noting_interrupts(then_raise=True):
            return self._step()

    def _step(self) -> list[Output]:
        only_paused = not self._in_flight and len(self.scheduler.paused) == len(self.scheduler.sequences)
        outputs = self._constraints.collect(only_paused)
        if late := self._constraints.draw_late(self.limits):
            self._in_flight.append(late)
        if self.scheduler.host and self.runner.host:
            self.scheduler.host.finish(self.runner.host.poll())
        if step := self.scheduler.schedule():
            outputs += self._launch(step)
        return outputs + self._record(leave=1 if step and self._overlap else 0)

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
        """The engine's present state. A server asks after every step, so only what changes is computed."""
        host = self.scheduler.host
        used = sum(group.pool.total - len(group.pool.free) for group in self.scheduler.groups)
        cache = replace(self._at_start.cache, pages_used=used, host_pages_used=host.slots_used if host else 0)
        return replace(
            self._at_start,
            cache=cache,
            counters=Counters(self._counts),
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            idle=self.idle,
        )

    def close(self) -> None:
        """Frees the cache and the graphs, and ends any other ranks. The model stays, for another engine."""
        self.grammars.close()
        if self._world and self._launching:  # the ranks are out of step, and any wait might never end
            self._world.abandon()
            return
        for _, readback in self._in_flight:
            readback.wait()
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

    def _launch(self, step: Step) -> list[Output]:
        """Puts a step in flight. If it needs masks, it reads the earlier steps midway, for their outputs."""
        outputs, overlaps = [], self._overlap and bool(self._in_flight)
        step.token_writes = self._constraints.take_writes()
        self._launching = True
        with self._explaining_loss():
            if self._world:
                self._world.broadcast(Order.of(step), Order)
            if any(segment.needs_mask for segment in step.segments):
                fed = self.runner.feed(step)
                outputs = self._record(leave=0)
                masks, failures = self._constraints.masks(fed, self.runner.passes)
                readback = self.runner.draw(fed, masks)
                outputs += failures
            else:
                readback = self.runner.launch(step, {})
        self._launching = False
        self._in_flight.append((step, readback))
        if step.segments:
            step.counts.update(self._every_step, overlapped_steps=int(overlaps))
            step.counts.update(self.model.counts(step))
        if step.counts["draft_tokens"] and self.config.flags[PER_SEQ_ADVANCE]:
            step.counts["per_seq_steps"] += 1
        return outputs

    def _record(self, leave: int) -> list[Output]:
        """Reads the steps in flight, but for the newest `leave`."""
        outputs = []
        while len(self._in_flight) > leave:
            step, readback = self._in_flight.popleft()
            result = readback.wait()
            gained = self.scheduler.record(step, result)
            step.counts["expert_reads"] += result.expert_reads
            self._counts.update(step.counts, generated_tokens=sum(len(output.tokens) for output in gained))
            self._constraints.record(gained)
            outputs += gained
        return outputs
