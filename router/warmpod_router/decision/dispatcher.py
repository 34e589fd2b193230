"""The one object that the router and the simulator drive."""

import itertools
from collections.abc import Callable, Iterable

from warmpod_indexer.pods import EngineLoad
from warmpod_proto.errors import ApiError
from warmpod_router.decision.account import TokenAccount
from warmpod_router.decision.explanation import Explanation
from warmpod_router.decision.request import Request
from warmpod_router.decision.settings import DecisionSettings
from warmpod_router.decision.speeds import prefill_work
from warmpod_router.decision.target import Booking, SharedLoad, Target
from warmpod_router.decision.ticket import Ticket


class Dispatcher:
    def __init__(self, settings: DecisionSettings, wake: Callable[[float], object], block_size: int = 16) -> None:
        self.account = TokenAccount()
        self.held_count = 0
        self._settings = settings
        self._pods: dict[str, list[Target]] = {}
        self._turn = itertools.count(1)

    def targets(self) -> list[Target]:
        return [target for ranks in self._pods.values() for target in ranks]

    def set_pod(self, pod: str, ranks: int = 1) -> None:
        known = self._pods.setdefault(pod, [])
        known += [Target(pod, rank) for rank in range(len(known), ranks)]

    def remove_pod(self, pod: str) -> None:
        self._pods.pop(pod, None)

    def set_block_size(self, pod: str, rank: int, block_size: int | None) -> None:
        for target in self._pods.get(pod, [])[rank : rank + 1]:
            target.block_size = block_size

    def set_engine_load(self, pod: str, rank: int, load: EngineLoad) -> None:
        for target in self._pods.get(pod, [])[rank : rank + 1]:
            target.engine = load

    def shared_load(self, now: float) -> list[SharedLoad]:
        return [
            SharedLoad(t.pod, t.rank, t.in_flight, t.queued_tokens, max(0.0, t.free_at - now), t.context_tokens)
            for t in self.targets()
            if t.in_flight
        ]

    def set_peer_load(self, loads: Iterable[SharedLoad], now: float, age: float = 0.0) -> None:
        pass

    def choose(self, request: Request, now: float) -> Ticket:
        ticket = Ticket(request)
        scores = {(score.pod, score.rank): score for score in request.scores or ()}
        targets = [t for pod in request.candidates for t in self._pods.get(pod, ()) if request.rank in (None, t.rank)]
        if not targets:
            raise ApiError(503, "No pod can serve this request.", code="no_pod")

        def cached(target: Target) -> int:
            score = scores.get((target.pod, target.rank))
            return score.cached_tokens if score else 0

        def cost(target: Target) -> tuple[float, int]:
            if self._settings.policy == "round-robin":
                return 0, target.last_chosen
            new = ticket.prompt_tokens - cached(target)
            return (target.queued_tokens + new) * (target.in_flight + 1), target.last_chosen

        target, *others = sorted(targets, key=cost)
        target.last_chosen = next(self._turn)
        tokens, hit = ticket.prompt_tokens, cached(target)
        ticket.booking = target, Booking(tokens, tokens - hit, prefill_work(hit, tokens), request.stream)
        target.book(ticket.booking[1], now)
        ticket.pod, ticket.rank, ticket.placed, ticket.predicted_tokens = target.pod, target.rank, True, hit
        ticket.fallbacks = [other.pod for other in others[:2]]
        return ticket

    def release(self, now: float) -> list[Ticket]:
        return []

    def explain(self, request: Request, now: float) -> Explanation:
        return Explanation(policy=self._settings.policy, prompt_tokens=0, pods=[], divergence=None)
