import math
from collections import Counter
from typing import get_args

import pytest

from tests.router.decision.desk import Desk, text
from warmpod_indexer.scores import PodScore, PodState
from warmpod_proto.runtime.errors import ApiError
from warmpod_router.decision.settings import PolicyName

ALL = get_args(PolicyName)


def costs(desk, tokens, hits=None):
    return {pod.pod: pod.cost for pod in desk.explain(tokens, hits).pods}


def test_round_robin_takes_turns_whatever_is_cached():
    desk = Desk("abc", "round-robin")
    assert [desk.choose(100, {"a": 96}).pod for _ in range(7)] == list("abcabca")


def test_least_load_counts_its_own_requests_and_those_in_the_metrics():
    desk = Desk("abc", "least-load")
    desk.decoding("a", 2)
    desk.measure("b", running=3)
    assert [desk.choose(100, {"b": 96}).pod for _ in range(3)] == list("cca")


def test_longest_prefix_follows_the_hit_and_breaks_ties_by_load():
    desk = Desk("abc", "longest-prefix")
    desk.decoding("a", 50)
    desk.decoding("b", 1)
    assert desk.choose(100, {"a": 32, "b": 16}).pod == "a"
    assert desk.choose(100, {"a": 32, "b": 32}).pod == "b"


@pytest.mark.parametrize(
    ("on_a", "on_b", "hit", "winner"),
    [(64, 0, 300, "a"), (65, 0, 300, "b"), (1, 0, 299, "b"), (195, 130, 900, "a"), (196, 130, 900, "b")],
)
def test_threshold_switches_at_its_published_limits(on_a, on_b, hit, winner):
    desk = Desk(policy="threshold")
    desk.decoding("a", on_a)
    desk.decoding("b", on_b)
    assert desk.choose(1000, {"a": hit}).pod == winner


def test_weighted_falls_short_of_seven_by_its_published_score():
    desk = Desk("abc", "weighted")
    desk.measure("a", waiting=10, kv_usage=0.5)
    desk.measure("b", waiting=2, kv_usage=0.25)
    desk.measure("c", waiting=4)
    scores = {"a": 3 * 0.8 + 0 + 1, "b": 0 + 2 + 1.5, "c": 3 * 0.1 + 1.5 + 2}
    assert costs(desk, 1000, {"a": 800, "c": 100}) == pytest.approx({pod: 7 - each for pod, each in scores.items()})


def test_additive_counts_shared_blocks_once_and_discounts_slow_tiers():
    desk, prefix = Desk("abc", "additive"), text(160)
    desk.choose(prefix + text(161), to="a").first_byte(desk.now)
    desk.choose(prefix + text(1), to="a").first_byte(desk.now)
    desk.choose(33, to="b")
    hits = {"b": {"cpu": 64}, "c": {"storage": 64}}
    expected = {"a": 10 + (20 + 10), "b": 33 / 16 + 20 - 0.75 * 4 + (2 + 20), "c": 20 - 0.25 * 4 + 20}
    assert costs(desk, prefix + text(160), hits) == pytest.approx(expected)


def test_product_multiplies_tokens_to_prefill_by_requests():
    desk = Desk(policy="product")
    desk.decoding("a", 2)
    desk.choose(500, to="a")
    assert costs(desk, 1000, {"a": 800}) == {"a": (500 + 200) * 4, "b": 1000}


@pytest.mark.parametrize("policy", ALL)
def test_only_candidates_are_chosen(policy):
    desk = Desk("abc", policy)
    assert {desk.choose(100, {"a": 96}, to=["b", "c", "unknown"]).pod for _ in range(6)} == {"b", "c"}
    with pytest.raises(ApiError) as refusal:
        desk.choose(100, to=["unknown"])
    assert refusal.value.status == 503


@pytest.mark.parametrize("policy", ALL)
@pytest.mark.parametrize("size_hint", [0, 500])
def test_requests_that_cannot_be_scored_are_spread_by_load(policy, size_hint):
    desk = Desk("abcd", policy)
    pods = Counter(desk.choose(1, prompt=None, scores=None, size_hint=size_hint).pod for _ in range(12))
    assert pods == dict.fromkeys("abcd", 3)


@pytest.mark.parametrize("policy", ALL)
def test_explain_names_the_pod_that_is_then_chosen_and_books_nothing(policy):
    desk, hits = Desk("abc", policy), {"a": 640, "b": 320}
    desk.decoding("a", 3)
    explanation = desk.explain(1000, hits)
    assert [pod.chosen for pod in explanation.pods] == [True, False, False]
    assert all(math.isclose(pod.cost, sum(pod.terms.values())) for pod in explanation.pods)
    assert (explanation.divergence.pod, explanation.divergence.token, explanation.divergence.block) == ("a", 640, 40)
    assert [target.in_flight for target in desk.dispatcher.targets()] == [3, 0, 0]
    assert desk.choose(1000, hits).pod == explanation.pods[0].pod


def test_ranks_are_separate_caches_and_a_client_may_pin_one():
    desk = Desk("a")
    desk.dispatcher.set_pod("a", ranks=3)
    scores = [PodScore("a", 2, 960, {"gpu": 960}, PodState.EXACT, 1)]
    chosen, pinned = desk.choose(1000, scores=scores), desk.choose(1000, scores=scores, rank=1)
    assert (chosen.rank, chosen.predicted_tokens) == (2, 960)
    assert (pinned.rank, pinned.predicted_tokens) == (1, 0)


@pytest.mark.parametrize("policy", ["fastest", "longest-prefix"])
def test_a_large_fleet_finds_the_one_pod_with_the_prefix(policy):
    desk = Desk([f"pod-{number}" for number in range(500)], policy)
    common, routed = dict.fromkeys(desk.pods, 160), text(3000)
    assert desk.choose(3000, common | {"pod-321": 2880}).pod == "pod-321"
    first = desk.choose(routed, common)
    first.first_byte(desk.now)
    assert desk.choose(routed + text(50), common).pod == first.pod


def test_a_large_fleet_spreads_a_prefix_over_all_its_holders():
    desk = Desk([f"pod-{number}" for number in range(500)])
    holders = dict.fromkeys(list(desk.pods)[::5], 8000)
    pods = Counter(desk.choose(8500, holders).pod for _ in range(200))
    assert set(pods) <= set(holders)
    assert max(pods.values()) <= 4


@pytest.mark.parametrize("policy", ["fastest", "least-load", "round-robin"])
def test_a_large_fleet_is_loaded_evenly(policy):
    desk = Desk([f"pod-{number}" for number in range(200)], policy)
    assert max(Counter(desk.choose(100).pod for _ in range(400)).values()) <= 3
