"""The metrics of event intake. The hot path counts in plain integers, which are read at a scrape."""

import collections
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmpod_indexer.scores import PodState
from warmpod_indexer.streams.state.mirror import Incident, StreamCounters
from warmpod_indexer.streams.state.stream import Stream
from warmpod_indexer.streams.state.topics import IgnoreReason


class StreamMetrics(Collector):
    def __init__(self, registry: CollectorRegistry, streams: Callable[[], Iterable[Stream]]) -> None:
        self.counters = StreamCounters()
        self._refused = dict.fromkeys(IgnoreReason, 0)
        self._streams = streams
        registry.register(self)

    def refuse(self, reason: IgnoreReason) -> None:
        self._refused[reason] += 1

    def collect(self) -> Iterator[Metric]:
        states = collections.Counter(stream.mirror.cache.state for stream in self._streams())
        publishers = GaugeMetricFamily(
            "warmpod_publishers", "Publishers (pods times ranks) by state.", labels=["state"]
        )
        for state in PodState:
            publishers.add_metric([state], states[state])
        yield publishers
        yield CounterMetricFamily("warmpod_event_batches", "Event batches applied.", self.counters.batches)
        incidents = CounterMetricFamily("warmpod_stream_incidents", "Faults in streams, and repairs.", labels=["kind"])
        for incident in Incident:
            incidents.add_metric([incident], self.counters.incidents[incident])
        yield incidents
        refused = CounterMetricFamily("warmpod_event_messages_refused", "ZMQ messages left out.", labels=["reason"])
        for reason, count in self._refused.items():
            refused.add_metric([reason.name.lower()], count)
        yield refused
