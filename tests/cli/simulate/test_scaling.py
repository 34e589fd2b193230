"""`simulate` with a fleet that changes."""

import dataclasses

import pytest

from warmpod.simulate.command import load_traffic
from warmpod.simulate.scaling import ScalingSimulation
from warmpod.simulate.settings import FleetChange, Setup, SimulateSettings
from warmpod_proto.runtime.errors import UsageError


def traffic(workload, requests):
    return load_traffic(SimulateSettings(trace=workload, requests=requests))


def run_until(simulation, seconds):
    while simulation.clock.now < seconds:
        simulation.clock.run_next()
    return [each.name for each in simulation.replicas]


@pytest.mark.parametrize("text", ["add:4@600", " ADD = 4 @ 600s", "add:4@600.0"])
def test_a_change_is_read(text):
    assert FleetChange.parse(text) == FleetChange("add", 4, 600)


@pytest.mark.parametrize("text", ["add:4", "add:0@1", "grow:1@1", "drain:-1@5", "add:5000@1"])
def test_a_bad_change_is_refused(text):
    with pytest.raises(ValueError, match="as in add:4@600"):
        FleetChange.parse(text)


def test_warming_needs_a_change():
    with pytest.raises(UsageError, match="need a fleet that changes"):
        Setup(warm=True)


def test_pods_are_added_drained_and_replaced_after_their_start_up_delay():
    changes = tuple(map(FleetChange.parse, ["add:2@10", "drain:1@40", "replace:1@50"]))
    setup = Setup(pods=2, speed=0.1, startup_seconds=20, change=changes)
    simulation = ScalingSimulation(traffic("unshared", 150), setup, "fastest")
    assert run_until(simulation, 25) == ["pod-0", "pod-1", None, None]
    assert run_until(simulation, 35) == ["pod-0", "pod-1", "pod-2", "pod-3"]
    assert run_until(simulation, 45) == ["pod-0", "pod-1", "pod-3"]
    assert run_until(simulation, 60) == ["pod-0", "pod-1", None]
    assert run_until(simulation, 115) == ["pod-4", "pod-5", "pod-6"]
    result = simulation.run()
    assert (result.requests, result.refused) == (150, 0)
    assert result.pod_hours * 3600 == pytest.approx(3 * simulation.clock.now + 40, abs=20)


@pytest.mark.parametrize("fleet", [{}, {"routers": 3}, {"prefill_pods": 2}])
def test_warming_keeps_hits_through_a_rolling_update(fleet):
    agents = traffic("agents", 500)
    setup = Setup(pods=5, speed=0.15, startup_seconds=20, change=(FleetChange("replace", 1, 100),), **fleet)
    cold, warm = (ScalingSimulation(agents, dataclasses.replace(setup, warm=on), "fastest").run() for on in (0, 1))
    assert warm.hit_rate > cold.hit_rate + (0.003 if "routers" in fleet else 0.02)
    assert warm.ttft_mean < cold.ttft_mean
    assert warm.warmed_tokens > cold.warmed_tokens == 0


def test_each_of_several_routers_reports_the_whole_need():
    """The first pods are too swamped to be timed."""

    def wanted(routers):
        setup = Setup(pods=2, autoscale=True, startup_seconds=10, routers=routers, prefill_token_us=800, speed=0.2)
        simulation = ScalingSimulation(traffic("unshared", 600), setup, "fastest")
        pods = len(run_until(simulation, 240))
        return pods, [sum(planner.wanted().values()) for planner in simulation.planners]

    (pods, [alone]), (_, each) = wanted(1), wanted(3)
    assert pods == pytest.approx(alone, rel=0.11)
    assert 10 < alone < 20
    assert 0.85 * alone < min(each) <= max(each) < 1.5 * alone


def test_each_role_gets_pods_for_its_own_work():
    setup = Setup(pods=2, prefill_pods=1, split="always", autoscale=True, startup_seconds=10, prefill_token_us=800)
    simulation = ScalingSimulation(traffic("unshared", 300), dataclasses.replace(setup, speed=0.2), "fastest")
    run_until(simulation, 80)
    assert simulation.metric("prefill") > 4 * simulation.metric("decode") > 0
