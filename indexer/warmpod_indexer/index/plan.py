"""The caches that serve one model, arranged so that a score need not visit them all."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from warmpod_indexer.index.cache import PodCache
from warmpod_indexer.index.events import GPU
from warmpod_indexer.index.hits import HitRules


class Chain(NamedTuple):
    """Caches that agree on these share one chain of keys for a prompt."""

    root: int
    unit: int
    lookahead: int


class Member(NamedTuple):
    number: int
    """Its place in the plan, which orders equal scores."""
    chain: Chain
    cache: PodCache
    rules: HitRules


class QueryPlan:
    """It holds for as long as the shared tables' version does."""

    def __init__(self, members: list[Member]) -> None:
        self.by_chain = by_chain(members)
        self.by_pod: dict[str, list[Member]] = {}
        self.owners: defaultdict[tuple[Chain, int], dict[int, str]] = defaultdict(dict)
        """For each chain and stride, the pod of each block table."""
        self.offloading: set[Chain] = set()
        """The chains with a tier other than the GPU, whose hit may include a prompt's last token."""
        for member in members:
            self.by_pod.setdefault(member.cache.pod, []).append(member)
            for place, sized in member.cache.tables.by_place.items():
                self.owners[member.chain, sized.stride][sized.blocks.id] = member.cache.pod
                if place.medium != GPU:
                    self.offloading.add(member.chain)
        self._pods = list(self.by_pod)

    def members(self, pods: Iterable[str]) -> Mapping[Chain, list[Member]]:
        """In the plan's own order."""
        found = by_chain(sorted([member for pod in set(pods) for member in self.by_pod.get(pod, ())]))
        return {chain: found[chain] for chain in self.by_chain if chain in found}

    def sample(self, count: int, dice: random.Random) -> list[str]:
        return dice.sample(self._pods, min(count, len(self._pods)))


def by_chain(members: Iterable[Member]) -> dict[Chain, list[Member]]:
    chains: dict[Chain, list[Member]] = {}
    for member in members:
        chains.setdefault(member.chain, []).append(member)
    return chains
