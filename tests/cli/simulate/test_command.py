import gzip
import json
import logging
import subprocess
import sys

import pytest
from cyclopts import CycloptsError

from warmpod.cli import run
from warmpod.simulate.settings import Goal
from warmpod_proto.runtime.errors import UsageError

SMALL = ["unshared", "--requests", "60", "--pods", "2", "--cache-tokens", "100000"]


@pytest.fixture(autouse=True)
def untouched_logging(monkeypatch):
    monkeypatch.setattr("warmpod.cli.configure_logging", lambda settings: None)


@pytest.fixture
def simulate(capsys):
    def lines(*arguments):
        assert run(["simulate", *map(str, arguments)]) == 0
        output = capsys.readouterr().out.splitlines()
        return list(map(json.loads, output)) if "--json" in arguments else output

    return lines


def test_json_has_one_object_per_policy(simulate):
    results = simulate(*SMALL, "--json", "--policy", "round-robin", "--policy", "fastest")
    assert [(each["policy"], each["requests"], each["hit_rate"]) for each in results] == [
        ("round-robin", 60, 0),
        ("fastest", 60, 0),
    ]
    for each in results:
        assert 0 < each["ttft_p50"] < each["ttft_p90"] < each["ttft_p99"]
        assert each["bound_ttft_mean"] < each["ttft_mean"] < each["e2e_mean"]


def test_the_table_has_every_policy_and_the_bound(simulate):
    lines = simulate(*SMALL)
    assert lines[0].startswith("Simulated: unshared, 60 requests, 2 pods of 100,000 tokens")
    rows = [line.split()[0] for line in lines if "%" in line]
    assert rows == [
        "fastest",
        "longest-prefix",
        "round-robin",
        "least-load",
        "threshold",
        "weighted",
        "additive",
        "product",
        "one",
    ]


def test_slo_finds_the_highest_load(simulate):
    options = [*SMALL, "--policy", "product", "--json"]
    (found,) = simulate(*options, "--slo", "ttft_mean=1.5")
    (beyond,) = simulate(*options, "--speed", found["speed"] * 1.1)
    assert (found["slo_met"], found["at_limit"]) == (True, False)
    assert found["ttft_mean"] <= 1.5 < beyond["ttft_mean"]


def test_a_goal_that_every_load_meets_is_said_to_be(simulate):
    (found,) = simulate("unshared", "--requests", "10", "--policy", "product", "--json", "--slo", "ttft_mean=1000")
    assert (found["speed"], found["at_limit"]) == (1024, True)


def test_slo_finds_the_fewest_pods(simulate):
    options = ["unshared", "--requests", "60", "--policy", "fastest", "--json"]
    (found,) = simulate(*options, "--slo", "p90=2s", "--find", "pods")
    (fewer,) = simulate(*options, "--pods", found["pods"] - 1)
    assert found["ttft_p90"] <= 2 < fewer["ttft_p90"]


def test_the_bound_has_as_many_pods_as_were_found(simulate):
    options = ["agents", "--requests", "30", "--cache-tokens", "40000", "--policy", "fastest"]
    found, bound = (line.split() for line in simulate(*options, "--slo", "p90=100", "--find", "pods") if "%" in line)
    _, alone = (line.split() for line in simulate(*options, "--pods", 1) if "%" in line)
    assert (found[1], bound[3], bound[4:]) == ("1", "1", alone[3:])


@pytest.mark.parametrize(("find", "key"), [("load", "speed"), ("pods", "pods")])
def test_a_goal_out_of_reach_is_said_to_be(simulate, find, key):
    options = [*SMALL, "--policy", "fastest", "--slo", "1ms", "--find", find]
    (result,) = simulate(*options, "--json")
    assert (result["slo_met"], result[key], result["ttft_mean"]) == (False, None, None)
    assert ["fastest", "none"] in [line.split() for line in simulate(*options)]


def test_the_plot_has_a_line_per_policy_and_the_bound(simulate, tmp_path):
    simulate(*SMALL, "--policy", "fastest", "--policy", "weighted", "--plot", tmp_path / "load.svg")
    picture = (tmp_path / "load.svg").read_text()
    assert all(label in picture for label in ("fastest", "weighted", "one pooled cache", "requests per second"))


@pytest.mark.parametrize("words", [["-", "--json"], ["--json", "--trace", "-"]])
def test_a_dash_reads_standard_input(words):
    trace = gzip.compress(b'{"timestamp": 0, "input_length": 700, "output_length": 5, "hash_ids": [0, 1]}\n' * 2)
    command = [sys.executable, "-m", "warmpod", "simulate", *words, "--policy", "fastest"]
    assert json.loads(subprocess.check_output(command, input=trace))["requests"] == 2


def test_a_misspelt_flag_does_not_pass_for_the_trace():
    with pytest.raises(CycloptsError, match=r"Unknown option.*--polcy.*--policy"):
        run(["simulate", "--polcy", "fastest", "-"])


def test_a_prompt_longer_than_the_cache_is_cut_with_a_warning(simulate, caplog):
    with caplog.at_level(logging.WARNING):
        (result,) = simulate("shared-prefix", "--requests", 5, "--cache-tokens", 4000, "--policy", "fastest", "--json")
    assert result["requests"] == 5
    assert "5 requests are longer than a pod's cache" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chats"], "neither a file nor a built-in workload .* Did you mean 'chat'"),
        (["."], "cannot read"),
        (["chat", "--cache-tokens", "100"], "less than one block"),
        (["chat", "--slow-pods", "9"], "only 8 pods"),
        (["chat", "--find", "pods"], "needs a goal"),
        (["chat", "--slo", "fast"], "as in ttft_p90=2"),
        (["chat", "--plot", "load.txt"], "must end in .png"),
        (["chat", "--plot", "no/such/folder/load.png"], "no folder"),
    ],
)
def test_a_mistake_is_named_before_any_run(arguments, message):
    with pytest.raises(UsageError, match=message):
        run(["simulate", *arguments])


@pytest.mark.parametrize(
    ("text", "goal"),
    [("2", Goal("ttft_p90", 2)), ("p99<500ms", Goal("ttft_p99", 0.5)), ("e2e_mean = 7.5s", Goal("e2e_mean", 7.5))],
)
def test_goals_are_read(text, goal):
    assert Goal.parse(text) == goal


def test_tenants_in_a_trace_get_the_priorities_of_the_file(simulate, tmp_path):
    rows = [
        {"timestamp": 20 * row, "input_length": 2048, "output_length": 2, "hash_ids": [*range(4 * row, 4 * row + 4)]}
        | {"tenant": "batch" if row % 10 else "chat"}
        for row in range(200)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "tenants.yaml").write_text("tenants:\n  chat: {priority: 1}\n")
    flags = ("--pods", 1, "--speed", 1, "--policy", "fastest", "--tenants-file", tmp_path / "tenants.yaml", "--json")
    (result,) = simulate(tmp_path / "trace.jsonl", *flags)
    batch, chat = result["tenants"].values()
    assert (batch["requests"], chat["requests"]) == (180, 20)
    assert chat["ttft_p90"] < 1 < 10 < batch["ttft_p90"]


def test_two_teams_each_get_a_row(simulate):
    lines = simulate("two-teams", "--requests", 200, "--pods", 2, "--policy", "fastest")
    assert sorted(line.split()[0] for line in lines if "%" in line) == ["batch", "chat", "fastest", "one"]
