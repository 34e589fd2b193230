import math
from collections import Counter
from typing import get_args

import pytest

from tests.router.scheduling.harness import Harness, text
from warmpod_indexer.scores import PodScore, PodState
from warmpod_router.scheduling.policies import PolicyName

ALL = get_args(PolicyName)


def costs(fleet, tokens, hits=None):
    return {pod.pod: pod.cost for pod in fleet.explain(tokens, hits).pods}


def test_round_robin_takes_turns_whatever_is_cached():
    fleet = Harness("abc", "round-robin")
    assert [fleet.choose(100, {"a": 96}).pod for _ in range(7)] == list("abcabca")


def test_least_load_counts_its_own_requests_and_those_in_the_metrics():
    fleet = Harness("abc", "least-load")
    fleet.decoding("a", 2)
    fleet.measure("b", running=3)
    assert [fleet.choose(100, {"b": 96}).pod for _ in range(3)] == list("cca")


def test_longest_prefix_follows_the_hit_and_breaks_ties_by_load():
    fleet = Harness("abc", "longest-prefix")
    fleet.decoding("a", 50)
    fleet.decoding("b", 1)
    assert fleet.choose(100, {"a": 32, "b": 16}).pod == "a"
    assert fleet.choose(100, {"a": 32, "b": 32}).pod == "b"


@pytest.mark.parametrize(
    ("on_a", "on_b", "hit", "winner"),
    [(64, 0, 300, "a"), (65, 0, 300, "b"), (1, 0, 299, "b"), (195, 130, 900, "a"), (196, 130, 900, "b")],
)
def test_threshold_switches_at_its_published_limits(on_a, on_b, hit, winner):
    fleet = Harness(policy="threshold")
    fleet.decoding("a", on_a)
    fleet.decoding("b", on_b)
    assert fleet.choose(1000, {"a": hit}).pod == winner


def test_weighted_falls_short_of_seven_by_its_published_score():
    fleet = Harness("abc", "weighted")
    fleet.measure("a", waiting=10, kv_usage=0.5)
    fleet.measure("b", waiting=2, kv_usage=0.25)
    fleet.measure("c", waiting=4)
    scores = {"a": 3 * 0.8 + 0 + 1, "b": 0 + 2 + 1.5, "c": 3 * 0.1 + 1.5 + 2}
    assert costs(fleet, 1000, {"a": 800, "c": 100}) == pytest.approx({pod: 7 - each for pod, each in scores.items()})


def test_additive_counts_shared_blocks_once_and_discounts_slow_tiers():
    fleet, prefix = Harness("abc", "additive"), text(160)
    fleet.choose(prefix + text(161), to="a").first_token(fleet.now)
    fleet.choose(prefix + text(1), to="a").first_token(fleet.now)
    fleet.choose(33, to="b")
    hits = {"b": {"cpu": 64}, "c": {"storage": 64}}
    expected = {"a": 10 + (20 + 10), "b": 33 / 16 + 20 - 0.75 * 4 + (2 + 20), "c": 20 - 0.25 * 4 + 20}
    assert costs(fleet, prefix + text(160), hits) == pytest.approx(expected)


def test_product_multiplies_tokens_to_prefill_by_requests():
    fleet = Harness(policy="product")
    fleet.decoding("a", 2)
    fleet.choose(500, to="a")
    assert costs(fleet, 1000, {"a": 800}) == {"a": (500 + 200) * 4, "b": 1000}


@pytest.mark.parametrize("policy", ALL)
def test_only_candidates_are_chosen(policy):
    fleet = Harness("abc", policy)
    assert {fleet.choose(100, {"a": 96}, to=["b", "c", "unknown"]).pod for _ in range(6)} == {"b", "c"}
    assert fleet.choose(100, to=["unknown"]).rejection.retry_after is None


