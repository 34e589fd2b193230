import random
from collections import Counter

import pytest

from tests.router.scheduling.harness import Harness, text
from warmpod_router.scheduling.state.speeds import Pool


def test_a_hit_wins_until_the_queue_before_it_is_longer_than_what_it_saves():
    fleet = Harness()
    fleet.choose(2000, to="a")
    assert fleet.explain(8000, {"a": 7000}).pods[0].pod == "a"
    fleet.choose(60_000, to="a")
    assert fleet.explain(8000, {"a": 7000}).pods[0].pod == "b"


def test_a_short_conversation_stays_on_its_pod_under_a_little_more_load():
    fleet = Harness()
    fleet.decoding("a", 4, tokens=2000)
    assert fleet.choose(2100, {"a": 2048, "b": 2000}).pod == "a"


def test_a_long_prefill_avoids_the_pod_where_it_would_stall_many():
    fleet = Harness()
    fleet.decoding("a", 30, tokens=100)
    fleet.decoding("b", 1, tokens=3000)
    assert fleet.choose(20_000).pod == "b"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("paces", [{"a": 1, "b": 2}, {"a": 0.3, "b": 0.1}, {"a": 20, "b": 60}])
def test_speeds_are_learned_from_answers(paces, stream):
    fleet = Harness()
    for _ in range(25):
        for pod, pace in paces.items():
            fleet.serve(8000, to=pod, pace=pace, output=2, stream=stream)
            fleet.serve(100, to=pod, pace=pace, output=200, stream=stream)
    for pod, pace in paces.items():
        assert fleet.target(pod).speeds.prefill == pytest.approx(pace, rel=0.15)
        assert fleet.target(pod).speeds.decode == pytest.approx(pace, rel=0.15)
    assert fleet.choose(1000).pod == min(paces, key=paces.get)


@pytest.mark.parametrize("factor", [0.15, 1, 6])
def test_what_context_costs_is_learned_from_answers(factor):
    fleet, model, dice = Harness(), Pool(), random.Random(0)
    model.prefill.per_context_token *= factor
    model.decode.per_context_token *= factor
    for _ in range(200):
        fleet.serve(dice.choice([8000, 30_000, 120_000]), to=dice.choice("ab"), model=model)
    pool, speeds = fleet.target("a").pool, fleet.target("a").speeds
    for tokens in (8000, 200_000):
        assert speeds.prefill * pool.prefill_work(0, tokens) == pytest.approx(model.prefill_work(0, tokens), rel=0.15)
        assert speeds.decode * pool.step_work(tokens) == pytest.approx(model.step_work(tokens), rel=0.15)


def test_noise_does_not_set_equal_pods_apart():
    fleet, dice = Harness("abcd"), random.Random(0)
    for _ in range(30):
        for pod in fleet.pods:
            fleet.serve(2000, to=pod, pace=dice.lognormvariate(0, 0.5), output=5)
    costs = [pod.cost for pod in fleet.explain(2000).pods]
    assert max(costs) < 1.05 * min(costs)


def test_a_pod_that_was_slow_while_it_warmed_up_gets_another_chance():
    fleet = Harness()
    fleet.serve(4000, to="a", pace=30)
    for _ in range(20):
        fleet.serve(4000, to="b")
    assert fleet.explain(4000).pods[0].pod == "b"
    assert "a" in {fleet.serve(4000).pod for _ in range(800)}


def test_slower_tiers_count_at_their_cost():
    fleet = Harness("abcd")
    hits = {"a": {"storage": 8000}, "b": {"cpu": 8000}, "d": {"gpu": 8000}}
    assert [pod.pod for pod in fleet.explain(8100, hits).pods] == list("dbac")
    assert fleet.choose(8100, {"a": {"storage": 8000}, "b": {"gpu": 6000}}).pod == "b"


def test_an_adapter_goes_where_it_is_loaded():
    fleet = Harness("abc")
    fleet.serve(100, to="b", adapter="x")
    fleet.measure("c", active_adapters=frozenset("y"), max_adapters=2)
    assert [fleet.serve(100, adapter=adapter).pod for adapter in "xyxy"] == list("bcbc")


def test_load_that_came_another_way_is_avoided():
    fleet = Harness()
    fleet.measure("a", running=40, waiting=30, kv_usage=0.9, cache_tokens=500_000)
    assert fleet.choose(2000, {"a": 1000}).pod == "b"


def test_a_pod_whose_first_bytes_are_overdue_is_avoided():
    fleet = Harness()
    fleet.choose(100, to="a")
    fleet.now += 5
    assert fleet.choose(4000, {"a": 3000}).pod == "b"


def test_a_full_batch_is_noticed_from_the_metrics():
    fleet = Harness()
    fleet.decoding("a", 4)
    fleet.choose(100, to="a")
    for limit in (None, 4):
        fleet.now += 1
        fleet.measure("a", running=4, waiting=1, kv_usage=0.1)
        assert fleet.target("a").max_running == limit
    fleet.measure("a", running=5)
    assert fleet.target("a").max_running is None


