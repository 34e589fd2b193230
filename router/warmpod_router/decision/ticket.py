"""One request's passage through the dispatcher."""

from collections.abc import Sequence

from warmpod_indexer.scores import PodScore, PodState
from warmpod_router.decision.request import Request, Usage
from warmpod_router.decision.target import Booking, Target


class Ticket:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.held = False
        self.placed = False
        self.pod = ""
        self.rank = 0
        self.state = PodState.ESTIMATED
        self.prompt_tokens = len(request.prompt.tokens) if request.prompt else request.size_hint
        self.predicted_tokens = 0
        self.indexed_tokens: int | None = None
        self.fallbacks: list[str] = []
        self.held_seconds = 0.0
        self.check_after: float | None = None
        self.booking: tuple[Target, Booking] | None = None

    def first_byte(self, now: float) -> None:
        if self.booking:
            self.booking[0].prefilled(self.booking[1], now)

    def scored(self, scores: Sequence[PodScore], now: float) -> None:
        self.check_after = None

    def finish(self, now: float, usage: Usage | None = None, *, failed: bool = False) -> None:
        if self.booking:
            self.booking[0].close(self.booking[1], now)
            self.booking = None
