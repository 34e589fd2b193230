"""Held legs in a fleet that changes, pools, and fallbacks."""

import random
from collections import Counter

import pytest

from tests.router.scheduling.harness import Harness
from warmpod_router.scheduling.policies import POLICIES
from warmpod_router.scheduling.policies.fastest import Fastest


def crowded(pods, held, tokens=10_000):
    fleet = Harness(pods)
    fleet.serve(4000)
    legs = [fleet.choose(tokens) for _ in range(len(pods) + held)]
    assert fleet.held_count == held
    return fleet, legs


def run_until(fleet, at):
    while fleet.held_count and fleet.scheduler.wake_at <= at:
        fleet.wake()


@pytest.mark.parametrize("joining", ["b", "bcdefgh"])
def test_pods_that_join_take_their_share_of_the_held_legs(joining):
    fleet, legs = crowded("a", 63)
    for pod in joining:
        fleet.set_pod(pod)
    run_until(fleet, fleet.now + 60)
    taken = Counter(leg.pod for leg in legs)
    assert all(abs(taken[pod] - 64 / len(fleet.pods)) <= 2 for pod in fleet.pods)


def test_a_pod_that_joins_is_found_from_behind_legs_that_cannot_use_it():
    fleet = Harness("a")
    fleet.serve(4000)
    bound = [fleet.choose(10_000, to="a") for _ in range(20)]
    free = fleet.choose(10_000)
    fleet.set_pod("b")
    run_until(fleet, fleet.now + 3)
    assert (free.pod, bound[-1].held) == ("b", True)


@pytest.mark.parametrize("leaves", [False, True])
def test_held_legs_stay_held_when_their_pod_is_lost(leaves):
    fleet, legs = crowded("abc", 150)
    fleet.set_pod("a", ranks=0 if leaves else 1, eligible=False)
    run_until(fleet, fleet.now + 0.3)
    assert fleet.held_count == 150
    assert {held.best.target.pod for held in fleet.scheduler.queue.legs.values()} == {"b", "c"}
    run_until(fleet, fleet.now + 100)
    assert {leg.pod for leg in legs[3:]} == {"b", "c"}


def test_the_work_for_a_request_does_not_grow_with_those_held(monkeypatch):
    calls = Counter()
    for name in ("price", "hold"):
        method = getattr(Fastest, name)
        monkeypatch.setattr(Fastest, name, lambda *args, m=method, n=name: calls.update([n]) or m(*args))

    def work_behind(held):
        fleet, _ = crowded("ab", held)
        calls.clear()
        for _ in range(10):
            fleet.choose(10_000)
            run_until(fleet, fleet.now + 0.7)
        return calls.total()

    assert work_behind(4000) < 1.5 * work_behind(200)


def test_the_load_ahead_of_a_leg_is_that_of_the_legs_before_it():
    dice, (fleet, _) = random.Random(0), crowded("ab", 0)
    legs = [fleet.choose(dice.randrange(4000, 30_000)) for _ in range(80)]
    for leg in dice.sample([leg for leg in legs if leg.held], 20):
        leg.finish(fleet.now)
    queue = fleet.scheduler.queue
    for held in queue.legs.values():
        target = held.best.target
        before = [other for other in queue.legs.values() if other.best.target is target and other.place < held.place]
        load = queue.load_before(held.place, target)
        assert (load.requests, load.context_tokens) == (len(before), sum(other.match.tokens for other in before))


def test_what_one_pool_learns_does_not_reach_another():
    fleet = Harness("a")
    fleet.set_pod("b", pool="embedding")
    before = fleet.terms(1000, to="b")
    for _ in range(10):
        fleet.serve(8000, to="a", pace=20, output=900)
    assert fleet.terms(1000, to="b") == before
    assert fleet.target("a").pool.output_tokens.value == 900
    fleet.set_pod("a", pool="embedding")
    assert fleet.terms(1000, to="a")["a"] == before["b"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("pods", "ranks", "asked"), [(6, 1, 4), (6, 4, 4), (3, 2, 5), (100, 2, 60)])
def test_fallbacks_are_as_many_distinct_pods_as_asked(policy, pods, ranks, asked):
    fleet = Harness([], policy)
    for number in range(pods):
        fleet.set_pod(f"pod-{number}", ranks)
    for _ in range(3):
        leg = fleet.choose(100, fallbacks=asked)
        assert len({leg.pod, *leg.fallbacks}) == 1 + len(leg.fallbacks) == min(pods, 1 + asked)