def test_a_hot_prefix_is_copied_and_a_quiet_one_is_not():
    fleet, prefix, holders = Harness("abcd"), text(16_000), {"a": 16_000}
    assert {fleet.serve(prefix + text(100), holders).pod for _ in range(10)} == {"a"}
    pods = Counter()
    for _ in range(60):
        leg = fleet.choose(prefix + text(100), holders)
        leg.first_token(fleet.now)
        pods[leg.pod] += 1
    assert max(pods.values()) <= 24


def test_a_conversation_whose_turns_overlap_is_no_hot_prefix():
    fleet, history = Harness("abcd"), text(60_000)
    for _ in range(10):
        leg = fleet.choose(history := history + text(500))
        leg.first_token(fleet.now)
        assert leg.pod == "a"


@pytest.fixture
def busy():
    """One pod of known speed, with a prefill of about four seconds ahead of it."""
    fleet = Harness("a", max_held=3)
    fleet.serve(4000)
    fleet.blocker = fleet.choose(40_000)
    return fleet


def release_all(fleet):
    order = []
    while fleet.held_count:
        order += fleet.wake()
    return order


def test_held_requests_go_cheapest_first_and_short_ones_are_not_held(busy):
    long, middling, short = busy.choose(30_000), busy.choose(10_000), busy.choose(200)
    assert (long.held, middling.held, short.held) == (True, True, False)
    assert release_all(busy) == [middling, long]
    assert long.placed and long.held_seconds > middling.held_seconds > 3


def test_a_first_byte_releases_at_once(busy):
    leg, started = busy.choose(10_000), busy.now
    busy.blocker.first_token(busy.now)
    assert busy.wake() == [leg]
    assert busy.now - started < 0.01


def test_a_costly_request_is_not_passed_for_ever(busy):
    costly = busy.choose(20_000)
    cheap = busy.choose(5000)
    while costly.held:
        if cheap in busy.wake():
            cheap = busy.choose(5000)
    assert 3 < costly.held_seconds < 15


def test_a_held_request_moves_to_a_pod_that_comes_free():
    fleet = Harness()
    fleet.serve(4000)
    fleet.choose(40_000, to="a")
    on_b, held = fleet.choose(50_000, to="b"), fleet.choose(10_000)
    fleet.now += 0.5
    on_b.finish(fleet.now, failed=True)
    assert (fleet.wake(), held.pod) == ([held], "b")


def test_past_the_bound_a_request_is_rejected_and_a_withdrawal_makes_room(busy):
    held = [busy.choose(10_000) for _ in range(3)]
    assert busy.choose(10_000).rejection.retry_after == 1
    assert busy.choose(10_000, retry=True).placed
    held.pop(0).finish(busy.now, failed=True)
    held.append(busy.choose(10_000))
    assert release_all(busy) == held


def test_a_held_request_whose_pods_have_left_is_released_unplaced(busy):
    leg = busy.choose(10_000)
    busy.remove_pod("a")
    assert (busy.wake(), leg.held, leg.placed) == ([leg], False, False)


@pytest.mark.parametrize(
    ("settings", "measured"), [({"max_held": 0}, True), ({"policy": "product"}, True), ({}, False)]
)
def test_nothing_is_held_if_holding_is_off_or_the_speed_is_unknown(settings, measured):
    fleet = Harness("a", **settings)
    if measured:
        fleet.serve(4000)
    assert all(fleet.choose(40_000).placed for _ in range(3))


def test_while_the_fleet_fills_a_new_prefix_starts_where_the_fewest_others_are():
    fleet, shared = Harness(), text(6000)
    for pod in "ab":
        fleet.measure(pod, cache_tokens=100_000)
    fleet.decoding("a", 7, tokens=shared)
    fleet.decoding("b", 4, tokens=6000)
    assert fleet.explain(6000).pods[0].pod == "a"


@pytest.mark.parametrize(("kv_usage", "held"), [(0.9, True), (0.2, False)])
def test_a_request_waits_for_memory_only_if_the_metrics_bear_the_count_out(kv_usage, held):
    fleet = Harness("a")
    running = fleet.decoding("a", 3, tokens=30_000)
    fleet.measure("a", running=3, kv_usage=kv_usage, cache_tokens=100_000)
    leg = fleet.choose(20_000)
    assert leg.held == held
    if held:
        assert fleet.wake() == []
        running[0].finish(fleet.now)
        assert fleet.wake() == [leg]


def test_an_adapter_waits_for_a_seat_without_blocking_those_that_have_one():
    fleet = Harness("a")
    fleet.measure("a", max_adapters=1)
    (seated,) = fleet.decoding("a", 1, adapter="x")
    waiting, same, base = fleet.choose(100, adapter="y"), fleet.choose(100, adapter="x"), fleet.choose(100)
    assert (waiting.held, same.placed, base.placed) == (True, True, True)
    seated.finish(fleet.now)
    same.finish(fleet.now)
    assert fleet.wake() == [waiting]


