"""Picks load and start time out of an engine's `/metrics`.

vLLM's page has 700 lines and is read every second for each pod, so only the few wanted lines are parsed.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from warmpod_indexer.pods import MAX_RANKS, EngineLoad

_STARTED_AT = b"process_start_time_seconds"
_LARGEST = 2.0**53
_SLICE_BYTES = 64 * 1024


class Quantity(Enum):
    """What a metric measures."""

    RUNNING = auto()
    WAITING = auto()
    KV_USAGE = auto()
    CACHE_TOKENS = auto()
    CACHE_CONFIG = auto()
    """The cache's size, in the labels of vLLM's `cache_config_info`."""
    ADAPTERS = auto()
    """The adapters in use, in the labels of vLLM's `lora_requests_info`."""
    SLEEP_STATE = auto()


@dataclass(frozen=True, eq=False)
class MetricNames:
    prefix: bytes
    quantities: Mapping[bytes, Quantity]
    """By the metric's name after the prefix."""
    rank_label: bytes = b""
    global_ranks: bool = False
    """Whether ranks are numbered across several pods, and every rank of a pod is always listed."""

    def are_on(self, pages: Mapping[str, bytes]) -> bool:
        page = pages.get("/metrics", b"")
        return page.startswith(self.prefix) or b"\n" + self.prefix in page


class Gauges(NamedTuple):
    load: dict[int, EngineLoad]
    """By the rank's number within its pod."""
    started_at: float | None
    first_rank: int | None = None
    """The engine's own number for the pod's rank 0."""
    asleep: bool = False


class GaugeReader:
    """Reads one page, a slice at a time, so that a huge one does not hold up an event loop."""

    def __init__(self, names: MetricNames | None) -> None:
        self._names = names or _NO_NAMES
        self._ranks: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        self._started_at: float | None = None
        self._adapters_at, self._adapter_labels = -1.0, b""
        self._asleep = False

    def read(self, page: bytes) -> Iterator[None]:
        """Yields between slices. A line that is longer than a slice is left out."""
        page, start, pattern = b"\n%b\n" % page, 0, _pattern(self._names)
        while True:
            end = max(page.rfind(b"\n", start, start + _SLICE_BYTES), start)
            for name, labels, text in pattern.findall(page, start, end):
                if (value := _number(text)) is not None:
                    self._add(name, labels, value)
            start = end if end > start else page.find(b"\n", start + 1)
            if start == len(page) - 1:
                return
            yield

    def gauges(self, now: float) -> Gauges:
        labels, ranks = self._adapter_labels, self._ranks
        active = frozenset(filter(None, label(labels, b"running_lora_adapters").split(",")))
        adapters: dict[str, Any] = {"active_adapters": active, "max_adapters": label_count(labels, b"max_lora") or None}
        first = min(ranks, default=None) if self._names.global_ranks else None
        numbered = ((rank - (first or 0), ranks[rank]) for rank in sorted(ranks))
        load = {rank: EngineLoad(now, **adapters, **fields) for rank, fields in numbered if rank < MAX_RANKS}
        return Gauges(load, self._started_at, first, self._asleep)

    def _add(self, name: bytes, labels: bytes, value: float) -> None:
        quantity = self._names.quantities.get(name.removeprefix(self._names.prefix))
        if quantity is None:
            self._started_at = value
        elif quantity is Quantity.SLEEP_STATE:
            self._asleep |= value == 0 and label(labels, b"sleep_state") == "awake"
        elif quantity is Quantity.ADAPTERS:
            # Old series stay on the page. The value is the time at which each was true.
            if value > self._adapters_at:
                self._adapters_at, self._adapter_labels = value, labels
        elif (rank := label_count(labels, self._names.rank_label)) in self._ranks or len(self._ranks) < MAX_RANKS:
            fields = self._ranks[rank]
            if quantity is Quantity.CACHE_CONFIG:
                blocks = label_count(labels, b"num_gpu_blocks") * label_count(labels, b"block_size")
                fields["cache_tokens"] = label_count(labels, b"kv_cache_size_tokens") or blocks or None
            else:
                # SGLang repeats a value for each tensor-parallel rank.
                field, value = quantity.name.lower(), min(value, 1.0) if quantity is Quantity.KV_USAGE else int(value)
                fields[field] = max(value, fields.get(field) or 0)


_NO_NAMES = MetricNames(b"", {})


def read_gauges(page: bytes, names: MetricNames | None, now: float) -> Gauges:
    reader = GaugeReader(names)
    for _ in reader.read(page):
        pass
    return reader.gauges(now)


def label(labels: bytes, name: bytes) -> str:
    match = re.search(rb'[{,] ?%b="((?:[^"\\]|\\.)*+)"' % name, labels)
    return match[1].decode(errors="replace") if match else ""


def label_count(labels: bytes, name: bytes) -> int:
    return int(_number(label(labels, name).encode()) or 0)


@functools.cache
def _pattern(names: MetricNames) -> re.Pattern[bytes]:
    wanted = (_STARTED_AT, *(names.prefix + name for name in names.quantities))
    return re.compile(rb"\n(%b)(\{.*\})? ++(\S+)" % b"|".join(wanted))


def _number(text: bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) and 0 <= value < _LARGEST else None
