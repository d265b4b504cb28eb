"""Rates over a span of steps, from two readings of the engine's counters."""

from msgspec import Struct

from arc.engine.status import Counters


class Telemetry(Struct, frozen=True, kw_only=True):
    """Means over the decode steps of a span. Each is None where the span holds nothing to average."""

    offered_per_step: float | None  # sequences ready to decode
    running_bucket_size: float | None  # sequences really in a step
    buckets_per_step: float | None
    tok_per_step: float | None  # per sequence: 1 without speculation
    drafts_per_step: float | None  # per sequence: the mean depth
    acceptance: float | None  # the share of drafts that were kept
    per_seq_steps: int


def summarise(span: Counters) -> Telemetry:
    """Averages a span: `Counters.since` an earlier reading, or one reading for the engine's whole life."""
    return Telemetry(
        offered_per_step=_mean(span.offered_sequences, span.decode_steps),
        running_bucket_size=_mean(span.decoded_sequences, span.decode_steps),
        buckets_per_step=_mean(span.length_buckets, span.decode_steps),
        # Not from `generated_tokens`, which also counts the token that each prefill yields.
        tok_per_step=_mean(span.decoded_sequences + span.accepted_tokens, span.decoded_sequences),
        drafts_per_step=_mean(span.draft_tokens, span.decoded_sequences),
        acceptance=_mean(span.accepted_tokens, span.draft_tokens),
        per_seq_steps=span.per_seq_steps,
    )


def log_lines(span: Counters) -> list[str]:
    """The `SCHED[agg]` and `MTP[agg]` lines for a span, or none if nothing decoded in it."""
    if not span.decode_steps:
        return []
    rates = summarise(span)
    return [
        f"SCHED[agg] steps={span.decode_steps} offered_per_step={_show(rates.offered_per_step)} "
        f"running_bucket_size={_show(rates.running_bucket_size)} "
        f"buckets_per_step={_show(rates.buckets_per_step)}",
        f"MTP[agg] steps={span.decode_steps} tok_per_step={_show(rates.tok_per_step)} "
        f"per_seq_steps={rates.per_seq_steps} acceptance={_show(rates.acceptance)} "
        f"depth={_show(rates.drafts_per_step)}",
    ]


def _mean(total: int, count: int) -> float | None:
    return total / count if count else None


def _show(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"
