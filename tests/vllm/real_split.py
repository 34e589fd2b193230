"""A real prefill server and a real decode server, with NIXL, behind the router. `make test-vllm` runs this.

`KV_CONNECTOR=NixlPushConnector` sends fewer requests, in push mode.
"""

import json
import os
import random
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.calls import call, metric_sum
from tests.support.chats import said
from tests.support.models import SMOLLM2
from tests.support.processes import free_address, free_endpoint, wait_until, warmpod
from tests.vllm.real_vllm import WORDS
from tests.vllm.servers import with_nixl

pytestmark = pytest.mark.timeout(3600)

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
CONNECTOR = os.environ.get("KV_CONNECTOR", "NixlConnector")
REQUESTS = 100 if CONNECTOR == "NixlConnector" else 16
SECRETS = ("apple", "stone", "tiger", "window", "river", "candle", "purple", "engine")
TOKENS = 6


@pytest.fixture(scope="module")
def fleet():
    """In float32, since with fewer bits even two whole runs often differ."""
    events, listen, admin = free_endpoint(), free_address(), free_address()
    flags = ("--enable-prompt-tokens-details", "--dtype", "float32")
    with ExitStack() as stack:
        replays = {role: free_endpoint() for role in ("prefill", "decode")}
        engines = {
            role: stack.enter_context(with_nixl(role, *flags, connector=CONNECTOR, events=events, replay=replay))
            for role, replay in replays.items()
        }
        pods = [f"--pod={engines[role].ready().url},role={role},replay={replays[role]}" for role in engines]
        options = [*pods, "--events", events, "--admin", admin]
        # On an idle fleet the default policy would split nothing.
        router = stack.enter_context(warmpod("router", *options, "--listen", listen, "--policy", "longest-prefix"))
        router.wait_for(f"http://{admin}/readyz")
        urls = {"url": f"http://{listen}", "admin": f"http://{admin}"}
        yield SimpleNamespace(**engines, **urls, options=options)


def body_for(route, text, stream=False, **more):
    fields = {
        CHAT: {"messages": [said("user", text)], "max_tokens": TOKENS, "min_tokens": 2},
        COMPLETIONS: {"prompt": f"{text}\nThe secret word is", "max_tokens": TOKENS},
        MESSAGES: {"messages": [said("user", text)], "max_tokens": TOKENS},
        RESPONSES: {"input": text, "max_output_tokens": TOKENS},
    }[route]
    usage = {"stream_options": {"include_usage": True}} if stream and route in (CHAT, COMPLETIONS) else {}
    return {"model": SMOLLM2, "temperature": 0, "stream": stream} | fields | usage | more


def text_of(answer):
    if isinstance(answer, str):
        lines = [line.removeprefix("data: ") for line in answer.splitlines() if line.startswith("data: {")]
        return "".join(text_of(json.loads(line)) for line in lines)
    match answer:
        case {"choices": [{"text": text} | {"message": {"content": text}} | {"delta": {"content": text}}]}:
            return text or ""
        case {"content": [{"text": text}]} | {"output": [{"content": [{"text": text}]}]} | {"delta": {"text": text}}:
            return text
        case {"type": "response.output_text.delta", "delta": text}:
            return text
    return ""


def test_split_answers_equal_whole_ones_and_each_prediction_is_exact(fleet):
    dice, sent, tally = random.Random(1), [], Counter()

    def words(least, most):
        return " ".join(dice.choices(WORDS, k=dice.randint(least, most)))

    # Only the transferred blocks hold the secret, so an answer from other blocks would name another.
    openings = [f"The secret word is {secret}. Remember it. {words(30, 70)}" for secret in SECRETS]
    for number in range(REQUESTS):
        route, stream = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)[number % 4], bool(number // 4 % 2)
        (opening,) = dice.choices(openings, weights=[6, 6, 4, 4, 2, 2, 1, 1])
        text = f"{opening} {words(0, 30)}. What is the secret word?"
        salt = dice.choice([{}, {}, {"cache_salt": "red"}])
        answer = call(fleet.url + route, body_for(route, text, stream, **salt), {"x-request-id": f"r{number}"})
        assert (answer.headers["x-warmpod-prefill-pod"], answer.headers["x-warmpod-pod"]) == (
            fleet.prefill.id,
            fleet.decode.id,
        )
        report = call(f"{fleet.admin}/v1/requests/r{number}").body
        (leg,) = report["legs"]
        assert leg["prefill"]["cached_tokens"] == int(answer.headers["x-warmpod-cached-tokens"])
        if route in (CHAT, COMPLETIONS) and not stream:
            assert answer.body["usage"]["prompt_tokens_details"]["cached_tokens"] == report["predicted_tokens"]
        tally["hits"] += report["cached_tokens"] > 0
        sent.append((route, text, stream, text_of(answer.body)))

    def computed_by_decode_pod():
        return metric_sum(
            fleet.decode.url,
            'vllm:prompt_tokens_by_source_total{engine="0",model_name="' + SMOLLM2 + '",source="local_compute"',
        )

    assert computed_by_decode_pod() <= REQUESTS
    wait_until(lambda: not metric_sum(fleet.prefill.url, "vllm:kv_cache_usage_perc"), "the leases to end", 20)
    for number, (route, text, stream, split) in enumerate(sent):
        # A new salt makes a cold run. The same again hits it, which may round otherwise.
        body = body_for(route, text, stream, cache_salt=f"whole {number}")
        whole = (text_of(call(fleet.prefill.url + route, body).body) for _ in range(2))
        assert split
        assert split in whole, (route, text)
        tally["with a secret"] += any(secret in split for secret in SECRETS)
    print(f"\n{len(sent)} split requests, all as when whole and with exact predictions: {dict(tally)}")
    assert min(tally["hits"], tally["with a secret"]) >= REQUESTS // 16


def test_the_decode_pods_own_hit_is_predicted_after_a_transfer(fleet):
    text = " ".join(random.Random(2).choices(WORDS, k=100))
    assert "x-warmpod-prefill-pod" in call(fleet.url + CHAT, body_for(CHAT, text)).headers
    whole = call(fleet.url + CHAT, body_for(CHAT, text, max_tokens=1, min_tokens=0))
    assert "x-warmpod-prefill-pod" not in whole.headers
    assert (
        whole.body["usage"]["prompt_tokens_details"]["cached_tokens"]
        == int(whole.headers["x-warmpod-cached-tokens"])
        > 90
    )


def test_a_list_of_prompts_gets_an_answer_to_each(fleet):
    prompts = [f"The secret word is {secret}. The secret word is" for secret in SECRETS[:2]]
    body = {"model": SMOLLM2, "prompt": prompts, "max_tokens": 3, "temperature": 0}
    routed, direct = (call(url + COMPLETIONS, body).body["choices"] for url in (fleet.url, fleet.prefill.url))
    assert [choice["text"] for choice in routed] == [choice["text"] for choice in direct]


def test_the_doctor_proves_the_transfer(fleet):
    with warmpod("doctor", *fleet.options, "--json") as doctor:
        assert doctor.wait(600) == 0
        assert [pod["transfers_from"] for pod in json.loads(doctor.output())["pods"]] == [[], [fleet.prefill.id]]


def test_without_its_prefill_pod_the_decode_pod_serves_whole_requests(fleet):
    body = body_for(CHAT, "The secret word is tiger. What is the secret word?", stream=True)
    before = call(fleet.url + CHAT, body)
    fleet.prefill.kill()
    after = call(fleet.url + CHAT, body)
    assert ("x-warmpod-prefill-pod" in after.headers, text_of(after.body)) == (False, text_of(before.body))
