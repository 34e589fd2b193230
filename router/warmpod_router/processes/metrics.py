"""One `/metrics` for all processes."""

import os
from collections.abc import Iterable, Iterator, Mapping

import msgspec
from prometheus_client import CollectorRegistry, Metric, ProcessCollector

# Any other gauge states a fact that front ends have in common, such as an alias's weight.
_SUMMED_GAUGES = ("warmpod_router_in_flight",)

_Labels = tuple[tuple[str, str], ...]


class _Family(msgspec.Struct, array_like=True):
    name: str
    meaning: str
    kind: str
    samples: list[tuple[str, _Labels, float]]


_decode = msgspec.msgpack.Decoder(list[_Family]).decode


def snapshot(registry: CollectorRegistry) -> bytes:
    return msgspec.msgpack.encode(list(map(_plain, registry.collect())))


class RouterRegistry(CollectorRegistry):
    """Adds the front ends' latest snapshots to this process's own metrics."""

    def __init__(self) -> None:
        super().__init__()
        self.snapshots: dict[int, bytes] = {}
        """By the front end's slot."""
        self.processes: dict[str, int] = {}
        """The ids of the processes, by the label that tells their `process_*` apart. Empty for a lone process."""
        self._ended: dict[str, _Family] = {}

    def retire(self, slot: int) -> None:
        """Keeps the counters of a front end that has ended, since a sum that falls would read as a restart."""
        if last := self.snapshots.pop(slot, None):
            self._ended = _merged([*self._ended.values(), *(each for each in _decode(last) if each.kind != "gauge")])

    def collect(self) -> Iterator[Metric]:
        theirs = _merged([*self._ended.values(), *(each for one in self.snapshots.values() for each in _decode(one))])
        for own in super().collect():
            yield _metric(_merged([_plain(own), theirs.pop(own.name)])[own.name]) if own.name in theirs else own
        yield from map(_metric, theirs.values())
        yield from map(_metric, _merged(self._of_processes()).values())

    def _of_processes(self) -> Iterator[_Family]:
        labelled: Mapping[_Labels, int] = {(("process", name),): pid for name, pid in self.processes.items()}
        for labels, pid in (labelled or {(): os.getpid()}).items():
            for family in map(_plain, ProcessCollector(pid=pid.__int__, registry=None).collect()):
                family.samples = [(name, labels, value) for name, _, value in family.samples]
                yield family


def _plain(metric: Metric) -> _Family:
    samples = [(sample.name, tuple(sample.labels.items()), sample.value) for sample in metric.samples]
    return _Family(metric.name, metric.documentation, metric.type, samples)


def _metric(family: _Family) -> Metric:
    metric = Metric(family.name, family.meaning, family.kind)
    for name, labels, value in family.samples:
        metric.add_sample(name, dict(labels), value)
    return metric


def _merged(families: Iterable[_Family]) -> dict[str, _Family]:
    found: dict[str, tuple[_Family, dict[tuple[str, _Labels], float]]] = {}
    for family in families:
        _, values = found.setdefault(family.name, (family, {}))
        is_fact = family.kind == "gauge" and family.name not in _SUMMED_GAUGES
        for name, labels, value in family.samples:
            if (before := values.get((name, labels))) is not None:
                combine = max if is_fact else min if name.endswith("_created") else float.__add__
                value = combine(float(before), value)
            values[name, labels] = value
    return {
        name: _Family(name, first.meaning, first.kind, [(*key, value) for key, value in values.items()])
        for name, (first, values) in found.items()
    }
