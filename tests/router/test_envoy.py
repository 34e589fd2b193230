"""Real Envoy with the example configuration, the picker, and real workers."""

from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from tests.support.calls import call, metric_sum
from tests.support.envoy import envoy
from tests.support.fleet import pod_flags, workers
from tests.support.processes import free_address, wait_until, warmpod

HELLO = ({"role": "user", "content": "Hello"},)
# These workers prefill in no time, so the default policy would rightly learn not to care for their caches.
BY_PREFIX = ("--policy", "longest-prefix")
QUICK = ("--step-ms", 2, "--decode-context-ns", 0, "--prefill-token-us", 0, "--prefill-context-ns", 0)


@pytest.fixture(scope="module")
def fleet():
    picker, admin = free_address(), free_address()
    with (
        workers(2, *QUICK, "--cache-tokens", 3_000_000, "--block-size", 128) as pods,
        warmpod(
            "router", *pod_flags(pods), *BY_PREFIX, "--ext-proc", picker, "--listen", free_address(), "--admin", admin
        ) as router,
    ):
        router.wait_for(f"http://{admin}/readyz")
        yield SimpleNamespace(pods=pods, picker=picker, admin=admin)


@pytest.fixture(scope="module", params=["all", "sampled"])
def client(fleet, request):
    with (
        envoy(fleet.picker, request.param) as (_, url),
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield client


def metric(fleet, name):
    return metric_sum(f"http://{fleet.admin}", f"warmpod_router_{name}")


def turn(client, messages, **options):
    """Streams an answer, adds it to the chat, and returns the pod, the prediction and the usage."""
    options = {"max_tokens": 8, "stream_options": {"include_usage": True}} | options
    chunks = client.chat.completions.create(model="demo", messages=messages, stream=True, **options)
    received = list(chunks)
    text = "".join(choice.delta.content or "" for chunk in received for choice in chunk.choices)
    messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Go on."}]
    headers = chunks.response.headers
    return headers["x-warmpod-pod"], int(headers["x-warmpod-cached-tokens"]), received[-1].usage


@pytest.mark.parametrize("size", [2000, 1_000_000])
def test_chats_reach_the_pod_that_holds_their_prefix(fleet, client, size):
    for pod in fleet.pods:
        messages = [{"role": "user", "content": f"{pod.id} {size} {client.base_url}".ljust(size, ".")}]
        # Warmed behind the picker's back, so that only the events can tell it where the prefix is.
        pod.post("/v1/chat/completions", {"model": "demo", "messages": messages, "max_tokens": 1})
        wait_until(lambda: best_hit(fleet, messages) > size - 128, "the events")  # noqa: B023
        for _ in range(2):
            chosen, predicted, usage = turn(client, messages)
            assert chosen == pod.id
            assert size - 128 < predicted <= usage.prompt_tokens_details.cached_tokens
    wait_until(lambda: metric(fleet, "pod_in_flight") == 0, "the load to be released")


def best_hit(fleet, messages):
    scores = call(f"http://{fleet.admin}/v1/score", {"model": "demo", "messages": messages}).body
    return scores["pods"][0]["cached_tokens"]


def test_whole_answers_models_and_refusals_pass(client):
    assert client.chat.completions.create(model="demo", messages=HELLO, max_tokens=3).usage.completion_tokens == 3
    assert [model.id for model in client.models.list()] == ["demo"]
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        client.chat.completions.create(model="none", messages=HELLO)
    with pytest.raises(openai.NotFoundError, match="not an inference route"):
        client.post("/load_lora_adapter", cast_to=object, body={})


def test_a_client_cannot_name_the_destination(fleet, client):
    messages = [{"role": "user", "content": "Stay with me. " * 100}]
    home, _, _ = turn(client, messages)
    other = next(pod.id for pod in fleet.pods if pod.id != home)
    _, _, usage = turn(client, messages, extra_headers={"x-gateway-destination-endpoint": other})
    assert usage.prompt_tokens_details.cached_tokens > 1000


def test_a_route_may_have_a_prefix_that_the_gateway_strips(fleet):
    with (
        envoy(fleet.picker, prefix="/team-a/llama-3.1") as (_, url),
        openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client,
    ):
        messages = [{"role": "user", "content": "Behind a prefix. " * 100}]
        turn(client, messages)
        assert turn(client, messages)[1] > 1000


def leave_a_stream(fleet, client):
    with client.chat.completions.create(model="demo", messages=HELLO, max_tokens=100_000, stream=True) as chunks:
        for _ in range(20):
            next(chunks)
        assert metric(fleet, "pod_in_flight") == 1
    wait_until(lambda: metric(fleet, "pod_in_flight") == 0, "the load to be released")
    wait_until(lambda: sum(pod.metric("vllm:num_requests_running") for pod in fleet.pods) == 0, "the pod to stop")


def test_a_client_that_leaves_releases_its_load(fleet, client):
    leave_a_stream(fleet, client)


def test_load_is_counted_to_the_end_when_answers_bypass_the_picker(fleet):
    with (
        envoy(fleet.picker, answers="none") as (_, url),
        openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client,
    ):
        leave_a_stream(fleet, client)
        assert turn(client, [*HELLO])[2].completion_tokens == 8
        wait_until(lambda: metric(fleet, "pod_in_flight") == 0, "the load to be released")


def test_a_busy_picker_checks_whole_answers_and_a_sample_of_the_streams(fleet):
    with envoy(fleet.picker, "sampled") as (_, url), openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
        messages = [{"role": "user", "content": "Sample me. " * 100}]

        def checks_after(answer, others=0):
            before = metric(fleet, "predictions_total")
            answer()
            # A client stops at [DONE], which it can have before the picker has seen the stream end.
            wait_until(lambda: metric(fleet, "pod_in_flight") == others, "the load to be released")
            return metric(fleet, "predictions_total") - before

        def whole():
            assert client.chat.completions.create(model="demo", messages=messages, max_tokens=2).usage

        def streamed():
            assert turn(client, [*messages])[2].completion_tokens == 8

        checks_after(whole)
        assert [checks_after(whole), checks_after(streamed)] == [1, 1]
        with ExitStack() as streams:
            for _ in range(4):
                endless = client.chat.completions.create(model="demo", messages=HELLO, max_tokens=100_000, stream=True)
                next(streams.enter_context(endless))
            assert [checks_after(whole, others=4), checks_after(streamed, others=4)] == [1, 0]
        wait_until(lambda: metric(fleet, "pod_in_flight") == 0, "the load to be released")
        assert checks_after(streamed) == 1
