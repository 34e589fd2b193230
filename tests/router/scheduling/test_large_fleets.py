"""Past 64 pods, the scheduler prices a shortlist, and says whose metrics to read first."""

from collections import Counter

import pytest

from tests.router.scheduling.harness import Harness, text
from warmpod_router.scheduling.polling import urgency

PODS = [f"pod-{number}" for number in range(150)]


@pytest.mark.parametrize("size", [70, 150])
def test_the_index_is_asked_for_as_few_pods_at_any_size(size):
    fleet = Harness(PODS[:size])
    wanted = fleet.scheduler.pods_to_score(fleet.request(1000))
    assert 0 < wanted.limit + len(wanted.also) <= 16


def test_pods_that_tie_on_a_system_prompt_share_the_requests():
    fleet, system = Harness(PODS), text(1024)
    chosen = Counter(fleet.choose(system + text(200), dict.fromkeys(PODS, 1024)).pod for _ in PODS)
    assert len(chosen) > 0.9 * len(PODS)


def test_a_prefix_that_was_just_routed_is_found_before_its_events_arrive():
    fleet, document = Harness(PODS), text(8000)
    first = fleet.choose(document)
    first.first_token(fleet.now)
    assert fleet.choose(document + text(50)).pod == first.pod


def test_pods_in_doubt_are_read_first_and_idle_ones_last():
    fleet = Harness(["idle", "busy", "outside", "full"])
    fleet.decoding("busy", 2)
    fleet.decoding("full", 2)
    fleet.measure("busy", running=2)
    fleet.measure("outside", running=5)
    fleet.measure("full", running=2, kv_usage=0.9)
    weights = {pod: urgency([fleet.target(pod)], fleet.now) for pod in fleet.pods}
    assert weights["idle"] < weights["busy"] < weights["outside"] == weights["full"]
