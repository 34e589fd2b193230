"""Outlier ejection: keeps requests from pods that pass their health checks and yet fail every request.

Such a pod ends its requests at once, so it looks idle and would draw most of the traffic.
"""

from dataclasses import dataclass

from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__)

_FAILURES_TO_EJECT = 3
_FIRST_PAUSE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 30.0


@dataclass(slots=True)
class _Streak:
    failures: int = 0
    pause: float = 0.0
    until: float = 0.0


class OutlierDetector:
    def __init__(self) -> None:
        self.failing: dict[str, _Streak] = {}
        """The pods whose latest request failed."""

    def add(self, pod: str, now: float) -> None:
        record = self.failing.setdefault(pod, _Streak())
        record.failures += 1
        # Requests that were already on their way do not lengthen a pause.
        if record.failures >= _FAILURES_TO_EJECT and now >= record.until:
            record.pause = min(_LONGEST_PAUSE_SECONDS, 2 * record.pause or _FIRST_PAUSE_SECONDS)
            record.until = now + record.pause
            log.warning(
                "pod %s failed %d requests in a row, and is ejected for %g s", pod, record.failures, record.pause
            )

    def clear(self, pod: str) -> None:
        self.failing.pop(pod, None)

    def ejected(self, now: float) -> set[str]:
        return {pod for pod, record in self.failing.items() if now < record.until}
