"""Which of a target's streams have lately been stalled by a prefill."""

import math

from warmpod_router.scheduling.state.speeds import Pool

_NOTICED_STEPS = 7.0  # A stream's reader notices a gap of about this many empty steps.
_SHARPNESS = 8  # With 4, a busy `chat` fleet in `benchmarks/split.py` had a tenth less goodput.


def noticed(pause: float, step: float, empty_step: float) -> float:
    """From 0 to 1: the readers who notice a gap because a step of this length has a pause added."""
    limit = (_NOTICED_STEPS * empty_step) ** _SHARPNESS
    return 1 - (step**_SHARPNESS + limit) / ((step + pause) ** _SHARPNESS + limit)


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
