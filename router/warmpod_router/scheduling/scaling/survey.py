"""One pass over the recent prefixes: the cache that they take, and what each pod's loss would cost."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from warmpod_indexer.pods import Role
from warmpod_router.scheduling.scaling.recent import HORIZON_SECONDS, RecentPrefixes, Run
from warmpod_router.scheduling.state.target import Target

RETENTIONS = (0.0, 15.0, 30.0, 60.0, 120.0, 240.0, 480.0, HORIZON_SECONDS)
"""Times for which the caches might keep a prefix after its use."""
_SLICE_RUNS = 500

PoolName = tuple[str, Role]


class Holding(NamedTuple):
    tokens: int
    worth: float
    """The prefill seconds that it is expected to save."""


@dataclass
class Survey:
    at: float
    open_pods: Container[str] = ()
    """Those that take requests."""
    outdated_pods: Collection[str] = ()
    """Those of them that a rolling update has yet to replace."""
    tokens: defaultdict[PoolName, list[float]] = field(
        default_factory=lambda: defaultdict(lambda: [0.0] * len(RETENTIONS))
    )
    """By the shortest retention that keeps them."""
    loss_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By pod: the prefill time of what only it holds, each prefix by its chance of being used again."""
    holdings: defaultdict[Target, list[Holding]] = field(default_factory=lambda: defaultdict(list))
    """Newest first, as far as each cache has room."""
    orphans: list[Run] = field(default_factory=list)
    """Conversations whose pods take no more requests."""
    outdated: list[tuple[float, Run]] = field(default_factory=list)
    """Conversations on outdated pods, each with the prefill seconds that it would take to move."""
    shared: list[Run] = field(default_factory=list)
    """Prefixes that several conversations have in common."""

    def fill(self, recent: RecentPrefixes, routers: Mapping[str, float]) -> Iterator[None]:
        """Yields now and then, so that its caller can do other work. `routers` is `Share.routers`, by model."""
        filled = defaultdict[Target, float](float)
        for number, run in enumerate(list(recent.newest_first())):
            if number % _SLICE_RUNS == _SLICE_RUNS - 1:
                yield
            if not (turn := run.turn).served_by:
                continue
            # Every router sees some turns of a long conversation, but only one sees a single request.
            weight = routers.get(turn.served_by[0].pool.model, 1) if turn.is_first and run.uses == 1 else 1
            retention = min(bisect_left(RETENTIONS, self.at - turn.at), len(RETENTIONS) - 1)
            for target in turn.served_by:
                self.tokens[target.pool.model, target.pool.role][retention] += weight * (run.end - run.start)
            held = {}
            for target, depth in turn.holders.items():
                if (end := min(depth, run.end)) > run.start and not target.removed:
                    filled[target] += weight * (end - run.start)
                    if filled[target] <= (target.cache_tokens or filled[target]):
                        held[target] = end
            self._price(run, held, weight)
            if turn.prompt is not None:
                self._find_work(run, held)

    def is_open(self, target: Target) -> bool:
        return not target.removed and target.pod in self.open_pods

    def stays(self, target: Target) -> bool:
        return self.is_open(target) and target.pod not in self.outdated_pods

    def _price(self, run: Run, held: Mapping[Target, int], weight: float) -> None:
        chance = run.chance(self.at)
        for target, end in held.items():
            copies = [depth for other, depth in held.items() if other.pod != target.pod and self.stays(other)]
            alone = min(end, max(copies, default=run.start))
            worth = chance * target.pool.prefill_work(alone, end) * target.pool.prefill_pace
            self.loss_seconds[target.pod] += worth
            self.holdings[target].append(Holding(int(weight * (end - run.start)), weight * worth))

    def _find_work(self, run: Run, held: Mapping[Target, int]) -> None:
        if run.is_shared:
            self.shared.append(run)
        if run.children or self.stays(home := run.turn.served_by[0]):
            return
        if not self.is_open(home) and not any(end == run.end and self.is_open(each) for each, end in held.items()):
            self.orphans.append(run)
        elif self.outdated_pods:
            copied = max([end for each, end in held.items() if self.stays(each)], default=run.start)
            self.outdated.append((home.pool.prefill_work(copied, run.end) * home.pool.prefill_pace, run))
