"""One cell, from an idle engine to a verdict and its figures."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import structs

from arc.bench.cells import Measurement
from arc.bench.driver import guards
from arc.bench.driver.load import LoadGenerator
from arc.bench.driver.target import Target
from arc.bench.record import Percentiles, Result
from arc.config.options import DTYPE_BYTES
from arc.engine.status import Counters, Status
from arc.engine.telemetry import summarise


def empty_result(task: Measurement) -> Result:
    return Result(arm=task.arm, **structs.asdict(task.cell))


def measure(target: Target, task: Measurement, heartbeat: Callable[[], None] = lambda: None) -> Result:
    """Runs one task on the target, and returns its figures, or the reason why it is VOID."""
    load = LoadGenerator(target, task, heartbeat)
    result = empty_result(task)
    try:
        before = load.drain()
        try:
            load.run()
        finally:
            target.cancel_all()
            result = _with_evidence(result, load, before) if before else result
        after = load.drain()
        if before is None or after is None:
            return structs.replace(
                _with_figures(result, load), unchecked=guards.UNCHECKED, tokens_digest=None
            )
        window = load.end_counters.since(load.start_counters)
        guards.check_accounts(
            task.cell,
            after.counters.since(before.counters),
            prompt_tokens_sent=sum(len(flight.request.prompt) for flight in load.flights[: load.sent]),
            tokens_received=sum(len(flight.tokens) for flight in load.flights),
        )
        guards.check_load(task.cell, window)
        guards.check_engagement(after, window)
        guards.check_adapters(task.adapters, window)
        guards.check_host_tier(task.cell, after, window)
    except guards.Void as void:
        return void.applied_to(result)
    return _with_traffic(_with_figures(result, load), after, window)


def _with_evidence(result: Result, load: LoadGenerator, status: Status) -> Result:
    # A cell that ended early has no closing reading, and so no window.
    closed = load.end_counters.steps >= load.start_counters.steps
    window = load.end_counters.since(load.start_counters) if closed else Counters()
    return structs.replace(
        result,
        **structs.asdict(summarise(window)),
        peak_pages=load.peak_pages,
        engaged=guards.engaged(status, window),
        counters={name: count for name, count in window.items() if count},
    )


def _with_figures(result: Result, load: LoadGenerator) -> Result:
    """Adds what a client can see."""
    flights = [flight for flight in load.flights if flight.tokens]
    seconds = load.end - load.start
    times = [np.array(flight.times) for flight in flights]
    tokens = sum(int(((each > load.start) & (each <= load.end)).sum()) for each in times)
    # Tokens that arrive together make one gap, as they do for a reader.
    gaps = np.concatenate(
        [np.diff(np.unique(each[(each >= load.start) & (each <= load.end)])) for each in times]
    )
    figures: dict[str, Any] = {
        "tok_s": tokens / seconds,
        "seconds": seconds,
        "ms_per_step": _median_step_ms(result, load, gaps, tokens),
        "ttft_ms": _percentiles(np.array([flight.times[0] - flight.sent for flight in flights])),
        "itl_ms": _percentiles(gaps),
        "client_cpu_share": None if load.target.in_process else load.client_cpu_share,
    }
    if result.mode == "decode":
        prompt_tokens = sum(len(flight.request.prompt) for flight in flights)
        figures |= {
            "prefill_tok_s": prompt_tokens / (max(each[0] for each in times) - flights[0].sent).item(),
            "peak_tokens": prompt_tokens + sum(int((each <= load.end).sum()) for each in times),
        }
    else:
        finished = sum(flight.finished and load.start < flight.times[-1] <= load.end for flight in flights)
        figures["requests_per_s"] = finished / seconds
    complete = all(flight.finished for flight in load.flights)
    return structs.replace(
        result, **figures, tokens_digest=digest([flight.tokens for flight in flights]) if complete else None
    )


def _with_traffic(result: Result, status: Status, window: Counters) -> Result:
    """Adds what a decode step read from memory, by the engine's counters."""
    if result.mode != "decode":
        return result
    context = window.context_tokens / window.decode_steps
    figures: dict[str, Any] = {
        "bytes_per_step": status.weight_bytes_per_step + context * status.cache.page_bytes_per_token
    }
    states = window.decoded_sequences / window.decode_steps * status.cache.state_bytes
    figures["bytes_per_step"] += 2 * states  # each is read, and written
    if (routing := status.routing) and (steps := window.decode_steps - window.mixed_steps):
        distinct = window.expert_reads / steps / routing.layers
        fed = (window.decoded_sequences + window.draft_tokens) / window.decode_steps
        figures |= {"experts_per_layer": distinct, "uniform_experts_per_layer": routing.uniform(fed)}
        figures["bytes_per_step"] += routing.surplus_bytes(distinct, DTYPE_BYTES[status.dtype])
    return structs.replace(result, **figures)


def _median_step_ms(result: Result, load: LoadGenerator, gaps: np.ndarray, tokens: int) -> float | None:
    if load.target.in_process:
        # A step is stamped just after its tokens, so its middle tells which side of an edge it is on.
        seconds = np.array(load.step_seconds)
        middles = np.array(load.step_ends) - seconds / 2
        timed = seconds[(middles > load.start) & (middles < load.end)]
        return 1000 * float(np.median(timed)) if len(timed) else None
    if not (len(gaps) and result.tok_per_step and result.buckets_per_step):
        return None
    # A client sees no steps. One of its gaps spans several if chunks were merged or buckets took turns.
    chunks = len(gaps) + result.batch if result.mode == "decode" else tokens / result.tok_per_step
    steps_per_gap = max(1.0, tokens / chunks / result.tok_per_step) * result.buckets_per_step
    return 1000 * float(np.median(gaps)) / steps_per_gap


def _percentiles(seconds: np.ndarray) -> Percentiles | None:
    return Percentiles(*np.percentile(1000 * seconds, (50, 90, 99)).tolist()) if len(seconds) else None


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
