"""One pass over the recent prefixes: the cache that they take, and what each pod's loss would cost."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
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
    shared: list[Run] = field(default_factory=list)
    """Prefixes from which several prompts go on, or which several pods hold."""

    def fill(self, recent: RecentPrefixes, open_pods: Container[str], routers: Mapping[str, float]) -> Iterator[None]:
        """Yields now and then, so that its caller can do other work. `routers` is `Share.routers`, by model."""
        filled: defaultdict[Target, float] = defaultdict(float)
        for number, run in enumerate(list(recent.newest_first())):
            if number % _SLICE_RUNS == _SLICE_RUNS - 1:
                yield
            turn, chance = run.turn, run.chance(self.at)
            if not turn.served_by:
                continue
            # Every router sees some turns of a long conversation, but only one sees a single request.
            weight = routers.get(turn.served_by[0].pool.model, 1) if turn.is_first and run.uses == 1 else 1
            retention = min(bisect_left(RETENTIONS, self.at - turn.at), len(RETENTIONS) - 1)
            for target in turn.served_by:
                self.tokens[target.pool.model, target.pool.role][retention] += weight * (run.end - run.start)
            held = []
            for target, depth in turn.holders.items():
                if (end := min(depth, run.end)) > run.start and not target.removed:
                    filled[target] += weight * (end - run.start)
                    if filled[target] <= (target.cache_tokens or filled[target]):
                        held.append((end, target))
            copies = [(end, target) for end, target in held if target.pod in open_pods]
            for end, target in held:
                others = [depth for depth, other in copies if other.pod != target.pod]
                alone = min(end, max(others, default=run.start))
                worth = chance * target.pool.prefill_work(alone, end) * target.pool.prefill_pace
                self.loss_seconds[target.pod] += worth
                self.holdings[target].append(Holding(int(weight * (end - run.start)), weight * worth))
            if turn.prompt is None:
                continue
            if len(run.children) > 1 or sum(end == run.end for end, _ in held) > 1:
                self.shared.append(run)
            if not run.children and any(each.removed or each.pod not in open_pods for each in turn.served_by):
                self.orphans.append(run)