@pytest.mark.parametrize("policy", ALL)
@pytest.mark.parametrize("size_hint", [0, 500])
def test_requests_that_cannot_be_scored_are_spread_by_load(policy, size_hint):
    fleet = Harness("abcd", policy)
    pods = Counter(fleet.choose(1, prompt=None, scores=None, size_hint=size_hint).pod for _ in range(12))
    assert pods == dict.fromkeys("abcd", 3)


@pytest.mark.parametrize("policy", ALL)
def test_explain_names_the_pod_that_is_then_chosen_and_books_nothing(policy):
    fleet, hits = Harness("abc", policy), {"a": 640, "b": 320}
    fleet.decoding("a", 3)
    explanation = fleet.explain(1000, hits)
    assert [pod.chosen for pod in explanation.pods] == [True, False, False]
    assert all(math.isclose(pod.cost, sum(pod.terms.values())) for pod in explanation.pods)
    assert (explanation.divergence.pod, explanation.divergence.token, explanation.divergence.block) == ("a", 640, 40)
    assert [target.in_flight for target in fleet.ledger.targets()] == [3, 0, 0]
    assert fleet.choose(1000, hits).pod == explanation.pods[0].pod


def test_a_policy_need_not_name_its_terms_to_be_explained(monkeypatch):
    monkeypatch.setattr("warmpod_router.scheduling.policies.rules.LeastLoad.terms", ())
    assert [pod.terms for pod in Harness("ab", "least-load").explain(1000, {}).pods] == [{}, {}]


def test_ranks_are_separate_caches_and_a_client_may_pin_one():
    fleet = Harness("a")
    fleet.set_pod("a", ranks=3)
    scores = [PodScore("a", 2, 960, {"gpu": 960}, PodState.EXACT, 1)]
    chosen, pinned = fleet.choose(1000, scores=scores), fleet.choose(1000, scores=scores, rank=1)
    assert (chosen.rank, chosen.predicted_tokens) == (2, 960)
    assert (pinned.rank, pinned.predicted_tokens) == (1, 0)


@pytest.mark.parametrize("policy", ["fastest", "longest-prefix"])
def test_a_large_fleet_finds_the_one_pod_with_the_prefix(policy):
    fleet = Harness([f"pod-{number}" for number in range(500)], policy)
    common, routed = dict.fromkeys(fleet.pods, 160), text(3000)
    assert fleet.choose(3000, common | {"pod-321": 2880}).pod == "pod-321"
    first = fleet.choose(routed, common)
    first.first_token(fleet.now)
    assert fleet.choose(routed + text(50), common).pod == first.pod


def test_a_large_fleet_spreads_a_prefix_over_all_its_holders():
    fleet = Harness([f"pod-{number}" for number in range(500)])
    holders = dict.fromkeys(list(fleet.pods)[::5], 8000)
    pods = Counter(fleet.choose(8500, holders).pod for _ in range(200))
    assert set(pods) <= set(holders)
    assert max(pods.values()) <= 4


@pytest.mark.parametrize("policy", ["fastest", "least-load", "round-robin"])
def test_a_large_fleet_is_loaded_evenly(policy):
    fleet = Harness([f"pod-{number}" for number in range(200)], policy)
    assert max(Counter(fleet.choose(100).pod for _ in range(400)).values()) <= 3


@pytest.mark.parametrize("policy", ["fastest", "longest-prefix"])
def test_the_one_idle_pod_is_found_among_a_thousand_that_tie(policy):
    fleet = Harness([f"pod-{number}" for number in range(1000)], policy)
    common = dict.fromkeys(fleet.pods, 1600)
    legs = [fleet.choose(100, retry=True, scores=None) for _ in range(1000)]
    assert len({leg.pod for leg in legs}) == 1000
    fleet.choose(100, retry=True, scores=None)
    for leg in legs[100:1000:300]:
        leg.finish(fleet.now)
        chosen = fleet.choose(2000, common)
        assert (chosen.pod, chosen.indexed_tokens, chosen.state) == (leg.pod, 1600, PodState.EXACT)
