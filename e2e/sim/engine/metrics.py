"""The `vllm:` series that an autoscaler or a drain might read."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

LABELS = ("engine", "model_name")
FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")
LATENCY_BUCKETS = (0.01, 0.04, 0.06, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0)


class Metrics:
    """Series for ranks 0 to size - 1. A shrink removes none, and growth starts a new set."""

    def __init__(self, model: str, size: int, first_rank: int = 0) -> None:
        self._model, self._first_rank = model, first_rank
        self._registry = registry = CollectorRegistry()

        def gauge(name: str, *extra: str) -> Gauge:
            return Gauge(f"vllm:{name}", name, (*LABELS, *extra), registry=registry)

        def counter(name: str, *extra: str) -> Counter:
            return Counter(f"vllm:{name}", name, (*LABELS, *extra), registry=registry)

        def histogram(name: str) -> Histogram:
            return Histogram(
                f"vllm:{name}", name, LABELS, registry=registry, buckets=LATENCY_BUCKETS
            )

        self._running = gauge("num_requests_running")
        self._waiting = gauge("num_requests_waiting")
        self._waiting_by_reason = gauge("num_requests_waiting_by_reason", "reason")
        self._kv_cache = gauge("kv_cache_usage_perc")
        self._prompt_tokens = counter("prompt_tokens")
        self._generation_tokens = counter("generation_tokens")
        self._cache_queries = counter("prefix_cache_queries")
        self._cache_hits = counter("prefix_cache_hits")
        self._finished = counter("request_success", "finished_reason")
        self._first_token = histogram("time_to_first_token_seconds")
        self._latency = histogram("e2e_request_latency_seconds")
        for rank in range(size):
            self.set_gauges(rank, running=0, waiting=0, kv_cache=0)
            self._prompt_tokens.labels(*self._labels(rank))
            self._generation_tokens.labels(*self._labels(rank))
            self._first_token.labels(*self._labels(rank))
            self._latency.labels(*self._labels(rank))
            for reason in FINISH_REASONS:
                self._finished.labels(*self._labels(rank), reason)

    def set_gauges(self, rank: int, running: int, waiting: int, kv_cache: float) -> None:
        self._running.labels(*self._labels(rank)).set(running)
        self._waiting.labels(*self._labels(rank)).set(waiting)
        self._waiting_by_reason.labels(*self._labels(rank), "capacity").set(waiting)
        self._waiting_by_reason.labels(*self._labels(rank), "deferred").set(0)
        self._kv_cache.labels(*self._labels(rank)).set(kv_cache)

    def count_prefill(self, rank: int, prompt_tokens: int, seconds: float) -> None:
        self._prompt_tokens.labels(*self._labels(rank)).inc(prompt_tokens)
        self._first_token.labels(*self._labels(rank)).observe(seconds)

    def count_cache(self, rank: int, queried: int, hit: int) -> None:
        self._cache_queries.labels(*self._labels(rank)).inc(queried)
        self._cache_hits.labels(*self._labels(rank)).inc(hit)

    def count_tokens(self, rank: int, tokens: int) -> None:
        self._generation_tokens.labels(*self._labels(rank)).inc(tokens)

    def count_finish(self, rank: int, reason: str, seconds: float) -> None:
        self._finished.labels(*self._labels(rank), reason).inc()
        self._latency.labels(*self._labels(rank)).observe(seconds)

    def _labels(self, rank: int) -> tuple[int, str]:
        return self._first_rank + rank, self._model

    def render(self) -> bytes:
        return generate_latest(self._registry)
