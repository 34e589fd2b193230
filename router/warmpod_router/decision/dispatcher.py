"""The one object that the router and the simulator drive."""

import functools
import math
import random
from collections.abc import Callable, Iterable, Sequence

from warmpod_indexer.pods import EngineLoad
from warmpod_indexer.scores import PodState
from warmpod_proto.runtime.errors import ApiError
from warmpod_router.decision import fastest, holding
from warmpod_router.decision.account import SeenPrefixes, TokenAccount
from warmpod_router.decision.explanation import Divergence, Explanation, PodExplanation
from warmpod_router.decision.holding import Claims, HoldQueue, Waiter
from warmpod_router.decision.ledger import Entry
from warmpod_router.decision.memory import PrefixMemory
from warmpod_router.decision.offers import Offer, Survey
from warmpod_router.decision.policies import POLICIES
from warmpod_router.decision.request import Request
from warmpod_router.decision.rules import Terms
from warmpod_router.decision.settings import DecisionSettings
from warmpod_router.decision.speeds import Typical
from warmpod_router.decision.target import Load, SharedLoad, Target
from warmpod_router.decision.ticket import Ticket
from warmpod_router.decision.timing import Timer

_FALLBACKS = 2
_LONGEST_HOLD_SECONDS = 60.0  # Requests that are never held could otherwise keep a pod full for ever.
_REPRICE_SECONDS = 0.1
_REPRICED_AT_ONCE = 4
_PAUSE_PER_WAITER = 20e-6  # A release walks the whole line. Pausing in proportion bounds its share of the CPU.


