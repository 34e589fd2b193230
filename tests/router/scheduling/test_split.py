"""The choice between a whole request and a split one, and the books of both legs."""

import random

import pytest

from tests.router.scheduling.harness import REFERENCE, Harness, text
from warmpod_indexer.engines.handshake import TransferRules
from warmpod_router.scheduling import messages
from warmpod_router.scheduling.messages import TenantShare, Usage
from warmpod_router.scheduling.state.stalls import noticed

OPTIONAL, REQUIRED = TransferRules("one", ("",)), TransferRules("one", ("",), is_required=True)


class Roles(Harness):
    """Pods from `p` on are prefill pods."""

    def __init__(self, pods="ap", rules=OPTIONAL, **options):
        self.rules = rules
        super().__init__(pods, **options)

    def _eligible(self, request):
        return {pod: None for pod in super()._eligible(request) if (pod >= "p") == request.is_prefill}

    def set_pod(self, pod, ranks=1, eligible=True, rules=None):
        super().set_pod(pod, 0, eligible=eligible)
        role = "prefill" if pod >= "p" else "decode"
        self.send(messages.PodChanged(pod, "model", dict.fromkeys(range(ranks), 16), None, role, rules or self.rules))

    def ask(self, tokens, hits=None, **fields):
        return self.choose(tokens, hits, may_split=True, **fields)

    def prefilled(self, leg):
        self.now += leg.prefill.expected_seconds
        self.send(messages.Finished(leg.prefill.leg, Usage(leg.prompt_tokens, 1, leg.prefill.predicted_tokens)))

    def serve_split(self, tokens, transfer_seconds):
        """Returns whether it was split."""
        if (leg := self.ask(tokens)).prefill:
            self.prefilled(leg)
            self.now += transfer_seconds
            leg.first_token(self.now)
        leg.finish(self.now, failed=False)
        return bool(leg.prefill)


def route(leg):
    return leg.prefill and leg.prefill.pod, leg.pod


def test_a_long_prompt_is_split_only_when_it_would_stall_streams():
    fleet = Roles()
    (alone := fleet.ask(8000)).finish(fleet.now)
    fleet.decoding("a", 3)
    assert (route(alone), route(fleet.ask(8000))) == ((None, "a"), ("p", "a"))
    assert route(fleet.choose(8000, retry=True)) == (None, "a")


def test_a_warm_next_turn_stays_whole_on_its_decode_pod():
    fleet = Roles("abp")
    fleet.decoding("a", 8), fleet.decoding("b", 8)
    for hits in ({"b": 8000}, {"b": 8000, "p": 7600}):
        (leg := fleet.ask(8100, hits)).finish(fleet.now)
        assert (route(leg), leg.predicted_tokens) == ((None, "b"), 8000)


def test_the_hits_of_both_pods_count_and_the_prediction_is_the_prefill_pods():
    fleet = Roles("abpq")
    fleet.decoding("a", 4), fleet.decoding("b", 4)
    leg = fleet.ask(30_000, {"b": 16_000, "q": 24_000})
    assert route(leg) == ("q", "b")
    assert (leg.predicted_tokens, leg.indexed_tokens, leg.prefill.indexed_tokens) == (24_000, None, 24_000)


def test_behind_a_long_queue_on_the_prefill_pod_a_request_is_served_whole():
    fleet = Roles()
    fleet.decoding("a", 1)
    first = fleet.ask(8000)
    fleet.target("p").free_at = fleet.now + 60
    assert [route(first), route(fleet.ask(8000))] == [("p", "a"), (None, "a")]


def test_whole_prefills_keep_to_the_pod_that_has_stalled_and_new_streams_to_the_other():
    fleet = Roles("abp")
    fleet.decoding("a", 8), fleet.decoding("b", 8)
    (first := fleet.choose(8000)).first_token(fleet.now)
    assert fleet.choose(8000).pod == first.pod
    assert route(fleet.ask(2000)) == ("p", "b" if first.pod == "a" else "a")


@pytest.mark.parametrize(("seconds", "splits"), [(0.1, True), (20.0, False)])
def test_a_slow_transfer_is_learned_and_later_tried_again(seconds, splits):
    fleet = Roles()
    fleet.decoding("a", 1)
    assert [fleet.serve_split(8000, seconds) for _ in range(20)][-1] is splits
    fleet.now += 1000
    assert fleet.serve_split(8000, seconds)


