"""Simulated fleets with prefill and decode pods."""

import dataclasses
import json

import pytest

from tests.cli.simulate.test_runs import ROUND, traffic_of
from warmpod.cli import run
from warmpod.simulate.simulation import simulate
from warmpod_proto.runtime.errors import UsageError

PAIR = dataclasses.replace(ROUND, pods=2, prefill_pods=1, transfer_token_us=20)
SMALL = ["simulate", "unshared", "--requests=80", "--pods=4", "--cache-tokens=200000", "--policy=fastest"]


@pytest.fixture
def output(capsys, monkeypatch):
    def of(*arguments):
        assert run([*SMALL, *arguments]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else " ".join(text.split())

    monkeypatch.setattr("warmpod.cli.configure_logging", lambda settings: None)
    return of


def test_a_split_request_takes_its_prefill_its_transfer_and_one_step():
    result = simulate(traffic_of((0, 1, 2500, 11)), dataclasses.replace(PAIR, split="always"), "fastest")
    assert result.split_share == 1
    assert result.ttft_mean == pytest.approx(3 * 0.01 + 0.25 + 2500 * 20e-6 + 0.01, abs=1e-3)


@pytest.mark.parametrize(("split", "gap", "good"), [("never", 0.11, 0.5), ("always", 0.01, 1)])
def test_a_prefill_stalls_a_stream_unless_it_is_split(split, gap, good):
    result = simulate(
        traffic_of((0, 1, 100, 100), (0.3, 2, 5000, 2)), dataclasses.replace(PAIR, split=split), "fastest"
    )
    assert (result.itl_p99, result.good_share) == pytest.approx((gap, good), abs=1e-3)


def test_the_split_and_goodput_are_reported(output):
    result = output("--prefill-pods=2", "--json")
    assert (result["prefill_pods"], result["simulated"]) == (2, True)
    assert 0 < result["split_share"] <= 1
    assert result["goodput"] == pytest.approx(result["good_share"] * result["turns_per_hour"] / 3600, rel=1e-4)
    assert "4 pods of 200,000 tokens, 2 of them for prefill" in output("--prefill-pods=2")


def test_a_tight_gap_finds_a_mix_of_roles_and_a_loose_one_says_not_to_split(output):
    tight = output("--slo=ttft_p90=5,itl_p99=0.03", "--find=pods", "--json")
    assert 0 < tight["prefill_pods"] < tight["pods"]
    assert (tight["itl_p99"] <= 0.03, tight["ttft_p90"] <= 5) == (True, True)
    assert "Not splitting is best" in output("--slo=ttft_p90=5,itl_p99=5", "--find=pods")


@pytest.mark.parametrize(
    ("argument", "said"), [("--prefill-pods=4", "none of 4 --pods"), ("--split=always", "needs --prefill-pods")]
)
def test_roles_that_make_no_fleet_are_refused(output, argument, said):
    with pytest.raises(UsageError, match=said):
        output(argument)
