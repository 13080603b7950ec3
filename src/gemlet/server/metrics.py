"""What /metrics reports. No label holds anything that a client wrote."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from gemlet.api import Reply
from gemlet.engine import Stats
from gemlet.server.model_pool import ModelPool

_WAITS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_GAPS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)


def request_counter(registry: CollectorRegistry) -> Counter:
    return Counter("gemlet_http_requests_total", "Answers by route and status.", ("route", "status"), registry=registry)


class Metrics:
    def __init__(self, pool: ModelPool, most_requests: int) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"gemlet_{name}_total", text, labels, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"gemlet_{name}", text, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"gemlet_{name}_seconds", text, buckets=buckets, registry=registry)

        self.requests = request_counter(registry)
        self._replies = counter("replies", "Replies by how they ended.", "reason")
        self._prompt = counter("prompt_tokens", "Tokens of prompts, cached ones included.")
        self._cached = counter("cached_tokens", "Tokens of prompts that the prefix store supplied.")
        self._completion = counter("completion_tokens", "Tokens generated.")
        self._first_token = histogram("first_token", "From submission to the first token.", _WAITS)
        self._queue = histogram("queue", "From submission to the start of reading.", _WAITS)
        self.between_tokens = histogram("between_tokens", "Between one token of a reply and the next.", _GAPS)
        self.running = gauge("requests_running", "Replies being read for or written.")
        self.waiting = gauge("requests_waiting", "Replies that have not started.")
        gauge("requests_limit", "Running and waiting replies beyond which the answer is 429.").set(most_requests)
        gauge("kv_bytes", "KV pages held by replies or the prefix store.").set_function(
            lambda: sum(sum(engine.pages.live_bytes) for engine in pool.engines())
        )
        gauge("prefix_store_bytes", "KV pages held by the prefix store.").set_function(
            lambda: sum(store.page_bytes for engine in pool.engines() if (store := engine.store))
        )
        gauge("models_loaded", "Models in memory, embedders included.").set_function(lambda: len(pool.residents()))

    def ended(self, stats: Stats, reply: Reply, *, failed: bool) -> None:
        self._replies.labels("error" if failed else reply.finish_reason).inc()
        self._prompt.inc(reply.usage.prompt_tokens)
        self._cached.inc(reply.usage.cached_tokens)
        self._completion.inc(reply.usage.completion_tokens)
        if stats.started_at:
            self._queue.observe(stats.started_at - stats.submitted_at)
        if stats.first_token_at:
            self._first_token.observe(reply.timings.first_token_seconds)
