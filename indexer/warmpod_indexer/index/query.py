"""One prompt, scored against the caches that serve its model."""

import random
from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter

from warmpod_indexer.index.events import GPU
from warmpod_indexer.index.hits import Matches, Runs
from warmpod_indexer.index.plan import Chain, Member, QueryPlan
from warmpod_indexer.index.tables import SharedTables
from warmpod_indexer.keys import every, packed_keys
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodScore, PodState, best_pods

_RECOVERING = PodState.RECOVERING
_cached_tokens = attrgetter("cached_tokens")


class _Matches(dict[int, Mapping[int, Runs]]):
    """One chain's runs on each table, looked up for each stride when it is first asked for."""

    def __init__(self, shared: SharedTables, keys: bytes, only: list[Member] | None) -> None:
        self._shared, self._keys, self._only = shared, keys, only

    def __missing__(self, stride: int) -> Mapping[int, Runs]:
        table, ids = self._shared.by_stride.get(stride), None
        if self._only is not None:
            places = [sized for member in self._only for sized in member.cache.tables.by_place.values()]
            ids = [sized.blocks.id for sized in places if sized.stride == stride]
        runs = self[stride] = {} if table is None else table.match(every(self._keys, stride), ids)
        return runs


class IndexQuery:
    def __init__(self, shared: SharedTables, plan: QueryPlan, prompt: Prompt) -> None:
        self._shared, self._plan, self._length = shared, plan, len(prompt.tokens)
        can_hit = prompt.reads_cache and not prompt.estimated
        self._keys = {
            chain: packed_keys(prompt, chain.root, chain.unit, chain.lookahead)
            for chain in plan.by_chain
            if chain.unit and can_hit
        }

    def matches(self, pods: Collection[str] | None) -> Iterator[tuple[Chain, list[Member], Matches]]:
        for chain, members in (self._plan.by_chain if pods is None else self._plan.members(pods)).items():
            matches = _Matches(self._shared, self._keys.get(chain, b""), None if pods is None else members)
            yield chain, members, matches.__getitem__

    def scores(self, pods: Collection[str] | None) -> list[PodScore]:
        scores, length = [], self._length
        for chain, members, matches in self.matches(pods):
            plain, unit, most = matches(1), chain.unit, max(0, length - 1) // (chain.unit or 1)
            for _, _, cache, rules in members:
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

    def best(self, limit: int, also: Collection[str], dice: random.Random) -> list[PodScore]:
        """Scores the pods whose blocks reach furthest into the prompt, and more only while another could beat them."""
        count = limit
        while True:
            pods, others_reach = self._furthest(count, dice)
            if not others_reach:
                pods.update(self._plan.sample(limit, dice))  # All the rest tie, with no hit.
            scores = self.scores(pods.union(also))
            if not others_reach or len({score.pod for score in scores if score.cached_tokens >= others_reach}) >= limit:
                return best_pods(scores, limit, also, dice)
            count *= 4

    def _furthest(self, count: int, dice: random.Random) -> tuple[set[str], int]:
        """The pods of the `count` furthest tables of each kind, and the longest hit that any other pod could have."""
        pods: set[str] = set()
        others_reach = 0
        for (chain, stride), owners in self._plan.owners.items():
            keys = every(self._keys.get(chain, b""), stride)
            tables, next_end = self._shared.by_stride[stride].furthest(keys, count, dice.getrandbits(64))
            pods.update([owners[table] for table in tables if table in owners])
            size = stride * chain.unit
            if next_end * size == self._length and chain not in self._plan.offloading:
                next_end -= 1  # The engine computes the last token, and so the last block.
            others_reach = max(others_reach, next_end * size)
        return pods, others_reach
