"""Runs the dispatcher on the real clock, and keeps it told of the fleet."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import PodStatus, Scorer, ScorerUnavailable
from warmpod_indexer.scores import PodScore
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_router.decision.dispatcher import Dispatcher
from warmpod_router.decision.request import Request
from warmpod_router.decision.settings import DecisionSettings
from warmpod_router.decision.ticket import Ticket

log = ThrottledLog(__name__, interval=60.0)

_LISTING_SECONDS = 1.0
_LISTED_PODS_RATE = 400

PodFilter = Callable[[Pod], bool]


class _Serving(NamedTuple):
    pods: tuple[Pod, ...]
    by_id: Mapping[str, Pod]
    shortest_context: float


class Dispatch:
    def __init__(self, settings: DecisionSettings, fleet: Fleet, scorer: Scorer, indexer_timeout: float) -> None:
        self.dispatcher = Dispatcher(settings, wake=self._wake)
        self.ranks: dict[str, int] = {}
        """How many data-parallel ranks each pod has."""
        self._fleet = fleet
        self._scorer = scorer
        self._indexer_timeout = indexer_timeout
        self._indexed_ranks: dict[str, int] = {}
        self._listed: set[tuple[str, int]] = set()
        self._candidates: dict[str | None, _Serving] = {}
        self._unlisted: set[str] = set()
        self._held: dict[Ticket, asyncio.Future[None]] = {}
        self._timer: asyncio.Handle | None = None
        fleet.subscribe(self._on_change)

    def candidates(self, model: str | None, request: Request, allowed: PodFilter | None = None) -> Mapping[str, Pod]:
        """The healthy pods that serve `model` and whose context holds the request, by id.

        If none holds it, those with the longest context get to refuse it.
        """
        serving, prompt = self._serving(model), request.prompt
        pods = serving.by_id if allowed is None else {pod.id: pod for pod in serving.pods if allowed(pod)}
        needed = 0 if prompt is None or prompt.estimated else len(prompt.tokens) + (request.max_tokens or 1)
        if needed <= serving.shortest_context:
            return pods
        enough = min(needed, max(map(_context, pods.values()), default=0))
        return {name: pod for name, pod in pods.items() if _context(pod) >= enough}

    def _serving(self, model: str | None) -> _Serving:
        pods = self._fleet.serving(model)
        known = self._candidates.get(model)
        if known is None or known.pods is not pods:
            shortest = min(map(_context, pods), default=math.inf)
            known = self._candidates[model] = _Serving(pods, {pod.id: pod for pod in pods}, shortest)
        return known

    async def choose(self, request: Request) -> Ticket:
        """Waits while the request is held. The ticket is not placed if its pods have all left meanwhile."""
        ticket = self.dispatcher.choose(request, time.monotonic())
        if ticket.held:
            released = self._held[ticket] = asyncio.get_running_loop().create_future()
            try:
                await released
            except asyncio.CancelledError:
                ticket.finish(time.monotonic(), failed=True)
                raise
            finally:
                del self._held[ticket]
        return ticket

    async def check_prefill(self, ticket: Ticket, prompt: Prompt) -> None:
        """An answer that is not streamed has no first byte, so the end of its prefill is read from the index."""
        with contextlib.suppress(ScorerUnavailable):
            while ticket.check_after is not None:
                await asyncio.sleep(ticket.check_after)
                ticket.scored(await self._scorer.score(prompt, [ticket.pod]), time.monotonic())

    async def notice(self, scores: Sequence[PodScore]) -> None:
        """The first hit on a cache must not wait for the next listing to tell of its rank and block size."""
        if scores and (best := scores[0]).cached_tokens and (best.pod, best.rank) not in self._listed:
            self._listed.add((best.pod, best.rank))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._indexer_timeout):
                    await self._read_listing()

    async def run(self) -> None:
        while True:
            await self._read_listing()
            await asyncio.sleep(max(_LISTING_SECONDS, len(self.ranks) / _LISTED_PODS_RATE))

    async def _read_listing(self) -> None:
        with contextlib.suppress(ScorerUnavailable):
            self._learn(await self._scorer.list_pods())

    def _learn(self, listing: Sequence[PodStatus]) -> None:
        self._listed &= {(status.pod, status.rank) for status in listing}
        self._listed |= {(status.pod, status.rank) for status in listing if status.block_size}
        by_pod: defaultdict[str, dict[int, PodStatus]] = defaultdict(dict)
        for status in listing:
            by_pod[status.pod][status.rank] = status
        self._compare_names(set(by_pod))
        for pod in self._fleet.pods.values():
            self._indexed_ranks[pod.id] = max(by_pod[pod.id], default=0) + 1
            self._set_ranks(pod)
            for rank, status in by_pod[pod.id].items():
                if status.block_size and rank < self.ranks[pod.id]:
                    self.dispatcher.set_block_size(pod.id, rank, status.block_size)

    def _compare_names(self, listed: set[str]) -> None:
        """A score counts only under the router's own name for its pod. One listing may just be behind."""
        unlisted, unknown = self._fleet.pods.keys() - listed, listed - self._fleet.pods.keys()
        if unknown and (still_unlisted := unlisted & self._unlisted):
            log.warning(
                "the indexer lists no pod %s, so its hits are only estimated. If that is its %s, give both one address",
                min(still_unlisted),
                min(unknown),
            )
        self._unlisted = unlisted

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change in (Change.MODELS, Change.REMOVED):
            self._candidates.clear()
        if change is Change.REMOVED:
            self.ranks.pop(pod.id, None)
            self._indexed_ranks.pop(pod.id, None)
            self.dispatcher.remove_pod(pod.id)
            return
        self._set_ranks(pod)
        if change is Change.LOAD:
            for rank, load in pod.load.items():
                if rank < self.ranks[pod.id]:
                    self.dispatcher.set_engine_load(pod.id, rank, load)

    def _set_ranks(self, pod: Pod) -> None:
        ranks = pod.spec.ranks
        # An engine whose metrics lack rank 0 is part of a group in which each has an HTTP port of its own.
        if not pod.load or 0 in pod.load:
            ranks = max(ranks, max(pod.load, default=0) + 1, self._indexed_ranks.get(pod.id, 1))
        if ranks != self.ranks.get(pod.id):
            self.ranks[pod.id] = ranks
            self.dispatcher.set_pod(pod.id, ranks)

    def _wake(self, at: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(max(0.0, at - time.monotonic()), self._release)

    def _release(self) -> None:
        self._timer = None
        for ticket in self.dispatcher.release(time.monotonic()):
            released = self._held.get(ticket)
            if released is not None and not released.done():
                released.set_result(None)


def _context(pod: Pod) -> float:
    return (pod.models and pod.models.max_model_len) or math.inf
