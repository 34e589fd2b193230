"""Every publisher's cache, and the scores of a prompt against them."""

import random
from collections import Counter
from collections.abc import Collection, Iterator

from warmpod_indexer.engines import Engine
from warmpod_indexer.index.cache import PodCache
from warmpod_indexer.index.faults import Fault
from warmpod_indexer.index.hits import HitRules
from warmpod_indexer.index.names import ModelNames
from warmpod_indexer.index.plan import Chain, Member, QueryPlan
from warmpod_indexer.index.query import IndexQuery
from warmpod_indexer.index.tables import SharedTables
from warmpod_indexer.pods import ServedModels
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodScore, PodState, best_pods

DEFAULT_MAX_BLOCKS = 100_000_000
_MAX_REMEMBERED_MEMBERS = 250_000


class Index:
    def __init__(self, max_blocks: int = DEFAULT_MAX_BLOCKS, seed: int | None = None) -> None:
        self._dice = random.Random(seed)
        self._shared = SharedTables(max_blocks)
        self._caches: dict[str, dict[int, PodCache]] = {}
        self._models: dict[str, ServedModels] = {}
        self._engines: dict[str, Engine] = {}
        self._plans: dict[str, QueryPlan] = {}
        self._rules: dict[PodCache, HitRules] = {}
        self._planned_at = -1

    @property
    def blocks(self) -> int:
        return self._shared.blocks

    @property
    def faults(self) -> Counter[Fault]:
        """Events that could not be used, by reason."""
        return self._shared.faults

    def add(self, pod: str, rank: int = 0, model: str | None = None) -> PodCache:
        """That publisher's cache, new and `estimated` if there was none. `model` is the base model in its topic."""
        ranks = self._caches.setdefault(pod, {})
        if rank not in ranks:
            ranks[rank] = PodCache(pod, rank, ModelNames(model, self._models.get(pod)), self._shared)
            ranks[rank].engine = self._engines.get(pod) or Engine()
        elif model is not None:
            ranks[rank].model = model
        return ranks[rank]

    def get(self, pod: str, rank: int = 0) -> PodCache | None:
        return self._caches.get(pod, {}).get(rank)

    def caches(self, pod: str | None = None) -> Iterator[PodCache]:
        for ranks in self._caches.values() if pod is None else [self._caches.get(pod, {})]:
            yield from ranks.values()

    def remove(self, pod: str, rank: int | None = None) -> None:
        """Forgets a pod, or one rank of it. It stops scoring at once, and `tidy` gives its memory back."""
        ranks = self._caches.get(pod, {})
        for number in list(ranks) if rank is None else ranks.keys() & {rank}:
            self._rules.pop(ranks[number], None)
            ranks.pop(number).close()
        if not ranks:
            self._caches.pop(pod, None)
        if rank is None:
            self._models.pop(pod, None)
            self._engines.pop(pod, None)

    def set_engine(self, pod: str, engine: Engine) -> None:
        """Says by whose rules the pod's events are read."""
        if self._engines.get(pod) != engine:
            self._engines[pod] = engine
            for cache in self.caches(pod):
                cache.engine = engine

    def set_models(self, pod: str, models: ServedModels) -> None:
        """Says what the pod's `/v1/models` lists. Until then, its topic and events tell what it serves."""
        if self._models.get(pod) != models:
            self._models[pod] = models
            for cache in self.caches(pod):
                cache.set_models(models)

    def tidy(self) -> bool:
        """Purges dropped blocks for about a millisecond, and tells whether more are waiting."""
        return self._shared.tidy()

    def serves(self, model: str) -> bool:
        return bool(self._plan(model).by_pod)

    def score(
        self, prompt: Prompt, pods: Collection[str] | None = None, limit: int | None = None, also: Collection[str] = ()
    ) -> list[PodScore]:
        """The `cached_tokens` that each rank serving the model would report, best first. See `Scorer.score`."""
        query = IndexQuery(self._shared, self._plan(prompt.model), prompt)
        if not limit:
            return query.scores(pods)
        if pods is None:
            return query.best(limit, also, self._dice)
        return best_pods(query.scores(pods), limit, also, self._dice)

    def llm_d_scores(self, prompt: Prompt, pods: Collection[str] | None = None) -> dict[str, float]:
        """llm-d's score: the weighted count of leading blocks, for each pod that has the first. Its best rank counts.

        Blocks have the smallest size among the model's pods, so that their scores compare.
        """
        plan = self._plan(prompt.model)
        sizes = [member.cache.block_size for members in plan.by_chain.values() for member in members]
        block_size = min(filter(None, sizes), default=1)
        scores: dict[str, float] = {}
        for _, members, matches in IndexQuery(self._shared, plan, prompt).matches(pods):
            for _, _, cache, rules in members:
                score = round(rules.weighted_tokens(matches) / block_size, 9)
                if score and cache.state is not PodState.RECOVERING:
                    scores[cache.pod] = max(score, scores.get(cache.pod, 0.0))
        return scores

    def _plan(self, model: str) -> QueryPlan:
        if self._planned_at != self._shared.version or len(self._plans) * len(self._rules) > _MAX_REMEMBERED_MEMBERS:
            self._plans, self._planned_at = {}, self._shared.version
        if (plan := self._plans.get(model)) is None:
            members: list[Member] = []
            for cache in self.caches():
                served, adapter = cache.names.resolve(model)
                if served:
                    if cache not in self._rules or self._rules[cache].version != cache.tables.version:
                        self._rules[cache] = HitRules(cache.layout, cache.tables)
                    chain = Chain(cache.names.root(adapter), cache.layout.unit, cache.layout.lookahead)
                    members.append(Member(len(members), chain, cache, self._rules[cache]))
            plan = QueryPlan(members)
            if members:
                self._plans[model] = plan
        return plan
