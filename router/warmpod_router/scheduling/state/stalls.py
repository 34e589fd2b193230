"""Which of a target's streams have lately been stalled by a prefill."""

import math

from warmpod_router.scheduling.state.speeds import Pool

_NOTICED_STEPS = 6.0  # A stream's reader notices a pause of about this many empty steps.


def noticed(pause: float, step: float) -> float:
    """From 0 for a pause of a few steps, to 1 for one that every reader notices."""
    return pause**4 / (pause**4 + (_NOTICED_STEPS * step) ** 4)


class Stalls:
    """Both figures fade as the streams of that time end."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._streams = self._chance = self._at = 0.0

    def read(self, now: float) -> tuple[float, float]:
        """How many streams have been stalled, and the chance that a new one will be."""
        left = math.exp((self._at - now) / max(self._pool.decode_seconds.value, 1e-3)) if self._chance else 0.0
        return self._streams * left, self._chance * left

    def note(self, share: float, streams: int, now: float) -> None:
        """A prefill begins. `share` is how far it will be noticed."""
        stalled, chance = self.read(now)
        self._streams, self._chance, self._at = (
            stalled + share * (streams - stalled),
            chance + share * (1 - chance),
            now,
        )
