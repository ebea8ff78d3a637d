"""Defines the Prometheus metrics. Each server has its own registry."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from modelkiln_serve.worker.messages import EngineUpdate

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_SEQUENCES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    """One server's counters, gauges and histograms, each labelled by model."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, ["model", *labels], "modelkiln", registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, ["model"], "modelkiln", registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, text, ["model"], "modelkiln", registry=registry, buckets=buckets)

        self.requests = counter("requests", "Requests by outcome; 499 is a hang-up", "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of answered requests")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens reused from the KV cache")
        self.generated_tokens = counter("generated_tokens", "Tokens generated")
        self.drafted_tokens = counter("drafted_tokens", "Guessed tokens that a step checked")
        self.accepted_tokens = counter("accepted_tokens", "Drafted tokens that a reply kept")
        self.decode_steps = counter("decode_steps", "Forward passes that produced tokens")
        self.restarts = counter("engine_restarts", "Times that the engine process was restarted")
        self.available = gauge("model_available", "1 if the model is loaded and can answer")
        self.running = gauge("running_sequences", "Choices being decoded")
        self.queued = gauge("queued_sequences", "Choices waiting for room in the KV cache")
        self.kv_usage = gauge("kv_cache_usage_ratio", "Share of the KV cache in use, 0 to 1")
        self.batch_size = histogram(
            "batch_size", "Sequences that got a token in a step", _SEQUENCES
        )
        self.first_token = histogram("time_to_first_token_seconds", "Queueing included", _SECONDS)
        self.duration = histogram("request_duration_seconds", "Of answered requests", _SECONDS)

    def add_model(self, model: str) -> None:
        """Makes the model's series appear, at zero, before its first request."""
        for metric in (
            *(self.prompt_tokens, self.cached_tokens, self.restarts, self.available),
            *(self.first_token, self.duration, self.running, self.queued, self.kv_usage),
        ):
            metric.labels(model)
        self.count(model, EngineUpdate())

    def set_gauges(self, model: str, update: EngineUpdate, available: bool) -> None:
        """Sets a model's gauges from an engine's update."""
        self.available.labels(model).set(available)
        self.running.labels(model).set(update.running)
        self.queued.labels(model).set(update.queued)
        self.kv_usage.labels(model).set(update.kv_usage)

    def count(self, model: str, update: EngineUpdate) -> None:
        """Adds an engine's update to a model's counters."""
        self.decode_steps.labels(model).inc(len(update.batch_sizes))
        if update.generates:
            self.generated_tokens.labels(model).inc(sum(update.batch_sizes) + update.accepted)
            self.drafted_tokens.labels(model).inc(update.drafted)
            self.accepted_tokens.labels(model).inc(update.accepted)
        batch_size = self.batch_size.labels(model)
        for size in update.batch_sizes:
            batch_size.observe(size)
