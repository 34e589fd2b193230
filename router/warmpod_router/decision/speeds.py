"""How fast a pod prefills and decodes, learned from its answers."""

# The shape of a transformer's costs, in seconds on a pod of reference speed. Each pod learns its own multiples.
PREFILL_TOKEN = 55e-6
PREFILL_CONTEXT = 1.7e-9
DECODE_STEP = 12e-3
DECODE_CONTEXT = 46e-9


def prefill_work(cached: int, tokens: int) -> float:
    """The reference seconds that it takes to compute a prompt beyond its cached prefix."""
    return (tokens - cached) * (PREFILL_TOKEN + PREFILL_CONTEXT * (tokens + cached) / 2)


def step_work(context_tokens: float) -> float:
    return DECODE_STEP + DECODE_CONTEXT * context_tokens


class Pace:
    """Seconds taken per reference second."""

    __slots__ = ("_seconds", "_work", "samples", "value")

    def __init__(self) -> None:
        self.value = 1.0
        self.samples = 0
        self._seconds = self._work = 0.0

    def observe(self, seconds: float, work: float) -> None:
        self.samples += 1
        self._seconds = 0.97 * self._seconds + seconds
        self._work = 0.97 * self._work + work
        self.value = self._seconds / self._work
