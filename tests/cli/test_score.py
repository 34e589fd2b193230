"""`warmpod score` against a real router, which also serves gRPC."""

import json
from types import SimpleNamespace

import pytest

from tests.support.calls import call
from tests.support.fleet import INSTANT, pod_flags, workers
from tests.support.processes import free_address, wait_until, warmpod
from warmpod import Client, score, score_tables
from warmpod.cli import run
from warmpod_proto.runtime.errors import UsageError

TEXT = "0123456789abcdef" * 4 + "!"


@pytest.fixture(scope="module")
def fleet():
    admin, grpc = free_address(), free_address()
    with workers(2, *INSTANT, "--block-size", 16, "--adapter", "sql") as (warm, cold):
        flags = ["--listen", free_address(), "--admin", admin, "--grpc", grpc, *pod_flags([warm, cold])]
        with warmpod("router", *flags) as router:
            router.wait_for(f"http://{admin}/readyz")
            warm.complete(TEXT)
            wait_until(lambda: Client(f"http://{admin}").score("demo", TEXT).pods[0].cached_tokens == 64)
            yield SimpleNamespace(warm=warm.id, cold=cold.id, admin=admin, grpc=grpc)


@pytest.fixture
def ask(capsys, monkeypatch):
    monkeypatch.setattr("warmpod.cli.configure_logging", lambda _: None)

    def ask(*arguments, status=0):
        assert run(["score", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return ask


def row(output, pod):
    return next(line for line in output.splitlines() if pod in line).split()


def test_a_table_of_hits_with_the_only_model_as_the_default(ask, fleet):
    output = ask(TEXT, "--indexer", fleet.grpc)
    assert output.startswith("65 prompt tokens")
    assert row(output, fleet.warm)[:7] == [fleet.warm, "0", "exact", "64", "98%", "gpu", "64"]
    assert row(output, fleet.cold)[3:5] == ["0", "0%"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_responses_body_as_an_editor_saves_it(ask, fleet, tmp_path, encoding):
    (tmp_path / "body.json").write_text('{"input": "Hi"}\r\n', encoding)
    assert ask("--body", tmp_path / "body.json", "--indexer", fleet.grpc).startswith("21 prompt tokens")


def test_text_ids_and_a_file_agree(ask, fleet, tmp_path):
    (tmp_path / "body.json").write_text(json.dumps({"model": "demo", "prompt": TEXT, "max_tokens": 3}))
    ways = [[TEXT], ["--tokens", list(TEXT.encode())], ["--body", tmp_path / "body.json"]]
    for way in ways:
        answer = json.loads(ask(*way, "--router", fleet.admin, "--json", "--pods", fleet.warm))
        assert [pod["cached_tokens"] for pod in answer["pods"]] == [64]


@pytest.mark.parametrize("flags", [["--model", "sql"], ["--cache-salt", "pepper"], ["--chat"]])
def test_what_splits_the_cache_misses(ask, fleet, flags):
    answer = json.loads(ask(TEXT, *flags, "--indexer", fleet.grpc, "--json"))
    assert [pod["cached_tokens"] for pod in answer["pods"]] == [0, 0]


def test_with_no_prompt_it_lists_the_pods(ask, fleet):
    words = row(ask("--router", fleet.admin), fleet.warm)
    assert words[2:6] == ["exact", "yes", "4", "16"] and words[-2:] == ["demo,", "sql"]


def test_explain_names_the_winner_and_the_block_where_the_prompt_leaves_the_cache(ask, fleet):
    output = ask(TEXT[:40] + "something else " * 5, "--explain", "--router", fleet.admin)
    assert row(output, fleet.warm)[:5] == ["*", fleet.warm, "0", "exact", "32"]
    assert f"It would go to {fleet.warm}" in output and "at block 2: tokens 32 to 47" in output
    assert "No pod holds the prompt's first block" in ask("x" + TEXT, "--explain", "--router", fleet.admin)
    assert "holds all of the prompt" in ask(TEXT, "--explain", "--router", fleet.admin)
    for pod in json.loads(ask(TEXT, "--explain", "--router", fleet.admin, "--json"))["pods"]:
        assert pod["terms"] and pod["cost"] == pytest.approx(sum(pod["terms"].values()))


def test_with_no_address_it_tries_the_indexer_and_then_the_router(ask, fleet, monkeypatch):
    monkeypatch.setattr(score, "_DEFAULT_INDEXER", free_address())
    monkeypatch.setattr(score, "_DEFAULT_ROUTER", fleet.admin)
    assert fleet.warm in ask(TEXT)
    monkeypatch.setattr(score, "_DEFAULT_ROUTER", free_address())
    assert "Name a server with --indexer or --router" in ask(TEXT, status=1)


def test_a_name_from_a_pod_cannot_steer_the_terminal():
    assert score_tables._cell("\x1b[2J[red]x\n").plain == "\\x1b[2J[red]x\\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["x", "--tokens", "1"], "only one of"),
        (["--tokens", "1,two"], "whole numbers"),
        (["--explain"], "needs a request"),
        (["x", "--explain", "--indexer", "a:1"], "use --router"),
        (["--indexer", "nonsense"], "--indexer: expected HOST:PORT"),
        (["--body", "no-such-file.json"], "cannot read --body"),
        (["--body", __file__], "not a JSON object"),
    ],
)
def test_mistakes_are_named(ask, arguments, words):
    with pytest.raises(UsageError, match=words):
        ask(*arguments)


def test_a_tenants_request_is_explained_with_its_key(ask, tmp_path):
    listen, admin, key_file = free_address(), free_address(), tmp_path / "key"
    key_file.write_text("k1\n")
    with (
        workers(1, *INSTANT, "--block-size", 16) as pods,
        warmpod("router", "--listen", listen, "--admin", admin, "--salt-by-key", *pod_flags(pods)) as router,
    ):
        router.wait_for(f"http://{admin}/readyz")
        body = {"model": "demo", "prompt": TEXT, "cache_salt": "team"}
        call(f"http://{listen}/v1/completions", body, {"Authorization": "Bearer k1"})
        question = (TEXT, "--explain", "--router", admin, "--cache-salt", "team")
        assert "--tenant-key-file" in ask(*question)
        wait_until(lambda: "holds all of the prompt" in ask(*question, "--tenant-key-file", str(key_file)))