class Dispatcher:
    """Chooses a target for each request, by the policy in `settings`.

    It calls `wake(at)` when it wants `release` to be called at that time. Each call replaces the one before.
    """

    def __init__(
        self, settings: DecisionSettings, wake: Callable[[float], object], block_size: int = 16, seed: int | None = None
    ) -> None:
        self.account = TokenAccount()
        self._settings = settings
        self._policy = POLICIES[settings.policy]
        self._wake = wake
        self._pods: dict[str, list[Target]] = {}
        self._timers: dict[Target, Timer] = {}
        self._with_peers: list[Target] = []
        self._typical = Typical()
        self._memory = PrefixMemory(block_size)
        self._seen = SeenPrefixes(block_size)
        self._held = HoldQueue()
        self._dice = random.Random(seed)
        self._wake_at = math.inf
        self._released_at = -math.inf

    @property
    def held_count(self) -> int:
        return len(self._held)

    def targets(self) -> list[Target]:
        return list(self._timers)

    def set_pod(self, pod: str, ranks: int = 1) -> None:
        known = self._pods.setdefault(pod, [])
        while len(known) < ranks:
            known.append(Target(pod, len(known), self._typical))
            self._timers[known[-1]] = Timer(known[-1])
        while len(known) > ranks:
            gone = known.pop()
            gone.removed = True
            self._memory.forget(gone)
            del self._timers[gone]
        self._typical.targets = len(self._timers)

    def remove_pod(self, pod: str) -> None:
        self.set_pod(pod, 0)
        del self._pods[pod]

    def set_block_size(self, pod: str, rank: int, block_size: int | None) -> None:
        if target := self._target(pod, rank):
            target.block_size = block_size

    def set_engine_load(self, pod: str, rank: int, load: EngineLoad) -> None:
        if target := self._target(pod, rank):
            target.measured(load)

    def shared_load(self, now: float) -> list[SharedLoad]:
        """This router's requests, for `set_peer_load` of the others."""
        return [target.share(now) for target in self._timers if target.in_flight]

    def set_peer_load(self, loads: Iterable[SharedLoad], now: float, age: float = 0.0) -> None:
        """Replaces what is known of all other routers' requests. They reported `age` seconds ago."""
        for target in self._with_peers:
            target.peers = Load()
        self._with_peers = []
        for load in loads:
            if found := self._target(load.pod, load.rank):
                found.peers.add(load, now - age)
                self._with_peers.append(found)

    def choose(self, request: Request, now: float) -> Ticket:
        """A placed or a held ticket. Raises `ApiError` if there is no pod, or no room to hold the request."""
        self._memory.expire(now)
        survey = Survey(request, self._pods, self._memory)
        if not (offers := self._offers(survey, now)):
            raise ApiError(503, "No pod can serve this request.", code="no_pod_available")
        ticket = Ticket(survey.tokens, self._changed)
        holds = self._policy.rule is None and self._settings.max_held > 0 and not request.retry
        cheapest = min([offer.work * offer.target.speeds.prefill for offer in offers]) if holds else -math.inf
        place = self._held.place_for(cheapest, now)
        claims = self._held.claims_before(place, now)
        ranked = self._rank(survey, offers, claims, now)
        delay = self._delay(survey, ranked[0], claims, now) if holds else 0
        if delay <= 0:
            self._place(ticket, survey, ranked, now)
        elif len(self._held) < self._settings.max_held:
            self._held.add(Waiter(ticket, survey, ranked[0], now, now, place))
            self._wake_by(now + delay)
        else:
            message = f"The pods are busy, and {len(self._held)} requests already wait in the router (--max-held)."
            raise ApiError(429, message, code="overloaded", headers={"Retry-After": str(self._held.retry_after(now))})
        return ticket

    def release(self, now: float) -> list[Ticket]:
        """The tickets that are held no longer. One that is not placed has lost all its pods."""
        self._wake_at, self._released_at = math.inf, now
        self._memory.expire(now)
        released, claims, spare, soonest = [], Claims(now), _REPRICED_AT_ONCE, math.inf
        for waiter in self._held:
            survey = waiter.survey
            overdue = now - waiter.since > _LONGEST_HOLD_SECONDS
            delay = 0 if overdue or waiter.offer.target.removed else self._delay(survey, waiter.offer, claims, now)
            if delay <= 0 or (spare and now - waiter.priced_at > _REPRICE_SECONDS):
                spare -= delay > 0
                ranked = self._rank(survey, self._offers(survey, now, waiter.offer.target), claims, now)
                if overdue or not ranked or (delay := self._delay(survey, ranked[0], claims, now)) <= 0:
                    self._held.remove(waiter.ticket, now)
                    released.append(waiter.ticket)
                    if ranked:
                        self._place(waiter.ticket, survey, ranked, now)
                    continue
                waiter.offer, waiter.priced_at = ranked[0], now
            claims.add(waiter)
            soonest = min(soonest, delay)
        self._wake_by(now + soonest)
        return released

    def explain(self, request: Request, now: float) -> Explanation:
        """Prices every candidate as if the request came now, and books nothing."""
        self._memory.expire(now)
        survey = Survey(request, self._pods, self._memory)
        offers = survey.offers(survey.all_targets(), now)
        cheapest = min((offer.work * offer.target.speeds.prefill for offer in offers), default=0)
        claims = self._held.claims_before(self._held.place_for(cheapest, now), now)
        priced = zip(self._terms(survey, offers, claims, now), offers, strict=True)
        pods = [
            PodExplanation(
                pod=offer.target.pod,
                rank=offer.target.rank,
                state=offer.state,
                cached_tokens=offer.cached,
                in_flight=offer.target.running,
                queued_tokens=offer.target.queued_tokens + offer.target.peers.queued_tokens,
                cost=sum(terms),
                terms=dict(zip(self._policy.terms, terms, strict=True)),
                chosen=position == 0,
            )
            for position, (terms, offer) in enumerate(sorted(priced, key=_order))
        ]
        divergence = None
        if offers and request.prompt:
            longest = max(offers, key=lambda offer: offer.cached)
            target, size = longest.target, longest.target.block_size or survey.block_size
            divergence = Divergence(
                pod=target.pod, rank=target.rank, token=longest.cached, block=longest.cached // size, block_size=size
            )
        return Explanation(policy=self._settings.policy, prompt_tokens=survey.tokens, pods=pods, divergence=divergence)

    def _target(self, pod: str, rank: int) -> Target | None:
        ranks = self._pods.get(pod, ())
        return ranks[rank] if 0 <= rank < len(ranks) else None

    def _offers(self, survey: Survey, now: float, favourite: Target | None = None) -> list[Offer]:
        match self._policy.considers:
            case "promising":
                targets = survey.promising(self._dice)
            case "longest-idle":
                targets = survey.longest_idle()
            case "all":
                targets = survey.all_targets()
        if favourite and not favourite.removed and favourite not in targets:
            targets.append(favourite)
        return survey.offers(targets, now)

    def _terms(self, survey: Survey, offers: Sequence[Offer], claims: Claims, now: float) -> list[Terms]:
        if not offers:
            return []
        rule = self._policy.rule
        return rule(survey, offers) if rule else fastest.terms(survey, offers, claims, self._typical, now)

    def _rank(self, survey: Survey, offers: Sequence[Offer], claims: Claims, now: float) -> list[Offer]:
        priced = zip(self._terms(survey, offers, claims, now), offers, strict=True)
        return [offer for _, offer in sorted(priced, key=_order)]

    def _delay(self, survey: Survey, offer: Offer, claims: Claims, now: float) -> float:
        return holding.delay(survey, offer, claims, self._typical, now)

    def _place(self, ticket: Ticket, survey: Survey, ranked: Sequence[Offer], now: float) -> None:
        offer = ranked[0]
        target, score, prompt = offer.target, offer.score, survey.request.prompt
        best = max(survey.best_hit(), *[other.predicted for other in ranked])
        count_tokens = functools.partial(self._count_tokens, survey, offer, best)
        ticket.entry = Entry(survey, offer, self._timers[target], self._memory, self._typical, count_tokens, now)
        ticket.placed, ticket.pod, ticket.rank, ticket.state = True, target.pod, target.rank, offer.state
        ticket.predicted_tokens = offer.predicted
        ticket.fallbacks = [other.target.pod for other in ranked[1 : 1 + _FALLBACKS] if other.target.pod != target.pod]
        has_tokens = prompt is not None and not prompt.estimated
        if has_tokens and score and score.cached_tokens == offer.cached and not ticket.held_seconds:
            ticket.indexed_tokens = score.cached_tokens
        if score and score.state is not PodState.ESTIMATED:
            target.silence.note_sent(survey.keys, score.seq)

    def _count_tokens(self, survey: Survey, offer: Offer, best: int) -> None:
        """Only for a prompt that its pod has taken: one that was refused was never cached, and so never evicted."""
        prompt = survey.request.prompt
        if prompt is None or prompt.estimated or survey.request.scores is None:
            self.account.not_scorable += survey.tokens
            return
        seen = self._seen.visit(survey.keys, best // survey.block_size) * survey.block_size
        if not prompt.reads_cache:
            seen = 0
        self.account.record(survey.tokens, offer.predicted, best, seen - seen % (offer.target.block_size or 1))

    def _changed(self, ticket: Ticket, now: float) -> None:
        if ticket.held:
            self._held.remove(ticket, now)
        if self._held:
            self._wake_by(now)

    def _wake_by(self, at: float) -> None:
        at = max(at, self._released_at + _PAUSE_PER_WAITER * len(self._held))
        if at < self._wake_at:
            self._wake_at = at
            self._wake(at)


def _order(priced: tuple[Terms, Offer]) -> tuple[float, int]:
    terms, offer = priced
    return sum(terms), offer.target.last_chosen
