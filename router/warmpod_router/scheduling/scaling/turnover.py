"""Which pods have just joined, and which a rolling update is about to replace."""

import math
from collections.abc import Collection

from warmpod_router.scheduling.state.target import Target

_PAIRED_SECONDS = 30.0
_ROLLOUT_SECONDS = 1800.0  # How long a new pod may take to start.


class Turnover:
    """A rolling update shows as a pod that goes just as another becomes ready. No autoscaler does that."""

    def __init__(self) -> None:
        self.joined_at: dict[Target, float] = {}
        """Of the targets that take requests."""
        self._left_at: dict[object, float] = {}
        self._rollouts: dict[object, tuple[float, float]] = {}
        """By pool: when the first and the latest of its new pods joined."""

    def update(self, targets: Collection[Target], is_start: bool, now: float) -> None:
        """The pods that a router finds at its start have not joined."""
        before = self.joined_at
        self.joined_at = {each: before.get(each, -math.inf if is_start else now) for each in targets}
        for target, at in before.items():
            if target not in self.joined_at and now - at > _PAIRED_SECONDS:
                self._left_at[_pool(target)] = now
        self._left_at = {pool: at for pool, at in self._left_at.items() if now - at <= _PAIRED_SECONDS}
        self._rollouts = {pool: times for pool, times in self._rollouts.items() if now - times[1] < _ROLLOUT_SECONDS}
        for target, at in self.joined_at.items() if self._left_at else ():
            if now - at <= _PAIRED_SECONDS and (pool := _pool(target)) in self._left_at:
                first = min(at, self._rollouts.get(pool, (at, at))[0])
                # Once a new pod is replaced too, another update has begun.
                is_next = any(
                    first <= was < at - _PAIRED_SECONDS
                    for each, was in before.items()
                    if each not in self.joined_at and _pool(each) == pool
                )
                self._rollouts[pool] = at if is_next else first, now

    def outdated_pods(self) -> frozenset[str]:
        if not (rollouts := self._rollouts):
            return frozenset()
        pools = ((target.pod, at, rollouts.get(_pool(target))) for target, at in self.joined_at.items())
        return frozenset(pod for pod, at, times in pools if times and at < times[0])


def _pool(target: Target) -> object:
    return target.pool.model, target.pool.role
