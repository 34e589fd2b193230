import dataclasses
import random

import msgspec
import pytest

from warmpod.simulate.bound import pooled_bound
from warmpod.simulate.search import fewest_pods, highest_speed
from warmpod.simulate.settings import Goal, Setup
from warmpod.simulate.simulation import Simulation, simulate
from warmpod.simulate.traffic import Arrival, Piece, Traffic
from warmpod.simulate.workloads import generate

ROUND = Setup(pods=1, step_ms=10, decode_context_ns=0, prefill_token_us=100, prefill_context_ns=0, prefill_tokens=1000)


def traffic_of(*requests):
    """Each is a time, a prompt's id and length, and the length of the answer."""
    arrivals = [Arrival(t, (Piece(name, length),), Piece(99, output)) for t, name, length, output in requests]
    return Traffic("test", arrivals, block_size=100)


def test_times_and_hits_follow_from_the_cost_model():
    traffic = traffic_of((0, 1, 2500, 11), (10, 1, 2500, 11))
    result = simulate(traffic, ROUND, "fastest")
    cold, warm = 3 * 0.01 + 0.25, 0.01 + 0.01
    assert (result.requests, result.hit_rate) == (2, 2400 / 5000)
    assert (result.ttft_p50, result.ttft_p99) == pytest.approx((warm, cold))
    assert result.e2e_mean == pytest.approx((cold + warm) / 2 + 0.1)
    assert pooled_bound(traffic, ROUND).e2e_mean == pytest.approx(result.e2e_mean)


def test_an_arrival_waits_only_for_the_step_that_is_under_way():
    result = simulate(traffic_of((0, 1, 100, 1000), (0.503, 2, 100, 1)), ROUND, "round-robin")
    assert result.ttft_p99 == pytest.approx(0.007 + 0.02)


@pytest.mark.parametrize(("speed", "wait"), [(1, 0), (10, 0.01)])
def test_speed_divides_arrival_times(speed, wait):
    traffic = traffic_of((5, 1, 1000, 1), (6, 2, 1000, 1))
    assert simulate(traffic, dataclasses.replace(ROUND, speed=speed), "product").ttft_p99 == pytest.approx(0.11 + wait)


@pytest.mark.parametrize(("open_loop", "seconds"), [(False, 0.11 + 2 + 0.11), (True, 0.22)])
def test_a_turn_waits_for_the_one_before_unless_the_loop_is_open(open_loop, seconds):
    first, second = traffic_of((0, 1, 1000, 1), (0, 2, 1000, 1)).arrivals
    traffic = Traffic("test", [first, second._replace(follows=0, think_seconds=2)], 100)
    setup = dataclasses.replace(ROUND, open_loop=open_loop)
    assert simulate(traffic, setup, "product").turns_per_hour == pytest.approx(2 * 3600 / seconds)


def test_llm_ds_rule_reads_metrics_as_often_as_llm_d_does():
    traffic = generate("unshared", 100, seed=0)
    default, often, seldom = (simulate(traffic, Setup(metrics_interval=each), "weighted") for each in (None, 0.05, 1))
    assert default == often
    assert default.ttft_mean < seldom.ttft_mean


def test_late_events_hide_a_hit():
    traffic = traffic_of((0, 1, 1000, 1), (3, 1, 1000, 1))
    setups = [dataclasses.replace(ROUND, pods=2, event_delay_ms=delay) for delay in (2000, 4000)]
    assert [simulate(traffic, setup, "longest-prefix").hit_rate for setup in setups] == [0.45, 0]


def test_a_long_gap_between_requests_costs_nothing():
    assert simulate(traffic_of((0, 1, 100, 1), (1e9, 1, 100, 1)), Setup(routers=2), "fastest").requests == 2


def test_the_same_seed_gives_the_same_result():
    traffic, setup = generate("agents", 150, seed=0), Setup(pods=3, routers=2, slow_pods=1, speed=2)
    assert simulate(traffic, setup, "fastest") == simulate(traffic, setup, "fastest")
    assert simulate(traffic, setup, "fastest") != simulate(traffic, dataclasses.replace(setup, seed=1), "fastest")


def test_requests_are_refused_only_past_a_bound_that_was_asked_for():
    traffic, setup = generate("unshared", 120, seed=0), Setup(pods=1, speed=0.6)
    assert simulate(traffic, setup, "fastest").refused == 0
    bounded = simulate(traffic, dataclasses.replace(setup, max_held=2), "fastest")
    assert bounded.refused > 0
    assert bounded.requests + bounded.refused == 120


