import random
from typing import get_args

import pytest

from tests.router.decision.desk import Desk, text
from warmpod_indexer.scores import PodScore, PodState
from warmpod_proto.runtime.errors import ApiError
from warmpod_router.decision.request import Usage
from warmpod_router.decision.settings import PolicyName


def queued(desk):
    return desk.explain(1).pods[0].queued_tokens


def test_a_stream_is_queued_until_its_first_byte_and_is_load_until_it_ends():
    desk = Desk("a")
    ticket, target = desk.choose(1000, {"a": 400}), desk.target("a")
    assert (target.in_flight, queued(desk)) == (1, 600)
    ticket.first_byte(desk.now)
    assert (target.in_flight, queued(desk)) == (1, 0)
    ticket.finish(desk.now)
    ticket.finish(desk.now)
    assert target.in_flight == 0


def test_a_whole_answer_is_queued_for_its_predicted_prefill_time():
    desk = Desk("a")
    desk.choose(10_000, stream=False)
    desk.now += 0.6
    assert queued(desk) == 10_000
    desk.now += 0.2
    assert queued(desk) == 0


def test_a_whole_answer_leaves_the_queue_on_its_store_event():
    desk = Desk("a")
    ticket = desk.choose(10_000, stream=False)
    for stored, left in [(8192, 10_000), (9984, 0)]:
        desk.now += ticket.check_after
        ticket.scored([PodScore("a", 0, stored, {"gpu": stored}, PodState.EXACT, 2)], desk.now)
        assert queued(desk) == left
    assert ticket.check_after is None


def test_checks_for_a_store_event_are_few_and_only_for_long_prefills():
    desk = Desk("a")
    assert desk.choose(100, stream=False).check_after is None
    assert desk.choose(10_000).check_after is None
    ticket = desk.choose(10_000, stream=False)
    for _ in range(20):
        ticket.scored([], desk.now)
    assert ticket.check_after is None


def test_routers_see_each_others_load_until_it_is_withdrawn():
    one, other = Desk(), Desk()
    one.choose(20_000, to="a")
    other.dispatcher.set_peer_load(one.dispatcher.shared_load(one.now), other.now)
    assert [(pod.pod, pod.in_flight, pod.queued_tokens) for pod in other.explain(100).pods] == [
        ("b", 0, 0),
        ("a", 1, 20_000),
    ]
    assert other.terms(100)["a"]["wait"] > 1
    other.dispatcher.set_peer_load([], other.now)
    assert other.terms(100)["a"] == other.terms(100)["b"]


def test_requests_that_have_just_ended_are_not_mistaken_for_outside_load():
    desk = Desk("a")
    for ticket in desk.decoding("a", 5):
        ticket.finish(desk.now)
    desk.measure("a", running=5)
    assert desk.target("a").running == 0
    desk.measure("a", running=5)
    assert desk.target("a").running == 5
    desk.now += 11
    assert desk.explain(1).pods[0].in_flight == 0


@pytest.mark.parametrize("policy", get_args(PolicyName))
@pytest.mark.parametrize("seed", range(4))
def test_load_returns_to_zero_however_requests_end(policy, seed):
    dice, desk, open_tickets = random.Random(seed), Desk("abc", policy, max_held=5), []
    prefixes = [text(length) for length in (1, 40, 3000, 9000)]
    for _ in range(400):
        desk.now += dice.choice([0, 0, 0.001, 0.05, 0.4])
        desk.state = dice.choice(list(PodState))
        pod, action = dice.choice("abc"), dice.random()
        if action < 0.4:
            fields = {"stream": dice.random() < 0.6, "adapter": dice.choice([None, None, "x", "y"])}
            fields |= {"prompt": None, "size_hint": 99} if dice.random() < 0.1 else {}
            try:
                open_tickets.append(desk.choose(dice.choice(prefixes) + text(dice.choice([0, 20, 5000])), **fields))
            except ApiError as refusal:
                assert refusal.status == 429
        elif action < 0.45:
            desk.dispatcher.remove_pod(pod)
            desk.dispatcher.set_pod(pod)
        elif action < 0.55:
            counts = {"running": dice.randrange(4), "waiting": dice.randrange(2), "max_adapters": 1}
            desk.measure(pod, **counts, kv_usage=dice.random(), cache_tokens=dice.choice([None, 30_000]))
        elif open_tickets and action < 0.7:
            dice.choice(open_tickets).first_byte(desk.now)
        elif open_tickets:
            usage = dice.choice([None, Usage(None, 0, None), Usage(5, 1, 0), Usage(None, 300, None)])
            open_tickets.pop(dice.randrange(len(open_tickets))).finish(desk.now, usage, failed=dice.random() < 0.2)
        assert desk.wake_at is not None or not desk.dispatcher.held_count
        if desk.wake_at is not None and desk.wake_at <= desk.now:
            assert all(ticket.placed for ticket in desk.wake())
    for ticket in open_tickets:
        ticket.finish(desk.now)
    assert desk.dispatcher.held_count == 0
    for target in desk.dispatcher.targets():
        assert (target.in_flight, target.queued_tokens, target.context_tokens, target.distinct_tokens) == (0, 0, 0, 0)
        assert not target.queue and not target.adapters and target.free_at <= desk.now
