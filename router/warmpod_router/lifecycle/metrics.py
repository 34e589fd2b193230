"""Metrics of the requests that a front end serves. Labels are routes and statuses."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from warmpod_router.lifecycle.context import RequestContext
from warmpod_router.live.records import RequestRecord

LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_OWN_TIME = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"warmpod_router_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = LATENCY_BUCKETS) -> Histogram:
            return Histogram(f"warmpod_router_{name}_seconds", meaning, buckets=buckets, registry=registry)

        self._requests = counter("requests", "Requests that ended. 499: the client left.", "route", "status")
        self._answered: dict[tuple[str, int], Counter] = {}
        self.retries = counter("retries", "Requests that were sent again after a pod failed them.")
        self.decision = histogram("decision", "From a whole body to its scores: parsing and tokenizing too.", _OWN_TIME)
        self.held = histogram("held", "Time that requests were held in the router, of those that were.")
        self._first_byte = histogram("first_byte", "From arrival to the first byte of a streamed answer.")
        self._duration = histogram("request", "From arrival to the end of a successful answer.")
        self.in_flight = Gauge("warmpod_router_in_flight", "Requests in progress.", registry=registry)

    def ended(self, context: RequestContext, record: RequestRecord) -> None:
        labels = context.route.name, record.status
        if (answered := self._answered.get(labels)) is None:
            answered = self._answered[labels] = self._requests.labels(*labels)
        answered.inc()
        if record.status == 200:
            self._duration.observe(record.seconds)
        if record.first_byte_seconds is not None and context.legs[-1].request.stream:
            self._first_byte.observe(record.first_byte_seconds)
