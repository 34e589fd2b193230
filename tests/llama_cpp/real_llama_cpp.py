"""Real llama.cpp behind the router. `make test-llama-cpp` runs this; its name keeps it out of the usual suite."""

import json
import random
import urllib.request
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from tests.llama_cpp.servers import MODEL, LlamaServer, write_model
from tests.support.calls import call, metric_sum
from tests.support.chats import said
from tests.support.processes import free_address, wait_until, warmpod

REQUESTS = 300
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOKENS = range(300, 9000)


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama") / "tiny.gguf")


@contextmanager
def fleet(model_file, count, *flags, router_flags=()):
    listen, admin = free_address(), free_address()
    with ExitStack() as stack:
        servers = [stack.enter_context(LlamaServer(model_file, "--ctx-size", 4096, *flags)) for _ in range(count)]
        pods = [f"--pod={server.ready().url}" for server in servers]
        router = stack.enter_context(warmpod("router", *pods, "--listen", listen, "--admin", admin, *router_flags))
        router.wait_for(f"http://{admin}/readyz")
        yield SimpleNamespace(pods=pods, servers=servers, url=f"http://{listen}", admin=f"http://{admin}")


def hits(answer):
    """The prediction, and what the server reported."""
    return int(answer.headers["x-warmpod-cached-tokens"]), answer.body["timings"]["cache_n"]


def post(url, body):
    data = json.dumps({"model": MODEL} | body).encode()
    return urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"}))


@pytest.mark.parametrize("flags", [(), ("--parallel", 1), ("--parallel", 2)], ids=str)
def test_hits_of_branching_prompts_are_predicted_to_the_token(model_file, flags):
    dice, prompts, results = random.Random(1), [[]], []
    with fleet(model_file, 2, *flags) as it:
        for _ in range(REQUESTS):
            base = dice.choice(prompts[-12:]) if dice.random() < 0.85 else []
            base = base[: dice.choice([300, dice.randint(0, len(base))])]
            prompts.append(base + dice.choices(TOKENS, k=dice.choice([0, 5, 30, 100]) if base else 60))
            body = {"model": MODEL, "prompt": prompts[-1], "max_tokens": dice.choice([1, 1, 8])}
            results.append(hits(call(it.url + COMPLETIONS, body)))
    right = sum(predicted == cached for predicted, cached in results)
    print(f"\n{flags}: {right} of {REQUESTS} predictions equal cache_n; {sum(each > 0 for _, each in results)} hit")
    assert right >= 0.95 * REQUESTS


def test_chats_stay_on_their_server_and_are_tokenized_by_it(model_file):
    with fleet(model_file, 2) as it:
        chats = [SimpleNamespace(messages=[said("system", f"{topic} " * 40)], pods=set(), before=0) for topic in "abcd"]
        for turn in range(4):
            for chat in chats:
                chat.messages.append(said("user", f"Question {turn}?"))
                answer = call(it.url + CHAT, {"model": MODEL, "messages": chat.messages, "max_tokens": 4})
                predicted, cached = hits(answer)
                # The ids of the last answer are not known, so a prediction leaves those out.
                assert turn == 0 or chat.before == predicted <= cached <= predicted + 4
                chat.before = answer.body["usage"]["prompt_tokens"]
                chat.pods.add(answer.headers["x-warmpod-pod"])
                chat.messages.append(said("assistant", answer.body["choices"][0]["message"]["content"]))
        assert [len(chat.pods) for chat in chats] == [1] * 4
        assert metric_sum(it.admin, 'warmpod_prompts_tokenized_total{way="engine"}') == 16
        pods = call(f"{it.admin}/v1/pods").body["pods"]
        assert [(pod["engine"], pod["state"]) for pod in pods] == [("llama.cpp", "estimated")] * 2


def test_a_busy_slot_shares_nothing(model_file):
    body = {"model": MODEL, "prompt": list(range(300, 500)), "max_tokens": 1}
    with fleet(model_file, 1) as it, post(it.url + COMPLETIONS, body | {"max_tokens": 1800, "stream": True}) as stream:
        stream.readline()
        assert hits(call(it.url + COMPLETIONS, body)) == (0, 0)
        assert hits(call(it.url + COMPLETIONS, body)) == (199, 199)


def test_a_stream_s_hit_is_read_from_its_timings(model_file):
    body = {"messages": [said("user", "When is high tide?")], "max_tokens": 2, "stream": True}
    with fleet(model_file, 1) as it:
        for _ in range(2):
            with post(it.url + CHAT, body) as stream:
                assert b'"usage"' not in stream.read()
        wait_until(lambda: metric_sum(it.admin, "warmpod_router_predictions_total") == 2, seconds=5)


@pytest.mark.parametrize("flags", [(), ("--metrics",)], ids=str)
def test_a_server_that_others_keep_busy_is_avoided(model_file, flags):
    long_answer = {"prompt": [300], "max_tokens": 2000, "stream": True}
    with fleet(model_file, 2, *flags, router_flags=("--metrics-interval", 0.05)) as it, ExitStack() as streams:
        for _ in range(3):
            streams.enter_context(post(it.servers[0].url + COMPLETIONS, long_answer))
        explain = {"model": MODEL, "prompt": [400]}
        wait_until(lambda: any(pod["in_flight"] == 3 for pod in call(f"{it.admin}/v1/explain", explain).body["pods"]))
        for token in range(4):
            answer = call(it.url + COMPLETIONS, {"model": MODEL, "prompt": [500 + token], "max_tokens": 1})
            assert answer.headers["x-warmpod-pod"] == it.servers[1].id


def test_its_500_for_a_client_s_mistake_is_no_fault_of_a_pod(model_file):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    mistakes = [{"messages": [{"content": "no role"}]}, {"messages": [said("user", [image])]}]
    mistakes.append({"messages": [said("user", "Hello")], "tools": [{"type": "unknown"}]})
    with fleet(model_file, 2) as it:
        for body in mistakes * 3:
            with pytest.raises(HTTPError, match="500"):
                post(it.url + CHAT, body)
        assert metric_sum(it.admin, "warmpod_router_failures_total") == 0


def test_isolation_is_refused_with_the_cause(model_file):
    with fleet(model_file, 1, router_flags=("--salt-by-key",)) as it, pytest.raises(HTTPError) as refusal:
        call(it.url + CHAT, {"model": MODEL, "messages": [said("user", "Hello")]}, {"Authorization": "Bearer one"})
    assert "llama.cpp" in json.load(refusal.value)["error"]["message"]


def test_the_doctor_passes_it_and_names_its_own_flags(model_file):
    with fleet(model_file, 1) as it, warmpod("doctor", *it.pods, "--json") as doctor:
        assert doctor.wait() == 0
        (report,) = json.loads(doctor.output())["pods"]
    assert [(probe["predicted_tokens"], probe["cached_tokens"]) for probe in report["probes"]] == [(33, 33)]
    assert set(report["salts"].values()) == {"ignored"}
    fixes = {cause["code"]: cause["fix"] for finding in report["findings"] for cause in finding["causes"]}
    assert (list(fixes), fixes["no-load"]) == (["salt-ignored", "no-load"], "Start the server with --metrics.")
