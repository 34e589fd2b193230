"""The worker's metrics, under vLLM's names, so that routers and dashboards made for vLLM can read them."""

import time
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmpod_worker.engine.scheduler import Scheduler
from warmpod_worker.engine.sequence import Sequence
from warmpod_worker.settings import WorkerSettings

_SECONDS = (0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)


class Metrics(Collector):
    def __init__(self, settings: WorkerSettings, scheduler: Scheduler) -> None:
        self._settings = settings
        self._scheduler = scheduler
        self._labels = {"engine": "0", "model_name": settings.names[0]}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._queries = self.counter("prefix_cache_queries", "Prompt tokens looked up in the cache.")
        self._hits = self.counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        self._prompt_tokens = self.counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._output_tokens = self.counter("generation_tokens", "Tokens generated.")
        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._latency = self._histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._finished = Counter(
            "vllm:request_success", "Requests that ended.", [*self._labels, "finished_reason"], registry=self.registry
        )

    def on_step(self, tokens: int) -> None:
        self._output_tokens.inc(tokens)

    def on_first_token(self, sequence: Sequence, arrived_at: float) -> None:
        self._prompt_tokens.inc(sequence.prompt_length)
        if self._settings.prefix_caching:
            self._queries.inc(sequence.prompt_length)
            self._hits.inc(sequence.cached_tokens or 0)
        self._first_token.observe(time.monotonic() - arrived_at)

    def on_finish(self, sequence: Sequence, arrived_at: float) -> None:
        self._finished.labels(**self._labels, finished_reason=sequence.finish_reason).inc()
        self._latency.observe(time.monotonic() - arrived_at)

    def collect(self) -> Iterator[Metric]:
        scheduler, cache = self._scheduler, self._scheduler.cache
        yield _gauge("num_requests_running", "Requests in the batch.", len(scheduler.running), self._labels)
        waiting = len(scheduler.waiting) + len(scheduler.receiving)
        yield _gauge("num_requests_waiting", "Requests that wait for room, or for a transfer.", waiting, self._labels)
        yield _gauge("kv_cache_usage_perc", "The share of the cache that requests hold.", cache.usage, self._labels)
        preemptions = CounterMetricFamily("vllm:num_preemptions", "Requests preempted.", labels=list(self._labels))
        preemptions.add_metric(list(self._labels.values()), scheduler.preemptions)
        yield preemptions
        config = {
            "engine": "0",
            "block_size": str(cache.block_size),
            "num_gpu_blocks": str(cache.num_blocks),
            "kv_cache_size_tokens": str(cache.num_blocks * cache.block_size),
            "enable_prefix_caching": str(cache.prefix_caching),
        }
        yield _gauge("cache_config_info", "The cache's configuration, in labels.", 1, config)
        adapters = {
            "max_lora": str(self._settings.max_adapters or self._settings.sequence_limit),
            "running_lora_adapters": _adapter_names(scheduler.running),
            "waiting_lora_adapters": _adapter_names(scheduler.waiting),
        }
        yield _gauge("lora_requests_info", "Adapters with requests. The value is the time.", time.time(), adapters)

    def counter(self, name: str, description: str) -> Counter:
        return Counter(f"vllm:{name}", description, self._labels, registry=self.registry).labels(**self._labels)

    def _histogram(self, name: str, description: str) -> Histogram:
        family = Histogram(f"vllm:{name}", description, self._labels, registry=self.registry, buckets=_SECONDS)
        return family.labels(**self._labels)


def _gauge(name: str, description: str, value: float, labels: dict[str, str]) -> Metric:
    family = GaugeMetricFamily(f"vllm:{name}", description, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


def _adapter_names(sequences: Iterable[Sequence]) -> str:
    return ",".join(sorted({sequence.adapter.name for sequence in sequences if sequence.adapter}))