def test_a_decode_pod_has_a_prefix_only_once_it_has_come():
    fleet, prompt = Roles(), text(8001)
    fleet.decoding("a", 3)
    leg = fleet.ask(prompt)

    def counted_on():
        return fleet.explain(prompt).pods[0].cached_tokens

    assert (counted_on(), fleet.target("a").queued_tokens, fleet.target("p").queued_tokens) == (0, 0, 8001)
    fleet.prefilled(leg)
    leg.first_token(fleet.now)
    assert (counted_on(), fleet.target("p").in_flight) == (8000, 0)


def test_only_pods_of_one_engine_are_paired_and_one_that_must_split_needs_a_partner():
    fleet = Roles("a", REQUIRED)
    fleet.set_pod("p", rules=TransferRules("another", ("",), is_required=True))
    assert fleet.choose(100).rejection.retry_after is None
    assert route(fleet.choose(100, route="/tokenize")) == (None, "a")
    fleet.set_pod("q")
    assert route(fleet.choose(100)) == ("q", "a")


def test_a_request_is_held_before_its_prefill_and_by_priority():
    fleet, low, high = Roles(rules=REQUIRED), TenantShare("low"), TenantShare("high", 10)
    first, *waiting = [fleet.ask(30_000, tenant=tenant) for tenant in (high, low, low, high)]
    assert (first.placed, fleet.held_count, fleet.target("a").in_flight) == (True, 3, 1)
    fleet.prefilled(first)
    assert fleet.wake() == [waiting[-1]]
    assert route(waiting[-1]) == ("p", "a")


def test_a_request_waits_for_room_on_the_decode_pod_before_it_is_prefilled():
    fleet = Roles(rules=REQUIRED)
    fleet.prefilled(running := fleet.ask(90_000))
    running.first_token(fleet.now)
    fleet.measure("a", running=1, kv_usage=0.9, cache_tokens=100_000)
    leg = fleet.ask(30_000)
    assert (leg.held, fleet.target("p").in_flight) == (True, 0)
    running.finish(fleet.now)
    assert fleet.wake() == [leg]


def test_in_a_large_fleet_both_roles_are_scored():
    fleet = Roles([f"{role}{number}" for role in "ap" for number in range(100)], REQUIRED)
    assert route(fleet.ask(30_000, {"a77": 16_000, "p33": 24_000})) == ("p33", "a77")


@pytest.mark.parametrize("seed", range(20))
def test_the_books_return_to_zero_however_the_legs_end(seed):
    dice, fleet = random.Random(seed), Roles("abpq", policy=("fastest", "round-robin")[seed % 2])
    legs, prompts = [], [text(size) for size in (20, 3000, 20_000)]
    for _ in range(200):
        fleet.now += dice.expovariate(1 / REFERENCE.prefill_work(0, 1000))
        fleet.send(messages.Tick())
        leg, roll = dice.choice(legs) if legs else None, dice.random()
        if leg is None or roll < 0.3:
            tenant = TenantShare(name := dice.choice("xy"), ord(name)) if seed % 4 > 1 else None
            legs.append(
                fleet.ask(dice.choice(prompts) + text(dice.choice([1, 4000])), stream=roll < 0.2, tenant=tenant)
            )
        elif roll < 0.55 and leg.placed and leg.prefill:
            fleet.send(messages.Finished(leg.prefill.leg, dice.choice([None, Usage(9, 1, 0)]), dice.random() < 0.8))
        elif roll < 0.7:
            leg.first_token(fleet.now)
        elif roll < 0.72:
            fleet.remove_pod(pod := dice.choice("abpq"))
            fleet.set_pod(pod)
        elif roll < 0.8:
            fleet.send(messages.TransferFailed(leg.number))
            fleet.send(messages.Cancelled(legs.pop(legs.index(leg)).number))
        else:
            legs.pop(legs.index(leg)).finish(fleet.now, dice.choice([None, Usage(9, 9, 0)]), failed=roll < 0.85)
    for leg in legs:
        leg.finish(fleet.now)
    assert (fleet.ledger.entries, fleet.held_count, fleet.scheduler._shares.charges) == ({}, 0, {})
    for target in fleet.ledger.targets():
        assert (target.in_flight, target.queued_tokens, target.context_tokens, target.distinct_tokens) == (0, 0, 0, 0)
        assert not any(fleet.scheduler._flow._capacity(target).in_flight.values())


def test_a_short_pause_is_noticed_only_where_steps_are_already_slow():
    idle, busy = (noticed(0.03, step, empty_step=0.012) for step in (0.012, 0.07))
    assert idle < 0.01 and busy > 0.5
    assert noticed(0.0, 0.2, empty_step=0.012) == 0