def test_a_prompt_that_can_never_fit_is_not_held_and_leaves_no_trace():
    fleet = Harness("a")
    fleet.decoding("a", 3, tokens=30_000)
    fleet.measure("a", running=3, kv_usage=0.9, cache_tokens=100_000)
    before = fleet.terms(1000)["a"]
    leg = fleet.choose(1_000_000)
    assert leg.placed
    leg.finish(fleet.now, failed=True)
    assert fleet.terms(1000)["a"]["wait"] == before["wait"]
    assert (fleet.target("a").context_tokens, fleet.target("a").pool.prompt_tokens.value) == (90_000, 30_000)


def test_a_failed_leg_counts_as_load_until_its_pod_serves_or_a_typical_life_has_passed():
    fleet = Harness()
    for pod in "aaab":
        fleet.choose(100, to=pod).finish(fleet.now, failed=True)
    assert [fleet.target(pod).running for pod in "ab"] == [3, 1]
    fleet.serve(100, to="b", output=1)
    assert [fleet.target(pod).running for pod in "ab"] == [3, 0]
    fleet.now += 4
    assert [pod.in_flight for pod in fleet.explain(100).pods] == [0, 0]


def test_a_large_body_that_cannot_be_read_does_not_close_its_pod():
    fleet = Harness("a")
    fleet.choose(1, prompt=None, size_hint=5_000_000)
    assert fleet.terms(100)["a"]["wait"] < 2


def test_small_requests_do_not_take_a_large_ones_room_for_ever():
    fleet = Harness("a")
    running = fleet.decoding("a", 9, tokens=10_000)
    fleet.measure("a", running=9, kv_usage=0.9, cache_tokens=100_000)
    large = fleet.choose(30_000)
    for _ in range(60):
        fleet.now += 1
        fleet.measure("a", running=len(running), kv_usage=len(running) / 10, cache_tokens=100_000)
        running.pop(0).finish(fleet.now)
        small = fleet.choose(10_000)
        if large in fleet.wake():
            break
        running += [small] * small.placed
    assert large.placed


def test_a_prefix_is_not_copied_when_every_cache_is_nearly_full():
    def winner(cache_tokens):
        fleet, prefix = Harness(), text(6000)
        for pod in "ab" * 100:
            fleet.serve(7000, {pod: 6000}, output=300)
        fleet.decoding("b", 13, tokens=7000)
        fleet.decoding("a", 13, tokens=6500)
        fleet.choose(prefix + text(1200), to="a")
        fleet.target("a").free_at += 2
        for pod in "ab":
            fleet.measure(pod, running=13, cache_tokens=cache_tokens)
        return fleet.explain(prefix + text(1200)).pods[0].pod

    assert (winner(1_000_000), winner(102_000)) == ("b", "a")


def test_no_request_waits_for_a_seat_for_over_a_minute():
    fleet = Harness("a")
    fleet.measure("a", max_adapters=1)
    fleet.decoding("a", 1, adapter="x")
    leg = fleet.choose(100, adapter="y")
    while not fleet.wake():
        fleet.measure("a", running=1, max_adapters=1)
    assert leg.placed
    assert 60 < leg.held_seconds < 61


def test_no_request_waits_for_room_for_over_ten_minutes():
    fleet = Harness("a")
    fleet.decoding("a", 3, tokens=30_000)
    fleet.measure("a", running=3, kv_usage=0.9, cache_tokens=100_000)
    leg = fleet.choose(20_000)
    while not fleet.wake():
        fleet.measure("a", running=3, kv_usage=0.9, cache_tokens=100_000)
    assert 600 <= leg.held_seconds < 601


def test_new_conversations_spread_over_an_idle_fleet_whose_speeds_differ_a_little():
    fleet, paces = Harness("abcd"), dict(zip("abcd", (1, 1.2, 1.2, 1.2), strict=True))
    for _ in range(20):
        for pod, pace in paces.items():
            fleet.serve(40_000, {pod: 36_000}, pace=pace, output=8)
    pods = Counter(fleet.serve(2300, dict.fromkeys(paces, 2000), output=1).pod for _ in range(200))
    assert 0.25 * 200 < pods["a"] < 0.5 * 200


def test_in_a_fleet_of_conversations_a_new_one_leaves_room_and_a_running_one_passes_it():
    fleet = Harness("a")
    for _ in range(50):
        fleet.serve(100_000, {"a": 98_000})
    running = fleet.decoding("a", 7, tokens=100_000, hits={"a": 98_000})
    fleet.measure("a", running=7, kv_usage=0.7, cache_tokens=1_000_000)
    new, next_turn = fleet.choose(100_000), fleet.choose(100_000, {"a": 98_000})
    assert (new.held, next_turn.placed) == (True, True)
    for leg in (*running, next_turn):
        leg.finish(fleet.now)
    assert fleet.wake() == [new]
