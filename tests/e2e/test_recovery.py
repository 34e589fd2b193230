"""A router restarts before a warm fleet that has no sidecar, no replay and no Redis."""

import random
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.calls import call
from tests.support.fleet import INSTANT, pod_flags, workers
from tests.support.processes import free_address, wait_until, warmpod

CONVERSATIONS = 12
WORDS = "cache pod block token prefix router index event replay answer question system".split()  # noqa: SIM905


@contextmanager
def router(fleet, remote):
    listen, admin, http, grpc = (free_address() for _ in range(4))
    with ExitStack() as stack:
        flags = pod_flags(fleet)
        if remote:
            indexer = stack.enter_context(warmpod("indexer", "--http", http, "--grpc", grpc, *flags))
            flags = [*flags, "--indexer", grpc]
        process = stack.enter_context(warmpod("router", "--listen", listen, "--admin", admin, *flags))
        if remote:
            indexer.wait_for(f"http://{http}/readyz")
        process.wait_for(f"http://{admin}/readyz")
        yield listen, admin


def take_turn(listen, admin, messages, rng):
    """The hit that the index alone gives for the pod that got the turn, and the hit that this pod reported."""
    messages.append({"role": "user", "content": " ".join(rng.choices(WORDS, k=rng.randrange(3, 30)))})
    body = {"model": "demo", "messages": messages, "max_tokens": 2}

    def scores():
        return {score["pod"]: score for score in call(f"http://{admin}/v1/score", body).body["pods"]}

    before = scores()
    answer, headers = call(f"http://{listen}/v1/chat/completions", body)
    pod = headers["x-warmpod-pod"]
    wait_until(lambda: scores()[pod]["seq"] != before[pod]["seq"], "the turn's events")
    messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
    return before[pod]["cached_tokens"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("remote", [False, True], ids=["embedded", "remote"])
def test_a_restarted_router_predicts_hits_from_each_conversations_second_request(remote):
    rng = random.Random(1)
    system = {"role": "system", "content": " ".join(rng.choices(WORDS, k=200))}
    conversations = [[system] for _ in range(CONVERSATIONS)]
    # A step takes time, as on a GPU. With none, a store could beat the router's word to a remote indexer.
    with workers(3, *INSTANT[2:], "--step-ms", 40 if remote else 0, replay=False) as fleet:
        with router(fleet, remote) as addresses:
            for messages in conversations * 2:
                take_turn(*addresses, messages, rng)
        with router(fleet, remote) as addresses:
            turns = [take_turn(*addresses, messages, rng) for messages in conversations * 3]
    assert turns[0][0] == 0 < turns[0][1], "the restarted router should know nothing, and the fleet should be warm"
    assert all(predicted <= reported for predicted, reported in turns)
    predicted, reported = map(sum, zip(*turns[CONVERSATIONS:], strict=True))
    print(f"{predicted / reported:.1%} of {reported} hit tokens were predicted")
    assert predicted >= 0.95 * reported
