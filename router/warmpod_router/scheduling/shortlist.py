"""Which pods of a large fleet are scored and priced, so that a request costs the same at any size."""

import itertools
import random
from collections.abc import Collection, Mapping

from warmpod_router.scheduling.state.memory import PrefixMemory
from warmpod_router.scheduling.state.prefix_tree import Keys
from warmpod_router.scheduling.state.speeds import Pool
from warmpod_router.scheduling.state.target import Target

SMALL_FLEET = 64
"""Up to so many eligible pods, all are scored and priced."""
LONGEST_HITS = 8
"""How many pods the index adds to a shortlist."""

# `benchmarks/large_fleet.py` compares a shortlist of this size with pricing every pod.
_ROUTED_HITS = 3
_RANDOM_PODS, _LEAST_LOADED = 24, 6
_IDLE_PODS = 2


def draw_shortlist(
    keys: Keys,
    eligible: Collection[str],
    pods: Mapping[str, Mapping[int, Target]],
    memory: PrefixMemory,
    dice: random.Random,
) -> list[str]:
    """What the index cannot know to list: the pods that were just sent this prefix, and some with little load."""
    drawn = [target for pod in dice.choices(list(eligible), k=_RANDOM_PODS) for target in pods.get(pod, {}).values()]
    shortlist = []
    for pool in dict.fromkeys([target.pool for target in drawn]):
        by_load = sorted([target for target in drawn if target.pool is pool], key=_load)
        shortlist += [target.pod for target in by_load[:_LEAST_LOADED]]
        shortlist += _next_idle(pool, pods)
    for tree in (memory.in_flight, memory.unannounced, memory.estimated):
        deepest = (target.pod for _, node in reversed(tree.path(keys)) for target in reversed(node.holders))
        shortlist += itertools.islice(deepest, _ROUTED_HITS)
    return [pod for pod in dict.fromkeys(shortlist) if pod in eligible]


def _next_idle(pool: Pool, pods: Mapping[str, Mapping[int, Target]]) -> list[str]:
    idle: list[str] = []
    while pool.idle and len(idle) < _IDLE_PODS:
        pod, _ = pool.idle.popitem(last=False)
        if not all(target.running for target in pods.get(pod, {}).values()):
            idle.append(pod)
    # They go to the back, so that requests that come together get different pods.
    pool.idle.update(dict.fromkeys(idle))
    return idle


def _load(target: Target) -> tuple[int, int]:
    return len(target.queue), target.running
