"""Tells whether a publisher's batches are applied long after they were sent."""

import math

_MOST_SECONDS = 1.0


class LagMeter:
    """Compares timestamps with our clock. The two clocks differ, so only a delay above the usual one counts."""

    def __init__(self) -> None:
        self._usual_delay = math.inf
        self._timestamp = math.nan

    def lags(self, timestamp: float, now: float, backlogged: bool) -> bool:
        """`timestamp` is the last applied batch's. `backlogged` means that the socket's queue was lately full."""
        if math.isnan(timestamp) or timestamp == self._timestamp:
            return False
        self._timestamp, delay = timestamp, now - timestamp
        # Without a backlog, a longer delay means that a clock was set.
        self._usual_delay = min(delay, self._usual_delay) if backlogged else delay
        return delay - self._usual_delay > _MOST_SECONDS
