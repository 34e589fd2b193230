"""Kubernetes' HorizontalPodAutoscaler, as KEDA sets it up for one Prometheus query."""

import math
from collections import deque
from dataclasses import dataclass, field

SYNC_SECONDS = 15.0
_TOLERANCE = 0.1


@dataclass
class Autoscaler:
    threshold: float = 1.0
    """How much of the metric one pod is to have."""
    stabilization_seconds: float = 0.0
    """It scales in only as far as all of this time allows. Kubernetes' default is 300, and the chart's is 0."""
    _recent: deque[tuple[float, int]] = field(default_factory=deque)

    def replicas(self, metric: float, current: int, now: float) -> int:
        desired = metric / self.threshold
        self._recent.append((now, current if abs(desired / current - 1) <= _TOLERANCE else math.ceil(desired)))
        while self._recent[0][0] < now - self.stabilization_seconds:
            self._recent.popleft()
        if (latest := self._recent[-1][1]) > current:
            return min(latest, max(2 * current, current + 4))
        return max(1, min(current, max(count for _, count in self._recent)))
