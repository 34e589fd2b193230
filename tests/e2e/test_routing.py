"""An unmodified `openai` client, a router, an indexer and four workers, over real sockets."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import openai
import pytest

from tests.support.calls import call
from tests.support.fleet import pod_flags, workers
from tests.support.processes import free_address, wait_until, warmpod

BLOCK, CACHE_TOKENS = 16, 32768
_numbers = itertools.count()


def new_text(length):
    """Text that no earlier request began with."""
    return (f"{next(_numbers)} is the number of this text. " * length)[:length]


def new_tokens(length):
    return list(new_text(length).encode())


class Turn(NamedTuple):
    pod: str
    predicted: int
    cached: int
    prompt_tokens: int


class System:
    def __init__(self, fleet, listen, admin):
        self.workers = {worker.id: worker for worker in fleet}
        self.client = openai.OpenAI(base_url=f"http://{listen}/v1", api_key="unused", max_retries=0)
        self._admin = admin

    def scores(self, model="demo", **body):
        scores = call(f"http://{self._admin}/v1/score", {"model": model, **body}).body["pods"]
        return {score["pod"]: score["cached_tokens"] for score in scores}

    def best_score(self, model="demo", **body):
        return max(self.scores(model, **body).values())

    def chat(self, messages, question, stream=False):
        """Adds the question and its answer to `messages`."""
        messages.append({"role": "user", "content": question})
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        create = self.client.chat.completions.with_raw_response.create
        response = create(model="demo", messages=messages, max_tokens=8, **options)
        if stream:
            chunks = list(response.parse())
            text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
            usage = chunks[-1].usage
        else:
            text, usage = response.parse().choices[0].message.content, response.parse().usage
        messages.append({"role": "assistant", "content": text})
        return _turn(response, usage)

    def complete(self, model, prompt):
        response = self.client.completions.with_raw_response.create(model=model, prompt=prompt, max_tokens=1)
        return _turn(response, response.parse().usage)


def _turn(response, usage):
    pod, predicted = response.headers["x-warmpod-pod"], int(response.headers["x-warmpod-cached-tokens"])
    return Turn(pod, predicted, usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens)


@pytest.fixture(scope="module", params=[("embedded", 1), ("remote", 1), ("embedded", 3)], ids=str)
def system(request):
    indexing, processes = request.param
    with ExitStack() as stack:
        flags = ("--adapter", "a", "--adapter", "b", "--block-size", BLOCK, "--cache-tokens", CACHE_TOKENS)
        fleet = stack.enter_context(workers(4, *flags))
        listen, admin, remote = free_address(), free_address(), []
        if indexing == "remote":
            http, grpc = free_address(), free_address()
            indexer = stack.enter_context(warmpod("indexer", "--http", http, "--grpc", grpc, *pod_flags(fleet)))
            indexer.wait_for(f"http://{http}/readyz")
            # A busy test machine must not pass for a slow indexer.
            remote = ["--indexer", grpc, "--indexer-timeout", 10]
        more = ["--processes", processes] if processes > 1 else []
        router = stack.enter_context(
            warmpod("router", "--listen", listen, "--admin", admin, *remote, *more, *pod_flags(fleet))
        )
        router.wait_for(f"http://{admin}/readyz")
        system = System(fleet, listen, admin)
        stack.enter_context(system.client)
        yield system


@pytest.mark.parametrize("stream", [False, True])
def test_a_second_turn_goes_to_the_first_turns_pod_with_an_exact_prediction(system, stream):
    for _ in range(4):
        messages = []
        first = system.chat(messages, new_text(700), stream)
        whole_blocks = first.prompt_tokens // BLOCK * BLOCK
        wait_until(lambda m=messages, least=whole_blocks: system.best_score(messages=m) >= least, "the events")
        second = system.chat(messages, "And then?", stream)
        assert (first.predicted, first.cached) == (0, 0)
        assert second.pod == first.pod
        assert second.predicted == second.cached >= whole_blocks


def test_the_base_model_and_its_adapters_never_match_each_other(system):
    prompt, models = new_tokens(10 * BLOCK + 1), ["demo", "a", "b"]
    for position, model in enumerate(models):
        cold = system.complete(model, prompt)
        wait_until(lambda model=model: system.best_score(model, prompt=prompt) == 10 * BLOCK, "the events")
        warm = system.complete(model, prompt)
        assert (cold.predicted, cold.cached) == (0, 0)
        assert warm == Turn(cold.pod, 10 * BLOCK, 10 * BLOCK, len(prompt))
        for unused in models[position + 1 :]:
            assert system.best_score(unused, prompt=prompt) == 0


def test_an_eviction_lowers_the_score_to_what_the_worker_still_holds(system):
    prompt = new_tokens(CACHE_TOKENS // 2 + 1)
    pod = system.complete("demo", prompt).pod
    wait_until(lambda: system.scores(prompt=prompt)[pod] == CACHE_TOKENS // 2, "the stores")

    other = new_tokens(CACHE_TOKENS * 3 // 4 + 1)
    system.workers[pod].complete(other)
    wait_until(lambda: system.scores(prompt=other)[pod] == CACHE_TOKENS * 3 // 4, "the removals")

    left = system.scores(prompt=prompt)[pod]
    assert 0 < left <= CACHE_TOKENS // 4
    assert system.workers[pod].complete(prompt) == left


def test_one_system_prompt_for_all_spreads_over_the_pods_and_keeps_its_hits(system):
    instructions = {"role": "system", "content": new_text(2000)}

    def converse(question):
        messages = [instructions]
        return system.chat(messages, question, stream=True), system.chat(messages, "And then?", stream=True)

    with ThreadPoolExecutor(12) as people:
        conversations = list(people.map(converse, [new_text(600) for _ in range(96)]))

    shares = Counter(turn.pod for turns in conversations for turn in turns)
    hits = sum(second.cached >= first.prompt_tokens - BLOCK for first, second in conversations)
    assert max(shares.values()) <= 0.4 * shares.total()
    assert hits >= 0.9 * len(conversations)


def test_models_are_the_union_and_an_unknown_one_is_not_found(system):
    assert {model.id for model in system.client.models.list()} == {"demo", "a", "b"}
    with pytest.raises(openai.NotFoundError, match="'c' does not exist"):
        system.complete("c", "Hello")
