"""The real scheduler over a fake device, whose pages hold fingerprints of the tokens that led to them."""

import random
from collections import Counter, deque
from dataclasses import replace

import pytest

from arc.scheduler.depth import Depth
from arc.scheduler.group import CacheGroup
from arc.scheduler.host_tier import HostTier, TieredPool
from arc.scheduler.pages import ContiguousPool, PagePool
from arc.scheduler.policy import Policy
from arc.scheduler.queue import WaitingQueue
from arc.scheduler.scheduler import Scheduler
from arc.scheduler.snapshots import Snapshots
from arc.types.request import Limits, Logprob, Request
from arc.types.step import StepResult

PAGE = 4
LIMITS = Limits(vocab_size=20, max_seq_len=48, eos_token_ids=(0,), adapters={c: c for c in "abc"})


def fingerprint(request, tokens):
    return hash((len(request.cache_salt), *request.adapter.encode(), *tokens))


def answer(request):
    tokens = list(request.prompt)
    while len(tokens) < min(len(request.prompt) + request.max_tokens, LIMITS.max_seq_len):
        tokens.append(fingerprint(request, tokens) % LIMITS.vocab_size)
        if tokens[-1] == 0:
            break
    return tokens[len(request.prompt) :]


class Device:
    """Runs a step as the runner does: from its own tables, never from the scheduler's."""

    def __init__(self, groups, policy=None, rng=None):
        self.groups, self.rng, self.prefill_ends = groups, rng, {}
        self.lookback, self.lookahead = (policy.lookback, policy.lookahead) if policy else (0, 0)
        self.tables, self.slots, self.tokens, self.lengths = {}, {}, {}, {}
        self.adapters, self.adapter_slots = {0: ""}, {}  # by slot, and by row
        self.snapshots = {}  # by slot: the fingerprint of the tokens in it
        self.states = {}  # by row: the fingerprint of the tokens that it was fed

    def cells(self, row, positions, number):
        """The (group, page, offset) of each position; the first token also lives in the head page."""
        head = self.groups[number].head_pages
        cells = {(number, self.tables[number, row, head + p // PAGE], p % PAGE): p for p in positions}
        return cells | ({(number, self.tables[number, row, 0], 0): 0} if head and 0 in positions else {})

    def run(self, step):
        self.adapters.update(step.adapter_loads)
        for _, row, tokens, cached, prefill_end, slot in step.admissions:
            self.prefill_ends[row], self.adapter_slots[row] = prefill_end, slot
            self.tokens[row], self.lengths[row] = list(tokens), cached
            self.states[row] = None  # a hit's comes from its pages, and a swap's from the host
        requests = {each.row: each.request for each in (*step.admissions, *step.segments)}
        for row, position, slot in step.restores:
            expected = fingerprint(requests[row], self.tokens[row][:position])
            assert position == self.lengths[row] and self.snapshots[slot] == expected, "a wrong snapshot"
        assert len({each.slot for each in step.saves}) == len(step.saves), "a snapshot has two writers"
        for row, position, slot in step.saves:
            [chunk] = [each for each in step.segments if each.row == row and each.kind == "prefill"]
            assert chunk.start < position <= chunk.end
            self.snapshots[slot] = fingerprint(requests[row], self.tokens[row][:position])
        for group, row, column, page in step.page_writes:
            self.tables[group, row, column] = page
        self.stored_next = Counter(copy[:2] for copy in step.transfer.stores) if step.transfer else Counter()
        result, self.writers, self.readers = StepResult({}, {}, {}), {}, []
        for request, row, least, size, samples, scored, kind in step.segments:
            assert self.adapters[self.adapter_slots[row]] == request.adapter, "a row has another's adapter"
            decodes = kind == "decode"
            assert (
                (least + size <= self.prefill_ends[row])
                if kind == "prefill"
                else least >= self.prefill_ends[row]
            )
            start, tokens, drafts = self.lengths[row], self.tokens[row], step.drafts * decodes
            assert start == least or (decodes and start > least)
            assert samples == (start + size - drafts == len(tokens))
            if self.states[row] is None:
                assert kind == "prefill" or start in (0, self.prefill_ends[row]), "a row lost its state"
            else:
                assert self.states[row] == fingerprint(request, tokens[:start]), "a row has another's state"
            if self.lookback:  # the drafter's own entries, which depend on a later token
                first, end = (max(0, start - self.lookback), start) if decodes else (start, start + size)
                self.touch("drafter", request, row, tokens, range(first, end), self.lookahead, again=decodes)
            accepted = self.rng.randint(0, drafts) if drafts else 0
            for _ in range(samples + accepted):
                tokens.append(fingerprint(request, tokens) % LIMITS.vocab_size)
            fed = tokens[: start + size - drafts + accepted] + [-1] * (drafts - accepted)
            self.touch("model", request, row, fed, range(start, start + size), 0)
            self.lengths[row] = start + size - drafts + accepted
            self.states[row] = fingerprint(request, tokens[: self.lengths[row]])
            result.prompt_logprobs[request.id] = [Logprob(tokens[p + 1], p + 1, []) for p in scored]
            result.tokens[request.id] = tokens[self.lengths[row] - accepted :]
        for cell, row, expected in self.readers:
            assert self.slots.get(cell) == expected, "a page holds another sequence's token"
            assert self.writers.get(cell[1:3], row) == row, (
                "a page is read in the step that another row writes it"
            )
        return result

    def entry(self, request, row, tokens, position, lead):
        """It also depends on where prefill's arithmetic ended, if that was before it."""
        return fingerprint(request, tokens[: position + 1 + lead]), min(position + 1, self.prefill_ends[row])

    def touch(self, stream, request, row, tokens, positions, lead, again=False):
        """Writes these positions and reads their context. Feeding one `again` may rewrite an indexed page."""
        for number, group in enumerate(self.groups):
            for cell, position in self.cells(row, positions, number).items():
                entry = self.entry(request, row, [*tokens, -2], position, lead)
                if not (again and self.slots.get((stream, *cell)) == entry):
                    assert self.writers.setdefault(cell[:2], row) == row, "a page has two writers"
                    holders = group.pool.references[cell[1]] - self.stored_next[cell[:2]]
                    assert holders == 1, "a shared or free page is written"
                self.slots[(stream, *cell)] = entry
            oldest = max(0, positions.start - group.window + 1) if group.window else 0
            for cell, position in self.cells(row, range(oldest, positions.start), number).items():
                self.readers.append(((stream, *cell), row, self.entry(request, row, tokens, position, lead)))


class Bus:
    """Runs transfers in order, each some time after its step. A page holds nothing until it has arrived."""

    def __init__(self, device, host, rng):
        self.device, self.host, self.rng = device, host, rng
        self.queue, self.memory = deque(), {}

    def launch(self, transfer):
        self.queue.append(transfer)
        for kind, page, _ in transfer.loads:
            self.write(kind, page, None)

    def advance(self):
        while self.queue and self.rng.random() < 0.4:
            transfer = self.queue.popleft()
            for kind, page, slot in transfer.stores:
                self.memory[kind, slot] = self.read(kind, page)
            for kind, page, slot in transfer.loads:
                self.write(kind, page, self.memory[kind, slot])
            self.host.finish(transfer.number)

    def cells(self, kind, page):
        return [(stream, kind, page, offset) for stream in ("model", "drafter") for offset in range(PAGE)]

    def read(self, kind, page):
        device, groups = self.device, len(self.device.groups)
        if kind < groups:
            return [device.slots.get(cell) for cell in self.cells(kind, page)]
        return device.snapshots[page] if kind == groups else (device.states[page],)

    def write(self, kind, page, content):
        device, groups = self.device, len(self.device.groups)
        if kind < groups:
            device.slots.update(zip(self.cells(kind, page), content or [None] * 2 * PAGE, strict=True))
        elif kind == groups:
            device.snapshots[page] = content
        else:
            [device.states[page]] = content or ["not here"]

    def held(self, kind, end):
        """The references that transfers hold: to pages if `end` is 1, and to slots if it is 2."""
        transfers = [*self.queue, self.host.planned]
        return Counter(
            copy[end] for each in transfers for copy in each.stores + each.loads if copy.kind == kind
        )


def check_references(scheduler, bus):
    """Every page, snapshot, row and slot is held by exactly those that should hold it."""
    running, swaps = scheduler.running, [s.swap for s in scheduler.sequences.values() if s.swap]
    pools = [group.pool for group in scheduler.groups]
    holders = [
        [page for s in running for page in s.block_tables[n].pages.values()] for n in range(len(pools))
    ]
    swapped = [[slot for s in swaps for slot in s.block_tables[n].pages.values()] for n in range(len(pools))]
    pools += [scheduler.snapshots.pool if scheduler.snapshots else PagePool(0), scheduler._rows]
    holders += [[s.snapshot for s in running if s.snapshot is not None], [s.row for s in running]]
    swapped += [[], [s.row for s in swaps]]
    for kind, pool in enumerate(pools):
        accounts = [(pool, Counter(holders[kind]))]
        if isinstance(pool, TieredPool):
            accounts[0][1].update(bus.held(kind, 1))
            accounts.append((pool.slots, Counter(swapped[kind]) + bus.held(kind, 2)))
        for each, held in accounts:
            assert each.references == [held[page] for page in range(each.total)], "a page leaked"
            assert set(each.free) == set(range(each.total)) - set(held)
            assert each.blank == len(set(each.free) - set(each.keys))


class Waits:
    """Bounds how long a request waits: for admission, and then for its cohort."""

    def __init__(self, scheduler):
        self.scheduler, self.overtaken, self.held = scheduler, Counter(), Counter()

    def check(self, step):
        scheduler = self.scheduler
        sequences = list(scheduler.sequences.values())
        rows = Counter(sequence.parent for sequence in scheduler.running)
        admitted = {sequence.request.id for sequence in scheduler.running}
        for sequence in (s for s in sequences if s.request.id in admitted and not self.held[s, "admitted"]):
            self.held[sequence, "admitted"] = 1
            for other in (s for s in sequences if s.cached_tokens is None and not rows[s.parent]):
                assert rows[sequence.parent] == 1, "a parent got a second row while another had none"
                first = next(s for s in sequences if s.parent == sequence.parent)
                self.overtaken[other] += first.arrived > other.arrived
                assert self.overtaken[other] <= 8, "later requests keep going first"
        prefilling = step and (step.counts["prefill_tokens"] or step.admissions)
        prefilling = prefilling or any(sequence.awaited for sequence in scheduler.running)
        for sequence in scheduler.running:
            if sequence.decoding and scheduler._cohorts.holds(sequence.request) and not prefilling:
                self.held[sequence] += 1
                assert self.held[sequence] <= 1, "a cohort holds a row idle"


def simulate(seed, scheduler_type=Scheduler, tiered=False):
    rng = random.Random(seed)
    eager, head = rng.random() < 0.15 and not tiered, rng.randint(0, 1)
    pool = ContiguousPool if eager else PagePool
    windows = rng.choice([[None], [None], [None, 6], [9]])
    drafts, lookahead = rng.choice([0, 0, 3]), rng.randint(0, 1)
    groups = [CacheGroup(pool(head + rng.randint(12 + drafts, 24)), PAGE, window, head) for window in windows]
    recurrent = seed % 3 == 0
    policy = Policy(
        max_seqs=rng.randint(1, 8),
        step_tokens=rng.choice([1 + max(drafts, recurrent), 5, 16, 100]),
        mixed_tokens=rng.choice([None, None, 3]),
        scratch_tokens=rng.choice([48, 200]),
        prefix_cache=not eager and rng.random() < 0.8,
        resume_multiple=1 + head * (2 * PAGE - 1),
        chunk_multiple=1 + recurrent,
        score_span=rng.choice([None, None if recurrent else PAGE]),
        lookback=drafts and (drafts + 1) * rng.randint(lookahead, 1),
        lookahead=drafts and lookahead,
        ragged=rng.random() < 0.8,
        eager=eager,
        adapter_slots=1 + seed % 8 // 4,
    )
    depth = Depth(drafts)
    if drafts and rng.random() < 0.5:
        depth.choose = lambda *_: rng.choice([0, *[1, 2, 3] * 5])
    saved = PagePool((1 + seed % 5) * (recurrent and policy.prefix_cache))
    host = None
    if tiered:
        totals = [*(group.pool.total for group in groups), saved.total, policy.max_seqs]
        host = HostTier(totals, [round(total * rng.choice([0.6, 3, 3])) for total in totals])
        groups = [replace(group, pool=pool) for group, pool in zip(groups, host.groups, strict=True)]
        saved = host.pools[-2]
    snapshots = Snapshots(saved) if saved.total else None
    scheduler = scheduler_type(policy, LIMITS, groups, depth, snapshots, host)
    device = Device(groups, policy, rng)
    bus = Bus(device, host, rng)
    stems = [[rng.randint(1, 19) for _ in range(47)] for _ in range(3)]
    arrivals = deque(
        Request(
            id=str(i),
            prompt=[*rng.choice(stems)[: rng.randint(1, rng.choice([8, 46]))], rng.randint(1, 2)],
            max_tokens=rng.randint(1, 40),
            cache_salt=rng.choice(["", "", "", "salt"]),
            score_from=rng.choice([None, None, None, 1, 9]),
            score_as_decoding=rng.random() < 0.5,
            cohort=rng.choice([None, None, None, f"c{i // 8}"]),
            adapter=rng.choice(["", "a", "b", "c"]) if seed % 4 == 1 else "",
            parent=rng.choice(["", f"p{i // 8}"]),
        )
        for i in range(24)
    )
    requests, received, finished, cancelled = {}, {}, set(), set()
    in_flight, overlap, counts, quiet = deque(), rng.randint(0, 1), Counter(), 0
    waits = Waits(scheduler)
    while arrivals or not scheduler.idle or in_flight:
        bus.advance()
        while arrivals and rng.random() < 0.4:
            request = arrivals.popleft()
            requests[request.id] = request
            scheduler.add(request)
        arriving = [sequence.request.id for sequence in scheduler.running if sequence.awaited]
        if scheduler.sequences and rng.random() < (0.1 if arriving else 0.02):
            cancelled.add(victim := rng.choice(arriving or list(scheduler.sequences)))
            counts["cancelled_in_a_copy"] += bool(arriving)
            assert scheduler.remove(victim)
        if step := scheduler.schedule():
            assert sum(segment.size for segment in step.segments) <= policy.step_tokens
            assert sum(s.start + s.size for s in step.segments if s.kind != "decode") <= policy.scratch_tokens
            assert not any(s.start % policy.chunk_multiple for s in step.segments if s.kind == "prefill")
            hits = [each.row for each in step.admissions if each.cached and snapshots]
            swapped = (
                {copy.page for copy in step.transfer.loads if copy.kind > len(groups)}
                if step.transfer
                else ()
            )
            assert [row for row in hits if row not in swapped] == [each.row for each in step.restores]
            step.counts["restores"] += len(hits)
            in_flight.append((step, device.run(step)))
            if step.transfer:
                bus.launch(step.transfer)
        waits.check(step)
        quiet = quiet + 1 if scheduler.sequences else 0
        while len(in_flight) > (overlap if step else 0):
            done, result = in_flight.popleft()
            outputs = scheduler.record(done, result)
            counts += done.counts
            for output in outputs:
                request, quiet = requests[output.id], 0
                assert output.id not in finished | cancelled
                if output.id not in received:
                    scored = range(request.score_from or len(request.prompt), len(request.prompt))
                    assert output.prompt_logprobs == [Logprob(request.prompt[p], p, []) for p in scored]
                received.setdefault(output.id, []).extend(output.tokens)
                finished |= {output.id} if output.finish_reason else set()
        assert quiet < (6 if tiered else 2) * LIMITS.max_seq_len, "every request starves"
        check_references(scheduler, bus)
        for sequence in scheduler.running if eager else ():
            pages = list(sequence.block_tables[0].pages.values())
            assert pages == list(
                range(pages[0], pages[0] + groups[0].columns(sequence.limit + depth.overshoot))
            )

    assert finished | cancelled == set(requests)
    for request_id, tokens in received.items():
        expected = answer(requests[request_id])
        assert tokens == (expected if request_id in finished else expected[: len(tokens)])
    assert not (eager and counts["preemptions"])
    return counts + Counter(cancellations=len(cancelled))


def test_no_page_or_token_is_lost_and_every_request_ends():
    counts = sum((simulate(seed) for seed in range(300)), Counter())
    for mechanism in (
        "preemptions",
        "cancellations",
        "prefix_hit_tokens",
        "partial_chunks",
        "mixed_steps",
        "accepted_tokens",
        "restores",
        "lora_loads",
    ):
        assert counts[mechanism] > 100


def test_with_a_host_tier_no_page_is_lost_or_leaked_or_read_before_it_has_arrived():
    counts = sum((simulate(seed, tiered=True) for seed in range(120)), Counter())
    for mechanism in ("host_hit_tokens", "host_stored_tokens", "swaps", "cancelled_in_a_copy", "restores"):
        assert counts[mechanism] > 50, mechanism
    assert counts["preemptions"] > counts["swaps"]  # some found no room


@pytest.mark.parametrize("fault", ["reads at once", "frees at once"])
def test_the_simulation_notices_a_copy_that_is_not_waited_for(monkeypatch, fault):
    if fault == "reads at once":
        monkeypatch.setattr(TieredPool, "arrival", PagePool.arrival)
    else:
        attach = HostTier.attach
        monkeypatch.setattr(HostTier, "attach", lambda self, step: (attach(self, step), self.finish(10**9)))
        monkeypatch.setattr(f"{__name__}.check_references", lambda *_: None)
    with pytest.raises(AssertionError, match=r"another|snapshot|free page"):
        for seed in range(100):
            simulate(seed, tiered=True)


def test_the_simulation_notices_an_unfair_queue_and_an_idle_cohort(monkeypatch):
    def oldest(queue, running):
        return (queue.preempted or [min((q[0] for q in queue._by_parent.values()), key=lambda s: s.arrived)])[
            0
        ]

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="second row"):
        patch.setattr(WaitingQueue, "first", oldest)
        for seed in range(100):
            simulate(seed)
    with pytest.raises(AssertionError, match="holds a row idle"):
        monkeypatch.setattr(Scheduler, "_release_stuck_cohorts", lambda self: None)
        for seed in range(100):
            simulate(seed)


def test_choices_that_wait_share_one_copy_of_their_prompt():
    scheduler = Scheduler(
        Policy(max_seqs=1, step_tokens=9, scratch_tokens=48), LIMITS, [CacheGroup(PagePool(20), PAGE)]
    )
    device, prompt = Device(scheduler.groups), [3, 4]
    for number in range(3):
        scheduler.add(Request(id=str(number), prompt=prompt, max_tokens=3, parent="p"))
    step = scheduler.schedule()
    scheduler.record(step, device.run(step))
    assert [s.tokens is prompt for s in scheduler.sequences.values()] == [False, True, True] and prompt == [
        3,
        4,
    ]


def test_the_simulation_notices_a_page_that_is_indexed_too_soon():
    class Hasty(Scheduler):
        def _advance(self, sequence):
            super()._advance(sequence)
            if sequence.row >= 0:
                self._prefixes.publish(sequence)

    with pytest.raises(AssertionError, match=r"page"):
        for seed in range(100):
            simulate(seed, Hasty)


@pytest.mark.parametrize("ragged", [True, False])
def test_an_endless_stream_of_short_requests_starves_no_long_one(ragged):
    groups = [CacheGroup(PagePool(12), PAGE)]
    scheduler = Scheduler(Policy(max_seqs=4, step_tokens=8, scratch_tokens=48, ragged=ragged), LIMITS, groups)
    device = Device(groups)
    for number in range(200):
        long = number == 10
        scheduler.add(
            Request(id=str(number), prompt=[3] * (40 if long else 2), max_tokens=8, ignore_eos=True)
        )
        step = scheduler.schedule()
        if any(o.id == "10" and o.finish_reason for o in scheduler.record(step, device.run(step))):
            assert scheduler.waiting
            return
    pytest.fail("the long request never ended")


def test_a_busy_adapter_starves_no_other():
    groups = [CacheGroup(PagePool(40), PAGE)]
    policy = Policy(max_seqs=4, step_tokens=8, scratch_tokens=48, adapter_slots=1)
    scheduler, device, ended = Scheduler(policy, LIMITS, groups), Device(groups), []
    for number in range(40):
        adapter = "b" if number == 5 else "a"
        scheduler.add(Request(id=str(number), prompt=[3], max_tokens=3, ignore_eos=True, adapter=adapter))
        step = scheduler.schedule()
        ended += [output.id for output in scheduler.record(step, device.run(step)) if output.finish_reason]
    assert ended[:8] == [str(number) for number in range(8)]


@pytest.mark.parametrize(("ragged", "together"), [(True, 6), (False, 2)])
def test_a_cohort_starts_decoding_together_and_lengths_take_turns_only_in_the_control_arm(ragged, together):
    groups = [CacheGroup(PagePool(60), PAGE)]
    scheduler = Scheduler(
        Policy(max_seqs=6, step_tokens=16, scratch_tokens=99, ragged=ragged), LIMITS, groups
    )
    device, decoded = Device(groups), []
    for i in range(6):
        scheduler.add(
            Request(id=str(i), prompt=[i + 1] * (2 + i % 3 * 10), max_tokens=6, ignore_eos=True, cohort="a")
        )
    while step := scheduler.schedule():
        scheduler.record(step, device.run(step))
        assert not step.counts["mixed_steps"]
        decoded += [step.counts["decoded_sequences"]] * step.counts["decode_steps"]
    assert decoded == [together] * (30 // together)


@pytest.mark.parametrize(
    ("mixed_tokens", "padded_to", "paused", "sizes"),
    [
        (None, 1, (), [30, 10]),
        *((12, 1, ids, [12, 12, 12, 4]) for ids in ((), ["first"])),
        (16, 4, (), [15, 15, 10]),  # with the generated token, a step then needs no padding
    ],
)
def test_prompts_take_smaller_chunks_only_while_others_decode(mixed_tokens, padded_to, paused, sizes):
    groups = [CacheGroup(PagePool(40), PAGE)]
    policy = Policy(
        max_seqs=2, step_tokens=31, mixed_tokens=mixed_tokens, padded_to=padded_to, scratch_tokens=99
    )
    scheduler, device, chunks = Scheduler(policy, LIMITS, groups), Device(groups), []
    scheduler.add(Request(id="first", prompt=[1] * 25, max_tokens=20, ignore_eos=True))
    while step := scheduler.schedule():
        scheduler.record(step, device.run(step))
        if not chunks:
            scheduler.add(Request(id="second", prompt=[2] * 40, max_tokens=1))
            scheduler.paused.update(paused)
        chunks += [segment.size for segment in step.segments if segment.kind == "prefill"]
    assert chunks == [25, *sizes]


def test_a_request_whose_last_token_is_in_flight_shortens_no_chunk():
    groups = [CacheGroup(PagePool(40), PAGE)]
    scheduler = Scheduler(
        Policy(max_seqs=2, step_tokens=20, mixed_tokens=5, scratch_tokens=99), LIMITS, groups
    )
    for i in range(2):
        scheduler.add(Request(id=str(i), prompt=[i] * 20, max_tokens=1))
    assert [scheduler.schedule().counts["prefill_tokens"] for _ in range(2)] == [20, 20]


def test_a_cohort_needs_only_its_windows_and_one_chunk():
    groups = [CacheGroup(PagePool(4 * 3 + 8), PAGE, window=PAGE)]
    policy = Policy(max_seqs=4, step_tokens=8 * PAGE, scratch_tokens=200)
    scheduler, device, decoded = Scheduler(policy, LIMITS, groups), Device(groups), set()
    for i in range(4):
        scheduler.add(Request(id=str(i), prompt=[i] * 8 * PAGE, max_tokens=3, ignore_eos=True, cohort="all"))
    while step := scheduler.schedule():
        scheduler.record(step, device.run(step))
        decoded.add(step.counts["decoded_sequences"])
    assert decoded == {0, 4}


def test_a_paused_request_holds_up_none_behind_it():
    groups = [CacheGroup(PagePool(20), PAGE)]
    scheduler, device = (
        Scheduler(Policy(max_seqs=2, step_tokens=9, scratch_tokens=48), LIMITS, groups),
        Device(groups),
    )

    def finished():
        outputs = []
        while step := scheduler.schedule():
            outputs += scheduler.record(step, device.run(step))
        return [output.id for output in outputs if output.finish_reason]

    for name in ("slow", "quick"):
        scheduler.add(Request(id=name, prompt=[3, 4], max_tokens=3))
    scheduler.paused.add("slow")
    assert finished() == ["quick"]
    scheduler.paused.clear()
    assert finished() == ["slow"]
