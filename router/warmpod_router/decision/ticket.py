"""The caller's handle on one request."""

from collections.abc import Callable, Sequence

from warmpod_indexer.scores import PodScore, PodState
from warmpod_router.decision.ledger import Entry
from warmpod_router.decision.request import Usage


class Ticket:
    """It is held, then placed, then finished. Every ticket must be finished, however its request ends."""

    def __init__(self, prompt_tokens: int, changed: Callable[["Ticket", float], None]) -> None:
        self.prompt_tokens = prompt_tokens
        self.held = False
        self.held_seconds = 0.0
        self.placed = False
        self.pod = ""
        self.rank = 0
        self.state = PodState.ESTIMATED
        self.predicted_tokens = 0
        """The `cached_tokens` that the pod should report."""
        self.indexed_tokens: int | None = None
        """The same, if it rests on the index alone, so that a miss is the index's fault."""
        self.fallbacks: list[str] = []
        """The next-best pods."""
        self.entry: Entry | None = None
        self._changed = changed

    @property
    def check_after(self) -> float | None:
        """If set, the seconds after which the prompt is worth scoring on this pod again, for `scored`."""
        return self.entry.check_after if self.entry else None

    def first_byte(self, now: float) -> None:
        if self.entry:
            self.entry.first_byte(now)
            self._changed(self, now)

    def scored(self, scores: Sequence[PodScore], now: float) -> None:
        """Lets a request with no first byte leave the queue on its store event."""
        if self.entry:
            self.entry.scored(scores, now)
            self._changed(self, now)

    def finish(self, now: float, usage: Usage | None = None, *, failed: bool = False) -> None:
        """Ends the request, or withdraws a held one. `failed` says that the pod did not serve it."""
        entry, self.entry = self.entry, None
        if entry:
            entry.close(now, usage, failed)
        if entry or self.held:
            self._changed(self, now)
