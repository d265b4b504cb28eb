"""An engine without a model, on a clock of its own, in which each fault can be provoked."""

from dataclasses import dataclass, field

from arc.bench.driver.measure import measure
from arc.bench.driver.target import EngineTarget
from arc.config.resolve import resolve
from arc.engine.status import CacheStatus, Counters, Status
from arc.plugins.discovery import all_flags
from arc.types.request import Limits, Output, Request
from flags import PER_SEQ_ADVANCE, RAGGED_ADMISSION

PAGE = 16


class Clock:
    def __init__(self):
        self.now = 1.0

    def __call__(self):
        self.now += 1e-9
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@dataclass
class Sequence:
    request: Request
    tokens: list[int] = field(default_factory=list)

    @property
    def length(self):
        return len(self.request.prompt) + len(self.tokens)


class FakeEngine:
    """Prefills one request a step, at 0.1 ms a token. A decode step takes `step_seconds`."""

    step_seconds = 0.01
    revision = "abc123"
    accepted = 0  # drafts per sequence and step

    def __init__(self, config, clock):
        self.config, self.clock = config, clock
        self.limits = Limits(vocab_size=512, max_seq_len=config.max_seq_len, eos_token_ids=())
        self.counters = Counters()
        self.waiting, self.running, self.seen = [], [], []

    @property
    def idle(self):
        return not (self.waiting or self.running)

    def submit(self, request):
        self.limits.check(request)
        self.seen.append(request)
        self.waiting.append(Sequence(request))

    def cancel(self, request_id):
        for queue in (self.waiting, self.running):
            queue[:] = [each for each in queue if each.request.id != request_id]

    def count(self, **amounts):
        for name, amount in amounts.items():
            self.counters[name] = self.counters.get(name, 0) + amount

    def token(self, sequence):
        return (sequence.request.prompt[0] + len(sequence.tokens)) % 512

    def step(self):
        self.count(steps=1)
        if self.waiting and len(self.running) < self.config.max_seqs:
            self.running.append(sequence := self.waiting.pop(0))
            self.count(prompt_tokens=sequence.length, prefill_tokens=sequence.length)
            self.clock.sleep(1e-4 * sequence.length)
            return [self.emit(sequence, 1)]
        ragged = self.config.flags[RAGGED_ADMISSION]
        batch = [each for each in self.running if ragged or each.length == self.running[0].length]
        self.count(
            decode_steps=1,
            offered_sequences=len(self.running),
            decoded_sequences=len(batch),
            length_buckets=1 if ragged else len({len(each.request.prompt) for each in self.running}),
            context_tokens=sum(each.length for each in batch),
            draft_tokens=2 * self.accepted * len(batch),
            accepted_tokens=self.accepted * len(batch),
            turboquant_steps=int(self.config.cache_type.packed),
            **self.mechanisms(),
        )
        self.running = [each for each in self.running if each not in batch] + batch
        self.clock.sleep(self.step_seconds)
        return [self.emit(sequence, 1 + self.accepted) for sequence in batch]

    def mechanisms(self):
        idle = () if self.accepted else (PER_SEQ_ADVANCE,)
        return {flag.counter: 1 for flag in all_flags() if self.config.flags[flag] and flag not in idle}

    def emit(self, sequence, count):
        before = len(sequence.tokens)
        while len(sequence.tokens) < min(before + count, sequence.request.max_tokens):
            sequence.tokens.append(self.token(sequence))
        self.count(generated_tokens=len(sequence.tokens) - before)
        done = len(sequence.tokens) == sequence.request.max_tokens
        if done:
            self.running.remove(sequence)
        reason = "length" if done else None
        return Output(id=sequence.request.id, tokens=sequence.tokens[before:], finish_reason=reason)

    def pages_used(self):
        return sum(-(-each.length // PAGE) for each in self.running)

    def status(self):
        return Status(
            revision=self.revision,
            model=self.config.options.model_id,
            dummy_weights=self.config.options.dummy_weights,
            device=self.config.gpu.name if self.config.gpu else "cpu",
            dtype=self.config.dtype,
            max_seqs=self.config.max_seqs,
            weight_bytes_per_step=15_000_000_000,
            flags=self.config.flags.states,
            unused_flags=self.config.unused_flags,
            cache=CacheStatus(
                type=self.config.cache_type.name,
                paged=self.config.paged,
                page_size=PAGE,
                pages_total=4096,
                pages_used=self.pages_used(),
                tokens=4096 * PAGE,
                bytes=4096 * PAGE * 1000,
                bytes_per_token=1000.0,
                page_bytes_per_token=1000.0,
                bf16_bytes_per_token=4000,
            ),
            counters=Counters(self.counters),
            running=len(self.running),
            waiting=len(self.waiting),
            idle=self.idle,
        )


class FakeSessions:
    """Takes the place of `open_session`. `kinds` gives an arm another class of engine."""

    def __init__(self, clock):
        self.clock, self.kinds = clock, {}
        self.engines = []  # each with its arm's name, in the order of their starts
        self.alive, self.measured = set(), []

    def __call__(self, arm, plan):
        return FakeSession(self, arm)

    @property
    def starts(self):
        return [name for name, _ in self.engines]


class FakeSession:
    def __init__(self, owner, arm):
        self.owner, self.arm = owner, arm

    def start(self):
        kind = self.owner.kinds.get(self.arm.name, FakeEngine)
        self.target = EngineTarget(kind(resolve(self.arm.options, self.arm.environ), self.owner.clock))
        self.owner.engines.append((self.arm.name, self.target.engine))
        self.owner.alive.add(self)
        return self.target.status()

    def measure(self, task, heartbeat):
        self.owner.measured.append(self.arm.name)
        return measure(self.target, task, heartbeat)

    def close(self):
        self.owner.alive.discard(self)
