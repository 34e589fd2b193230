"""How long a prompt's KV cache takes to get from a prefill pod to a decode pod, and whether it gets there."""

import math

from warmpod_router.scheduling.state.speeds import FORGET_SECONDS, Pace, Pool

_LONGEST_PAUSE_SECONDS = 60.0
_DOUBTED_SAMPLES = 3  # The first transfer between two pods also sets up their connection.


class Transfers:
    """One target's part in them. Only a prefill pod's has a speed."""

    def __init__(self, pool: Pool) -> None:
        self.paused_until = -math.inf
        """Until then, requests that can be served whole are not split with this target."""
        self._pool, self._pace = pool, Pace(pool.transfer)
        self._failures = 0

    def pace(self, guess: float, now: float) -> float:
        """It returns to `guess` when no transfer is made, or a link that was once slow would never be tried again."""
        pool = self._pool
        samples, age = pool.transfer.mean.count, now - pool.transferred_at
        trust = samples / (samples + _DOUBTED_SAMPLES) * math.exp(-age / FORGET_SECONDS)
        return math.exp((1 - trust) * math.log(guess) + trust * pool.transfer.mean.value + self._pace.offset(now))

    def took(self, seconds: float, tokens: int, now: float) -> None:
        self._pace.observe(seconds, self._pool.transfer_work(tokens), 1, now)
        self._pool.transferred_at = now

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self, now: float) -> None:
        """One failure may be the other pod's. Each further one in a row doubles the pause."""
        if now >= self.paused_until:
            self._failures += 1
            self.paused_until = now + min(_LONGEST_PAUSE_SECONDS, 2 ** min(self._failures - 1, 8) - 1)
