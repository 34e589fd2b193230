"""Changes to a mirror that would stall the event loop if they were made at once."""

from collections import deque
from collections.abc import Iterator

_MOST_WAITING_BYTES = 4 << 20
_OVERHEAD_BYTES = 1024
_DONE = object()


class WorkQueue:
    """Each job is an iterator that does one slice of its work in each step."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Iterator[object], int]] = deque()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def is_full(self) -> bool:
        """The running job does not count, so that one large batch holds up no other pod on a shared socket."""
        return bool(self._jobs) and self._bytes - self._jobs[0][1] > _MOST_WAITING_BYTES

    def add(self, job: Iterator[object], size: int) -> None:
        self._jobs.append((job, size + _OVERHEAD_BYTES))
        self._bytes += size + _OVERHEAD_BYTES

    def step(self) -> None:
        if self._jobs and next(self._jobs[0][0], _DONE) is _DONE:
            self._bytes -= self._jobs.popleft()[1]

    def clear(self) -> None:
        self._jobs.clear()
        self._bytes = 0
