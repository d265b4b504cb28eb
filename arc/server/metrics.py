"""Prometheus series, under the names that dashboards and routers written for vLLM read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from arc.engine.status import Status
from arc.frontend.choice import Choice
from arc.server.http.memory import RequestMemory
from arc.system import logs

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [step * 10.0**power for power in range(7) for step in (1, 2, 5)]


@dataclass(slots=True)
class Timing:
    """When one sequence arrived and got its tokens, on the monotonic clock."""

    arrived: float
    first_token: float = 0.0
    last_token: float = 0.0
    tokens: int = 0


class Metrics(Collector):
    def __init__(self, model: str, status: Callable[[], Status], memory: RequestMemory) -> None:
        self._memory = memory
        self._model = model
        self._status = status
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            buckets = [round(bound, 6) for bound in (_SECONDS if name.endswith("seconds") else _TOKENS)]
            family = Histogram(f"vllm:{name}", meaning, ["model_name"], registry=registry, buckets=buckets)
            return family.labels(model)

        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._between_tokens = histogram("inter_token_latency_seconds", "Between a sequence's outputs.")
        self._per_token = histogram("request_time_per_output_token_seconds", "Decode time per later token.")
        self._end_to_end = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queued = histogram("request_queue_time_seconds", "Waiting in the engine's queue.")
        self._prefill = histogram("request_prefill_time_seconds", "Time to the first token, less the queue.")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._prompt_tokens = histogram("request_prompt_tokens", "Prompt length of finished sequences.")
        self._generated = histogram("request_generation_tokens", "Answer length of finished sequences.")
        self._finished = Counter(
            "vllm:request_success",
            "Finished sequences.",
            ["model_name", "finished_reason"],
            registry=registry,
        )
        for reason in ("stop", "length"):
            self._finished.labels(model, reason)
        self.responses = Counter(
            "arc:http_responses", "By status; 499 is a client that left.", ["status"], registry=registry
        )

    def observe(self, timing: Timing, choice: Choice, now: float) -> None:
        if timing.first_token:
            self._between_tokens.observe(now - timing.last_token)
        else:
            timing.first_token = now
            self._first_token.observe(now - timing.arrived)
            self._queued.observe(choice.queued_seconds)
            self._prefill.observe(max(now - timing.arrived - choice.queued_seconds, 0))
        timing.last_token, timing.tokens = now, choice.generated
        if choice.finish_reason:
            self._finished.labels(self._model, "length" if choice.finish_reason == "length" else "stop").inc()
            self._end_to_end.observe(now - timing.arrived)
            self._decode.observe(now - timing.first_token)
            self._prompt_tokens.observe(len(choice.request.prompt))
            self._generated.observe(choice.generated)
            if choice.generated > 1:
                self._per_token.observe((now - timing.first_token) / (choice.generated - 1))

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        cache, counters = status.cache, status.counters
        usage = cache.pages_used / cache.pages_total
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Sequences being served.", status.running),
            (gauge, "num_requests_waiting", "Sequences in the queue.", status.waiting),
            (gauge, "kv_cache_usage_perc", "Share of pages in use.", usage),
            (gauge, "gpu_cache_usage_perc", "The same, by its old name.", usage),
            (counter, "prompt_tokens", "Prompt tokens admitted.", counters.prompt_tokens),
            (counter, "generation_tokens", "Tokens generated.", counters.generated_tokens),
            (counter, "num_preemptions", "Sequences sent back to the queue.", counters.preemptions),
            (counter, "prefix_cache_queries", "Tokens looked up.", counters.prefix_query_tokens),
            (counter, "prefix_cache_hits", "Tokens found.", counters.prefix_hit_tokens),
        ):
            family = kind(f"vllm:{name}", meaning, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family
        labels = {
            "model_name": self._model,
            "block_size": str(cache.page_size),
            "num_gpu_blocks": str(cache.pages_total),
            "cache_dtype": cache.type,
        }
        info = gauge("vllm:cache_config_info", "The cache's shape, in labels.", labels=list(labels))
        info.add_metric(list(labels.values()), 1)
        yield info
        yield counter(
            "arc:nonfinite_logits", "Sequences ended by NaN or infinity.", counters.nonfinite_logits
        )
        yield counter("arc:host_hit_tokens", "Tokens that only the host tier had.", counters.host_hit_tokens)
        yield counter(
            "arc:host_stored_tokens", "Tokens copied to the host tier.", counters.host_stored_tokens
        )
        yield counter("arc:lora_loads", "Adapters copied to the device.", counters.lora_loads)
        yield counter("arc:swaps", "Preempted sequences that the host tier kept.", counters.swaps)
        host_usage = cache.host_pages_used / max(1, cache.host_pages_total)
        yield gauge("arc:host_cache_usage_perc", "Share of the host tier that holds pages.", host_usage)
        yield counter("arc:log_lines_dropped", "Lines that stderr did not take.", logs.output.dropped_lines)
        yield gauge("arc:request_memory_bytes", "Claimed from --request-memory-mb.", self._memory.used)

    def render(self) -> bytes:
        return generate_latest(self._registry)
