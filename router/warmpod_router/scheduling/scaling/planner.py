"""Follows the scheduler's requests, and keeps the figures for autoscalers up to date."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator

from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodState
from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.queue import HoldQueue
from warmpod_router.scheduling.scaling.demand import IDLE_SECONDS, Demand, Share
from warmpod_router.scheduling.scaling.recent import HORIZON_SECONDS, RecentPrefixes, ReturnOdds, Turn
from warmpod_router.scheduling.scaling.survey import PoolName, Survey
from warmpod_router.scheduling.scaling.turnover import Turnover
from warmpod_router.scheduling.state.ledger import Ledger
from warmpod_router.scheduling.state.speeds import Pool
from warmpod_router.scheduling.state.target import Target

UPDATE_SECONDS, SURVEY_SECONDS = 1.0, 5.0
_SWAMPED_SECONDS = 10.0
_OTHER_HOLDERS = 3
_MOST_MODELS = 1024
_MOST_UNASSIGNED = 2**14
_LONGEST_SALT = 256  # A salt is kept with its prompt, and clients choose its length.

PromptOf = Callable[[int], Prompt | None]
"""A leg's token ids, while it is being submitted."""


class _Model:
    def __init__(self) -> None:
        self.demands: dict[PoolName, Demand] = {}
        self.share = Share()
        self.first_odds, self.later_odds = ReturnOdds(), ReturnOdds()