@pytest.mark.parametrize(
    "options", [{}, {"stream": False}, {"estimated": True}, {"slow_pods": 2}, {"routers": 2}], ids=str
)
def test_fastest_keeps_its_hits_and_beats_the_best_rule(options):
    traffic, setup = generate("agents", 500, seed=3), Setup(pods=4, cache_tokens=400_000, speed=1.3, **options)
    fastest, product = simulate(traffic, setup, "fastest"), simulate(traffic, setup, "product")
    assert fastest.hit_rate > pooled_bound(traffic, setup).hit_rate - 0.04
    assert fastest.ttft_mean < product.ttft_mean
    assert fastest.e2e_mean < product.e2e_mean


def conversations(count, turns, opening, think_seconds):
    """In a closed loop. Each turn adds 300 tokens and gets an answer of 200."""
    dice, arrivals = random.Random(0), []
    for number in range(count):
        history = (Piece(len(arrivals) + 1, opening),)
        for turn in range(turns):
            history += (Piece(10**6 + len(arrivals), 300),)
            answer, follows = Piece(2 * 10**6 + len(arrivals), 200), len(arrivals) - 1 if turn else None
            think = dice.expovariate(1 / think_seconds)
            arrivals.append(Arrival(2.0 * number, history, answer, follows=follows, think_seconds=think))
            history += (answer,)
    return Traffic("test", arrivals, block_size=512)


def test_conversations_move_to_a_pod_that_joins():
    simulation = Simulation(conversations(40, 30, 30_000, think_seconds=4), Setup(pods=2), "fastest")
    while simulation.tally.ended < 500:
        simulation.clock.run_next()
    simulation.add_pod()
    ledger, pods = simulation.routers[0].ledger, {}
    while simulation.tally.ended < 850:
        simulation.clock.run_next()
        pods |= {leg: entry.target.pod for leg, entry in ledger.entries.items()}
    assert list(pods.values()).count("pod-2") > 0.08 * len(pods)


def test_running_conversations_stay_warm_when_the_caches_cannot_hold_them_all():
    traffic, setup = conversations(24, 15, 100_000, think_seconds=5), Setup(pods=2, cache_tokens=600_000)
    fastest, rule = simulate(traffic, setup, "fastest"), simulate(traffic, setup, "threshold")
    assert fastest.hit_rate > 0.6 > 0.1 > rule.hit_rate
    assert fastest.turns_per_hour > 2 * rule.turns_per_hour


@pytest.mark.parametrize("short", [1500, 5000])
def test_a_long_prompt_does_not_starve_behind_short_ones(short):
    gap = short * 63e-6 / 2
    requests = [(gap * number, number + 100, short, 1) for number in range(int(40 / gap))]
    traffic = traffic_of(*sorted([*requests, (10, 1, 30_000, 1)]))

    def longest_wait(policy):
        simulation = Simulation(traffic, Setup(pods=2, speed=1.15), policy)
        simulation.run()
        return max(simulation.tally.first_token_seconds)

    assert longest_wait("fastest") < longest_wait("round-robin") + 6


def test_the_token_account_adds_up_to_the_traffic_and_to_the_engines_hits():
    simulation = Simulation(generate("chat", 400, seed=0), Setup(pods=2, cache_tokens=100_000, speed=0.15), "product")
    while simulation.tally.ended < 400:
        simulation.clock.run_next()
    account, tally = simulation.routers[0].ledger.account, simulation.tally
    assert sum(msgspec.structs.astuple(account)) == tally.prompt_tokens
    assert account.cached == pytest.approx(tally.cached_tokens, rel=0.02)
    assert min(account.passed_over, account.evicted, account.never_seen) > 0


@pytest.mark.parametrize("measure", ["ttft_mean", "ttft_p50", "ttft_p90", "ttft_p99", "e2e_mean"])
def test_a_run_gives_up_only_on_a_goal_that_it_would_miss(measure):
    traffic, setup = generate("unshared", 110, seed=0), Setup(pods=2, speed=0.5)
    result = simulate(traffic, setup, "product")
    seconds = getattr(result, measure)
    assert simulate(traffic, setup, "product", Goal(measure, seconds)) == result
    assert simulate(traffic, setup, "product", Goal(measure, 0.99 * seconds)) is None


@pytest.mark.parametrize("limit", [0.01, 0.7, 1, 1.01, 55])
def test_the_search_finds_the_highest_speed(limit):
    assert limit / 1.03 <= highest_speed(1, lambda speed: speed <= limit or None).value <= limit


@pytest.mark.parametrize("needed", [1, 2, 7, 8, 9, 1000])
def test_the_search_finds_the_fewest_pods(needed):
    assert fewest_pods(8, lambda pods: pods >= needed or None).value == needed


def test_searches_end():
    assert highest_speed(1, lambda speed: None) is None
    assert highest_speed(1, lambda speed: True).at_limit
    assert fewest_pods(8, lambda pods: None) is None
