"""`--adapter-source`, with real workers."""

import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.error import HTTPError

import openai
import pytest

from tests.support.calls import call, metric_sum
from tests.support.fleet import INSTANT, Worker, pod_flags, workers
from tests.support.processes import free_address, wait_until, warmpod
from warmpod_indexer.fleet.calls import Reply
from warmpod_router.live.adapters import describe_failure
from warmpod_router.protocol.adapter_sources import AdapterSource

SEATS = 2
ROUTES = ("--adapter-routes", "--max-adapters", SEATS)
SOURCES = [f"--adapter-source={name}=/adapters/{name}" for name in "abcdefgh"]


@contextmanager
def router(pods, *flags):
    listen, admin = free_address(), free_address()
    with warmpod("router", *pod_flags(pods), "--listen", listen, "--admin", admin, *flags) as process:
        process.wait_for(f"http://{admin}/readyz")

        def ask(model, **fields):
            body = {"model": model, "prompt": "Hello. " * 20, "max_tokens": 1} | fields
            try:
                return SimpleNamespace(status=200, **call(f"http://{listen}/v1/completions", body)._asdict())
            except HTTPError as error:
                return SimpleNamespace(status=error.code, body=json.load(error))

        def changes(result):
            lines = call(f"http://{admin}/metrics").body.splitlines()
            return sum(float(line.split()[-1]) for line in lines if f'result="{result}"' in line and "_total" in line)

        yield SimpleNamespace(url=f"http://{listen}", admin=f"http://{admin}", ask=ask, changes=changes)


def loaded(pod):
    return {model["id"] for model in call(f"{pod.url}/v1/models").body["data"]} - {pod.model}


@pytest.fixture(scope="module")
def shared_pods():
    with workers(2, *ROUTES, "--step-ms", 20) as pods:
        yield pods


@pytest.fixture
def pods(shared_pods):
    yield shared_pods
    for pod in shared_pods:
        for name in loaded(pod):
            pod.post("/v1/unload_lora_adapter", {"lora_name": name})