class ScalingPlanner:
    def __init__(
        self, ledger: Ledger, queue: HoldQueue, prompt_of: PromptOf | None = None, max_token_bytes: int = 0
    ) -> None:
        """With `prompt_of`, recent prompts are kept for warming."""
        self._ledger, self._queue, self._prompt_of = ledger, queue, prompt_of
        self.recent = RecentPrefixes(ledger.memory.block_size, max_token_bytes)
        self.survey, self.turnover = Survey(0.0), Turnover()
        self._models: dict[str, _Model] = {}
        self._unassigned: dict[int, Turn] = {}
        self.turned_away = 0
        """Requests since the last update that were refused before their model was known."""
        self._updated_at: float | None = None

    def wanted(self) -> dict[PoolName, int]:
        return {name: each.wanted for model in self._models.values() for name, each in model.demands.items()}

    def asked_for(self, model: str, now: float) -> bool:
        """A request has found no pod. Returns whether the model has ever had one."""
        for demand in self._models[model].demands.values() if model in self._models else ():
            demand.asked_at, demand.wanted = now, max(1, demand.wanted)
        return model in self._models

    def arrived(self, match: PrefixMatch, best: Candidate, now: float) -> None:
        """A request has come, which may yet be held or refused."""
        request, model = match.request, self._model_of(best.target.pool, now)
        if best.target.memory_share(match.tokens) > 1:
            return  # No number of pods would serve it.
        found = self.recent.find(match.keys if request.prompt and request.prompt.reads_cache else match.keys[:0])
        top = request.scores[0] if request.scores else None
        # What a pod has offloaded needs no room in its cache.
        offloaded = top is not None and top.tiers.get("gpu", 0) != top.cached_tokens
        used = [] if offloaded else [(tokens, now - run.turn.at) for run, tokens in found.path]
        for demand in model.demands.values():
            demand.offered(match.tokens, max(found.tokens, best.cached, top.cached_tokens if top else 0), used, now)
        if not found.sampled:
            return
        if before := found.continued:
            before.odds.returned(now - before.at)
        (odds := model.later_odds if before else model.first_odds).left()
        turn = Turn(request.leg, now, odds, before is None, {}, request.may_split and self._ledger.has_roles)
        if best.state is not PodState.EXACT or not match.has_tokens:
            known = reversed(found.path[-1][0].turn.holders.items()) if found.path else iter(())
            turn.holders = {each: min(depth, found.tokens) for _, (each, depth) in zip(range(3), known, strict=False)}
        for score in (request.scores or ())[: _OTHER_HOLDERS + 1]:
            if score.cached_tokens and (target := self._ledger.target(score.pod, score.rank)):
                turn.holders[target] = score.cached_tokens
        prompt = self._prompt_of(request.leg) if self._prompt_of and match.has_tokens and not request.variants else None
        is_kept = prompt is not None and not prompt.media and len(prompt.salt or "") <= _LONGEST_SALT
        self.recent.add(found, turn, prompt if is_kept else None)
        self._unassigned[request.leg] = turn
        if len(self._unassigned) > _MOST_UNASSIGNED:
            del self._unassigned[next(iter(self._unassigned))]

    def assigned(self, match: PrefixMatch, chosen: list[Candidate], now: float) -> None:
        """`chosen` has the target that answers, and then the one that prefills if that is another."""
        pool = chosen[-1].target.pool
        self._model_of(pool, now).demands[pool.model, pool.role].placed_work += chosen[-1].work
        if turn := self._unassigned.pop(match.request.leg, None):
            turn.served_by = tuple([each.target for each in chosen])
            turn.holders |= dict.fromkeys(turn.served_by, match.tokens)

    def take_survey(self, open_pods: Container[str], now: float) -> Iterator[None]:
        """Yields now and then, so that its caller can do other work."""
        self.recent.expire(now)
        self._unassigned = {leg: turn for leg, turn in self._unassigned.items() if now - turn.at < HORIZON_SECONDS}
        targets = [each for each in self._ledger.targets() if each.pod in open_pods]
        self.turnover.update(targets, not len(self.recent), now)
        survey = Survey(now, open_pods, self.turnover.outdated_pods())
        routers = {name: model.share.routers for name, model in self._models.items()}
        yield from survey.fill(self.recent, routers)
        self.survey = survey

    def update(self, now: float) -> None:
        elapsed, self._updated_at = 0.0 if self._updated_at is None else now - self._updated_at, now
        members: defaultdict[PoolName, list[Target]] = defaultdict(list)
        for target in self._ledger.targets():
            target.drop_stale_metrics(now)  # A pod that is down would otherwise keep its last queue.
            members[target.pool.model, target.pool.role].append(target)
        for (name, _), targets in members.items():
            if name:
                self._model_of(targets[0].pool, now)
        self._count_turned_away()
        held = Counter([each.best.target.pool.model for each in self._queue.legs.values()])
        for name, model in self._models.items():
            everyone = [target for pool in model.demands for target in members[pool]]
            model.share.measure(everyone, elapsed)
            for pool, demand in model.demands.items():
                demand.advance(members[pool], elapsed)
            waiting = held[name] * model.share.routers_lately + sum(
                [each.engine.waiting for each in everyone if each.engine]
            )
            is_busy = bool(waiting) or any(each.running for each in everyone)
            for pool, demand in model.demands.items():
                demand.asked_at = now if is_busy else demand.asked_at
                demand.settle(self._pods_needed(model, demand, members[pool], waiting, now), now)

    def _count_turned_away(self) -> None:
        """They are taken to be like the other requests."""
        count, self.turned_away = self.turned_away, 0
        models = [list(model.demands.values()) for model in self._models.values()] if count else []
        total = sum(demands[0].requests_per_second for demands in models)
        for demands in models if total else ():
            for demand in demands:
                demand.offered_typical(count * demands[0].requests_per_second / total)

    def _pods_needed(self, model: _Model, demand: Demand, targets: list[Target], waiting: float, now: float) -> float:
        pool, pods = demand.pool, len({target.pod for target in targets})
        if now - demand.asked_at > IDLE_SECONDS:
            return 0.0
        if not targets:
            return 0.5
        # A router that has just started knows too little to give a pod away. It keeps to the number that it found,
        # since an autoscaler that adds a margin would otherwise add it again and again.
        demand.first_pods = demand.first_pods or pods
        least = demand.first_pods if now - demand.started_at < IDLE_SECONDS else 0.5
        if not pool.measured:
            # Swamped pods give no clean timing. More pods end that, and then the load can be priced.
            if sum([each.engine.waiting for each in targets if each.engine]) < len(targets):
                demand.coped_at = now
            return 2 * pods if now - demand.coped_at > _SWAMPED_SECONDS else least
        totals = [sum(column) for column in zip(*[each.placed.means for each in model.demands.values()], strict=True)]
        shares = [own / total if total else 1.0 for own, total in zip(demand.placed.means, totals, strict=True)]
        working_set = self.survey.tokens[pool.model, pool.role]
        needed = demand.targets_needed(targets, shares, model.share, waiting, working_set)
        return max(least, needed * pods / len(targets))

    def _model_of(self, pool: Pool, now: float) -> _Model:
        if (model := self._models.get(pool.model)) is None:
            if len(self._models) >= _MOST_MODELS:
                del self._models[min(self._models, key=self._asked_at)]
            model = self._models[pool.model] = _Model()
        if (demand := model.demands.get((pool.model, pool.role))) is None:
            demand = model.demands[pool.model, pool.role] = Demand(pool, now)
        demand.pool = pool
        return model

    def _asked_at(self, model: str) -> float:
        return max(each.asked_at for each in self._models[model].demands.values())
