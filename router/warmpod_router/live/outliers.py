"""Outlier ejection: keeps requests from pods that pass their health checks and yet do not serve them.

A request is known here by a hash of its body, so a client's own retry counts as the same request. One that fails on
two pods, and is served by none, is at fault itself, and counts against neither.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__)

_FAULTS_TO_EJECT = 3
_REFUSALS_TO_EJECT = 10
_FIRST_EJECTION_SECONDS, _LONGEST_EJECTION_SECONDS = 2.0, 30.0
_REMEMBERED_REQUESTS, _REMEMBERED_SECONDS = 4096, 60.0
_REMEMBERED_PODS = 8


@dataclass(slots=True)
class _Streak:
    """What a pod has not served since it last completed an answer."""

    since: float
    served_elsewhere: int = 0
    faults: set[int] = field(default_factory=set)
    refusals: set[int] = field(default_factory=set)
    ejection_seconds: float = 0.0
    ejected_until: float = 0.0

    def forgive(self, request: int) -> None:
        self.faults.discard(request)
        self.refusals.discard(request)


class OutlierDetector:
    def __init__(self, fleet: Fleet) -> None:
        self.failing: dict[str, _Streak] = {}
        """The pods that did not serve their latest request."""
        self._fleet = fleet
        self._unserved: OrderedDict[int, tuple[float, frozenset[str]]] = OrderedDict()
        self._answered_at: dict[str, float] = {}
        self._any_answered_at = -math.inf
        fleet.subscribe(self._on_change)

    def ejected(self) -> set[str]:
        now = time.monotonic()
        return {pod for pod, streak in self.failing.items() if now < streak.ejected_until}

    def pods_that_failed(self, request: int) -> frozenset[str]:
        at, pods = self._unserved.get(request, (-math.inf, frozenset()))
        return pods if time.monotonic() - at < _REMEMBERED_SECONDS else frozenset()

    def answered_at(self, pod: str) -> float:
        return self._answered_at.get(pod, -math.inf)

    def answering(self, request: int, pod: str, tried_before: Iterable[str]) -> None:
        """The pod has begun to serve the request, which proves the others wrong that did not."""
        self._any_answered_at = time.monotonic()
        if pod in self._fleet.pods:
            self._answered_at[pod] = self._any_answered_at
        for other in self.pods_that_failed(request).union(tried_before) - {pod}:
            if streak := self._streak(other):
                streak.forgive(request)
                streak.served_elsewhere += 1
                self._judge(other, streak)
        self._unserved.pop(request, None)

    def completed(self, pod: str) -> None:
        self.failing.pop(pod, None)

    def unserved(self, request: int, is_fault_by_pod: Mapping[str, bool]) -> None:
        """No pod served the request. Each of these failed it, or else refused it."""
        tried = self.pods_that_failed(request).union(is_fault_by_pod)
        self._unserved.pop(request, None)
        self._unserved[request] = time.monotonic(), tried if len(tried) <= _REMEMBERED_PODS else frozenset()
        if len(self._unserved) > _REMEMBERED_REQUESTS:
            self._unserved.popitem(last=False)
        for pod in tried:
            if (streak := self._streak(pod) if pod in is_fault_by_pod else self.failing.get(pod)) is None:
                continue
            if len(tried) > 1:
                streak.forgive(request)
            elif len(kind := streak.faults if is_fault_by_pod[pod] else streak.refusals) < _REFUSALS_TO_EJECT:
                kind.add(request)
            if len(tried) == 1:
                self._judge(pod, streak)

    def _streak(self, pod: str) -> _Streak | None:
        return self.failing.setdefault(pod, _Streak(time.monotonic())) if pod in self._fleet.pods else None

    def _judge(self, pod: str, streak: _Streak) -> None:
        # Refusals that nobody retried count only while other pods serve: a client may send nothing but bad requests.
        refuses_alone = len(streak.refusals) >= _REFUSALS_TO_EJECT and self._any_answered_at > streak.since
        if streak.served_elsewhere + len(streak.faults) < _FAULTS_TO_EJECT and not refuses_alone:
            return
        ejected, models = self.ejected(), self._fleet.pods[pod].models
        pool = self._fleet.serving(models.names[0]) if models else ()
        # Requests that were already on their way do not lengthen an ejection, and half of a pool always stays.
        if pod not in ejected and 2 * (1 + sum(other.id in ejected for other in pool)) <= len(pool):
            seconds = min(_LONGEST_EJECTION_SECONDS, 2 * streak.ejection_seconds or _FIRST_EJECTION_SECONDS)
            streak.ejection_seconds, streak.ejected_until = seconds, time.monotonic() + seconds
            log.warning("pod %s keeps failing or refusing requests, and is ejected for %g s", pod, seconds)

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change in (Change.REMOVED, Change.HEALTHY, Change.RESTARTED):
            self.failing.pop(pod.id, None)
            self._answered_at.pop(pod.id, None)
