"""The order in which tenants' held legs leave, on one pod that is kept full."""

from collections import Counter

import pytest

from tests.router.scheduling.harness import Harness
from warmpod_router.scheduling.messages import TenantShare, Usage

POLICIES = ["fastest", "round-robin"]
CHAT, BATCH = TenantShare("chat", priority=10), TenantShare("batch")


class Pod:
    """Prefills what it is sent, one leg at a time, and answers with one token."""

    def __init__(self, policy="fastest"):
        self.harness, self.legs = Harness("a", policy), []

    def send(self, tenant, count, tokens=2000, cached=0):
        for _ in range(count):
            leg = self.harness.choose(tokens, {"a": cached}, tenant=tenant, max_tokens=1)
            self.legs.append((leg, tenant.name, tokens, cached))

    @property
    def queued(self):
        return [each for each in self.legs if each[0].placed]

    def serve(self, count):
        """Returns the tenants' names, in the order of service."""
        harness, names, queue = self.harness, [], []
        while len(names) < count:
            queue += [each for each in self.queued if each not in queue]
            if not queue or harness.scheduler.wake_at <= harness.now:
                harness.now += 1e-3
                harness.wake()
                continue
            leg, name, tokens, cached = served = queue.pop(0)
            self.legs.remove(served)
            harness.now += harness.target("a").pool.prefill_work(cached, tokens)
            leg.first_token(harness.now)
            leg.finish(harness.now, Usage(tokens, 1, cached))
            names.append(name)
        return names


@pytest.mark.parametrize("policy", POLICIES)
def test_a_long_prompt_of_a_higher_priority_passes_short_ones(policy):
    pod = Pod(policy)
    pod.send(BATCH, 200, tokens=300)
    in_engine = len(pod.queued)
    pod.send(CHAT, 1, tokens=20_000)
    assert 0 < in_engine * 300 < 8192
    assert pod.serve(201).index("chat") == in_engine


@pytest.mark.parametrize("policy", POLICIES)
def test_weights_decide_the_shares_and_connections_do_not(policy):
    pod = Pod(policy)
    pod.send(TenantShare("light"), 500)
    pod.send(TenantShare("heavy", weight=3), 100)
    pod.serve(len(pod.queued))
    assert Counter(pod.serve(100))["heavy"] == pytest.approx(75, abs=2)


def test_a_cache_hit_is_cheap():
    pod = Pod()
    pod.send(TenantShare("cold"), 50, tokens=3200)
    pod.send(TenantShare("warm"), 200, tokens=3200, cached=2880)
    pod.serve(50)
    assert Counter(pod.serve(110))["warm"] == pytest.approx(100, abs=3)


def test_idle_time_earns_no_credit():
    pod, early, late = Pod(), TenantShare("early"), TenantShare("late")
    pod.send(late, 1)
    pod.send(early, 200)
    pod.serve(100)
    pod.send(late, 100)
    assert Counter(pod.serve(60))["late"] == pytest.approx(30, abs=3)


@pytest.mark.parametrize(("chat_is_active", "most"), [(False, 51), (True, 47)])
def test_seats_are_left_free_only_for_a_priority_that_is_in_use(chat_is_active, most):
    harness = Harness("a")
    if chat_is_active:
        harness.serve(100, tenant=CHAT)
    running = harness.decoding("a", 60, tenant=BATCH)
    for kv_usage in (0.1, 0.11):
        harness.measure("a", running=50, waiting=10, kv_usage=kv_usage)
    for leg in running[:20]:
        leg.finish(harness.now)
    placed = [harness.choose(10, tenant=BATCH).placed for _ in range(20)]
    assert 40 + sum(placed) == most
    assert not chat_is_active or harness.choose(10, tenant=CHAT).placed