@pytest.mark.parametrize("processes", [1, 2])
def test_the_first_requests_load_it_on_one_pod(pods, processes):
    with router(pods, *SOURCES, "--alias=chat=b", "--processes", processes) as it, ThreadPoolExecutor(6) as threads:
        listed = {model["id"]: model for model in call(f"{it.url}/v1/models").body["data"]}
        assert (listed["a"]["parent"], listed["a"]["root"]) == ("demo", "/adapters/a")
        assert not any(map(loaded, pods))
        answers = list(threads.map(it.ask, "aaaaaa"))
        assert {(answer.status, answer.body["model"]) for answer in answers} == {(200, "a")}
        assert sorted(map(sorted, map(loaded, pods))) == [[], ["a"]]
        again = it.ask("a")
        hit = again.body["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert int(again.headers["x-warmpod-cached-tokens"]) == hit > 100
        assert [it.ask(name).status for name in ("chat", "/adapters/c", "z")] == [200, 404, 404]
        assert it.changes("loaded") == 2


def test_idle_adapters_make_room_and_others_are_left_alone(pods):
    for pod, name in zip(pods, ("theirs", "h"), strict=True):
        pod.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": f"/adapters/{name}"})
    with router(pods, *SOURCES) as it:
        for name in "aaaaaaaaaabcdefg":
            assert it.ask(name).status == 200
        assert ["theirs" in loaded(pods[0]), "h" in loaded(pods[1])] == [True, True]
        ours = [loaded(pod) - {"theirs", "h"} for pod in pods]
        assert list(map(len, ours)) == [SEATS, SEATS]
        assert {"a", "g"} <= ours[0] | ours[1]
        assert (it.changes("loaded"), it.changes("unloaded")) == (7, 3)


def test_a_busy_adapter_spreads(pods):
    with (
        router(pods, *SOURCES) as it,
        openai.OpenAI(base_url=f"{it.url}/v1", api_key="-") as client,
        ExitStack() as streams,
    ):
        for count in range(12):
            streams.enter_context(client.completions.create(model="a", prompt="Hi", max_tokens=100_000, stream=True))
            assert count > 6 or sum(map(len, map(loaded, pods))) == 1
        wait_until(lambda: it.ask("a").status == 200 and all(map(loaded, pods)), "a second pod to get the adapter")


def test_replicas_agree_and_survive_each_other_s_unloads(pods):
    with router(pods, *SOURCES) as one, router(pods, *SOURCES) as other, ThreadPoolExecutor(2) as threads:
        assert [answer.status for answer in threads.map(lambda it: it.ask("a"), (one, other))] == [200, 200]
        assert sorted(map(sorted, map(loaded, pods))) == [[], ["a"]]
        dice = random.Random(0)
        assert {dice.choice([one, other]).ask(dice.choice("abcdefgh")).status for _ in range(80)} == {200}
        assert all(len(loaded(pod)) <= SEATS + 2 for pod in pods)
        assert metric_sum(one.admin, "warmpod_pod_ejections_total") == 0


def test_a_drained_pod_s_adapter_is_loaded_elsewhere(pods, tmp_path):
    def configure(drained):
        listed = [pod.pod + ",drain=true" * (pod.id == drained) for pod in pods]
        (tmp_path / "router.yaml").write_text(f"pod: {listed}\nadapter-source: |\n  a = /adapters/a\n")

    configure(None)
    with router([], "--config", tmp_path / "router.yaml") as it:
        configure(first := it.ask("a").headers["x-warmpod-pod"])
        wait_until(lambda: it.ask("a").headers["x-warmpod-pod"] != first, "the other pod to answer")


def test_a_load_moves_on_when_its_pod_leaves(pods, tmp_path):
    def configure(pod):
        (tmp_path / "router.yaml").write_text(f"pod: ['{pod.pod}']")

    configure(pods[0])
    with router([], *SOURCES, "--config", tmp_path / "router.yaml") as it, ThreadPoolExecutor(1) as threads:
        assert it.ask("a").status == 200
        (tmp_path / "router.yaml").write_text(f"pod: ['{pods[0].pod}', '{pods[1].pod},drain=true']")
        wait_until(lambda: metric_sum(it.admin, "warmpod_pod_healthy") == 2)
        pods[0].process.send(signal.SIGSTOP)
        try:
            asked = threads.submit(it.ask, "b")
            time.sleep(0.3)
            configure(pods[1])
            assert asked.result(20).headers["x-warmpod-pod"] == pods[1].id
        finally:
            pods[0].process.send(signal.SIGCONT)


@pytest.mark.parametrize(
    ("status", "body", "is_off"),
    [
        (404, {"detail": "Not Found"}, True),
        (404, {"error": {"message": "Loading lora a failed: No adapter found for /adapters/a"}}, False),
        (500, {"error": {"message": "LoRA rank 64 is greater than max_lora_rank 16."}}, False),
        (400, {"error_message": "No such folder"}, False),
        (200, "Success", False),
    ],
)
def test_the_engine_s_flags_are_named_only_if_its_route_is_off(status, body, is_off):
    text = describe_failure(Reply(status, json.dumps(body).encode()), "/adapters/a", "It needs --enable-lora.")
    assert ("--enable-lora" in text) == is_off


def test_a_failed_load_names_its_cause(pods):
    with ExitStack() as stack:
        closed = stack.enter_context(Worker(*INSTANT, model="other")).wait()
        sources = "a=/adapters/a", "b=/adapters/b,model=other", "c=/adapters/c,model=demo", "d=/d,model=gone"
        it = stack.enter_context(router([*pods, closed], *(f"--adapter-source={source}" for source in sources)))
        assert it.ask("c").status == 200
        for name, status, cause in [("a", 503, ",model=BASE"), ("b", 503, "--adapter-routes"), ("d", 404, "gone")] * 2:
            answer = it.ask(name)
            assert (answer.status, cause in answer.body["error"]["message"]) == (status, True)
        assert it.changes("failed") == 1


@pytest.mark.parametrize(
    ("text", "source"),
    [
        (" sql = /my adapters/sql ", ("sql", "/my adapters/sql", None)),
        ("org/sql:2=org/sql-lora, Model = llama3:8b", ("org/sql:2", "org/sql-lora", "llama3:8b")),
        *((text, None) for text in ("sql", "=/a", "sql=", "a b=/c", "sql=/a,rank=8", "sql=/a,model=")),
    ],
)
def test_sources_as_people_type_them(text, source):
    if source:
        assert AdapterSource.parse(text) == AdapterSource(*source)
    else:
        with pytest.raises(ValueError, match="NAME=PATH"):
            AdapterSource.parse(text)
