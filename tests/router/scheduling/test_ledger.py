import random
from typing import get_args

import pytest

from tests.router.scheduling.harness import Harness, text
from warmpod_indexer.scores import PodScore, PodState
from warmpod_router.scheduling.messages import PeersReported, Usage
from warmpod_router.scheduling.policies import PolicyName


def queued(fleet):
    return fleet.explain(1).pods[0].queued_tokens


def test_a_stream_is_queued_until_its_first_byte_and_is_load_until_it_ends():
    fleet = Harness("a")
    leg, target = fleet.choose(1000, {"a": 400}), fleet.target("a")
    assert (target.in_flight, queued(fleet)) == (1, 600)
    leg.first_token(fleet.now)
    assert (target.in_flight, queued(fleet)) == (1, 0)
    leg.finish(fleet.now)
    assert target.in_flight == 0


def test_a_whole_answer_is_queued_for_its_predicted_prefill_time():
    fleet = Harness("a")
    fleet.choose(10_000, stream=False)
    fleet.now += 0.6
    assert queued(fleet) == 10_000
    fleet.now += 0.2
    assert queued(fleet) == 0


def test_a_whole_answer_leaves_the_queue_on_its_store_event():
    fleet = Harness("a")
    leg = fleet.choose(10_000, stream=False)
    for stored, left in [(8192, 10_000), (9984, 0)]:
        fleet.now += leg.check_after
        leg.rescored([PodScore("a", 0, stored, {"gpu": stored}, PodState.EXACT, 2)], fleet.now)
        assert queued(fleet) == left
    assert leg.check_after is None


def test_checks_for_a_store_event_are_few_and_only_for_long_prefills():
    fleet = Harness("a")
    assert fleet.choose(100, stream=False).check_after is None
    assert fleet.choose(10_000).check_after is None
    leg = fleet.choose(10_000, stream=False)
    for _ in range(20):
        leg.rescored([], fleet.now)
    assert leg.check_after is None


def test_routers_see_each_others_load_until_it_is_withdrawn():
    one, other = Harness(), Harness()
    one.choose(20_000, to="a")
    other.send(PeersReported(one.ledger.shared_load(one.now)))
    assert [(pod.pod, pod.in_flight, pod.queued_tokens) for pod in other.explain(100).pods] == [
        ("b", 0, 0),
        ("a", 1, 20_000),
    ]
    assert other.terms(100)["a"]["wait"] > 1
    other.send(PeersReported([]))
    assert other.terms(100)["a"] == other.terms(100)["b"]


def test_requests_that_have_just_ended_are_not_mistaken_for_outside_load():
    fleet = Harness("a")
    for leg in fleet.decoding("a", 5):
        leg.finish(fleet.now)
    fleet.measure("a", running=5)
    assert fleet.target("a").running == 0
    fleet.measure("a", running=5)
    assert fleet.target("a").running == 5
    fleet.now += 11
    assert fleet.explain(1).pods[0].in_flight == 0


@pytest.mark.parametrize("policy", get_args(PolicyName))
@pytest.mark.parametrize("seed", range(4))
def test_load_returns_to_zero_however_requests_end(policy, seed):
    dice, fleet, open_legs = random.Random(seed), Harness("abc", policy, max_held=5), []
    prefixes = [text(length) for length in (1, 40, 3000, 9000)]
    for _ in range(400):
        fleet.now += dice.choice([0, 0, 0.001, 0.05, 0.4])
        fleet.state = dice.choice(list(PodState))
        pod, action = dice.choice("abc"), dice.random()
        if action < 0.4:
            fields = {"stream": dice.random() < 0.6, "adapter": dice.choice([None, None, "x", "y"])}
            fields |= {"prompt": None, "size_hint": 99} if dice.random() < 0.1 else {}
            open_legs.append(fleet.choose(dice.choice(prefixes) + text(dice.choice([0, 20, 5000])), **fields))
            assert open_legs[-1].rejection is None or open_legs.pop().rejection.retry_after
        elif action < 0.45:
            fleet.remove_pod(pod)
            fleet.set_pod(pod)
        elif action < 0.55:
            counts = {"running": dice.randrange(4), "waiting": dice.randrange(2), "max_adapters": 1}
            fleet.measure(pod, **counts, kv_usage=dice.random(), cache_tokens=dice.choice([None, 30_000]))
        elif open_legs and action < 0.7:
            dice.choice(open_legs).first_token(fleet.now)
        elif open_legs:
            usage = dice.choice([None, Usage(None, 0, None), Usage(5, 1, 0), Usage(None, 300, None)])
            open_legs.pop(dice.randrange(len(open_legs))).finish(fleet.now, usage, failed=dice.random() < 0.2)
        assert fleet.scheduler.wake_at <= fleet.now + 0.25 or not fleet.held_count
        if fleet.scheduler.wake_at <= fleet.now:
            assert all(leg.placed for leg in fleet.wake())
    for leg in open_legs:
        leg.finish(fleet.now)
    assert fleet.held_count == 0
    for target in fleet.ledger.targets():
        assert (target.in_flight, target.queued_tokens, target.context_tokens, target.distinct_tokens) == (0, 0, 0, 0)
        assert not target.queue and not target.adapters and target.free_at <= fleet.now
