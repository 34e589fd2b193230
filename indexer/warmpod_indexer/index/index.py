"""Every publisher's cache, and the scores of a prompt against them."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter
from typing import NamedTuple

from warmpod_indexer.engines import Engine
from warmpod_indexer.index.cache import PodCache
from warmpod_indexer.index.events import GPU
from warmpod_indexer.index.faults import Fault
from warmpod_indexer.index.hits import HitRules, Matches, Runs
from warmpod_indexer.index.names import ModelNames
from warmpod_indexer.index.tables import SharedTables
from warmpod_indexer.keys import block_keys, every, prompt_labels
from warmpod_indexer.pods import ServedModels
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodScore, PodState

DEFAULT_MAX_BLOCKS = 100_000_000
_MAX_REMEMBERED_MEMBERS = 1_000_000
_RECOVERING = PodState.RECOVERING
_cached_tokens = attrgetter("cached_tokens")


class _Chain(NamedTuple):
    """Caches that agree on these share one chain of keys for a prompt."""

    root: int
    unit: int
    lookahead: int


_Plan = dict[_Chain, list[tuple[PodCache, HitRules]]]


class _Matches(dict[int, Mapping[int, Runs]]):
    """One chain's runs on each table, looked up for each stride when it is first asked for."""

    def __init__(self, shared: SharedTables, keys: bytes) -> None:
        self._shared = shared
        self._keys = keys

    def __missing__(self, stride: int) -> Mapping[int, Runs]:
        table = self._shared.by_stride.get(stride)
        runs = self[stride] = {} if table is None else table.match(every(self._keys, stride))
        return runs


class Index:
    def __init__(self, max_blocks: int = DEFAULT_MAX_BLOCKS) -> None:
        self._shared = SharedTables(max_blocks)
        self._caches: dict[str, dict[int, PodCache]] = {}
        self._models: dict[str, ServedModels] = {}
        self._engines: dict[str, Engine] = {}
        self._plans: dict[str, _Plan] = {}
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
        return bool(self._plan(model))

    def score(self, prompt: Prompt, pods: Collection[str] | None = None) -> list[PodScore]:
        """The `cached_tokens` that each rank serving the model would report, best first. `pods` narrows the answer."""
        scores, length = [], len(prompt.tokens)
        for chain, members, matches in self._match(prompt, pods):
            plain, unit, most = matches(1), chain.unit, max(0, length - 1) // (chain.unit or 1)
            for cache, rules in members:
                state = cache.state
                if state is _RECOVERING:
                    tokens, tiers = 0, {}  # Its blocks are kept, but a missed batch may have removed them.
                elif rules.only_table is None:
                    tiers = rules.hit(matches, length, state is PodState.EXACT)
                    tokens = sum(tiers.values())
                else:
                    runs = plain.get(rules.only_table)
                    tokens = min(runs[1], most) * unit if runs and not runs[0] else 0
                    tiers = {GPU: tokens} if tokens else {}
                scores.append(PodScore(cache.pod, cache.rank, tokens, tiers, state, cache.seq))
        scores.sort(key=_cached_tokens, reverse=True)
        return scores

    def llm_d_scores(self, prompt: Prompt, pods: Collection[str] | None = None) -> dict[str, float]:
        """llm-d's score: the weighted count of leading blocks, for each pod that has the first. Its best rank counts.

        Blocks have the smallest size among the model's pods, so that their scores compare.
        """
        sizes = [cache.block_size for members in self._plan(prompt.model).values() for cache, _ in members]
        block_size = min(filter(None, sizes), default=1)
        scores: dict[str, float] = {}
        for _, members, matches in self._match(prompt, pods):
            for cache, rules in members:
                score = round(rules.weighted_tokens(matches) / block_size, 9)
                if score and cache.state is not _RECOVERING:
                    scores[cache.pod] = max(score, scores.get(cache.pod, 0.0))
        return scores

    def _match(
        self, prompt: Prompt, pods: Collection[str] | None
    ) -> Iterator[tuple[_Chain, list[tuple[PodCache, HitRules]], Matches]]:
        wanted = None if pods is None else set(pods)
        labels = prompt_labels(prompt)
        for chain, members in self._plan(prompt.model).items():
            if wanted is not None and not (members := [member for member in members if member[0].pod in wanted]):
                continue
            keys = b""
            if chain.unit and prompt.reads_cache and not prompt.estimated:
                keys = block_keys(chain.root, prompt.tokens, labels, chain.unit, chain.lookahead)
            yield chain, members, _Matches(self._shared, keys).__getitem__

    def _plan(self, model: str) -> _Plan:
        """The caches that serve `model`, by the chain that each needs."""
        if self._planned_at != self._shared.version or len(self._plans) * len(self._rules) > _MAX_REMEMBERED_MEMBERS:
            self._plans, self._planned_at = {}, self._shared.version
        if (plan := self._plans.get(model)) is None:
            plan = {}
            for cache in self.caches():
                served, adapter = cache.names.resolve(model)
                if served:
                    if cache not in self._rules or self._rules[cache].version != cache.tables.version:
                        self._rules[cache] = HitRules(cache.layout, cache.tables)
                    chain = _Chain(cache.names.root(adapter), cache.layout.unit, cache.layout.lookahead)
                    plan.setdefault(chain, []).append((cache, self._rules[cache]))
            if plan:
                self._plans[model] = plan
        return plan
