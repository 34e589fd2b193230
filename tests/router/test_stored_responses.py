"""Stored responses live on one pod, and every router must find that pod."""

import asyncio
import itertools
import json

import openai
import pytest
from aiohttp import web

from tests.router.test_ext_proc import gateway
from tests.support.fleet import workers
from tests.support.scripted_pods import eventually, rig, router

RESPONSES = "/v1/responses"
SHORT = {"model": "demo", "max_output_tokens": 16}


@pytest.fixture(scope="module")
def pods():
    with workers(3, "--step-ms", 2) as fleet:
        yield [worker.pod for worker in fleet]


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text("alice\nbob\n")
    return tmp_path / "keys"


def responses(it, key="none"):
    return openai.AsyncOpenAI(base_url=f"{it.url}/v1", api_key=key, max_retries=0).responses


async def test_any_replica_finds_a_response_that_another_stored(pods):
    async with router(pods, policy="round-robin") as first:
        made = [await responses(first).with_raw_response.create(input=f"Topic {n}", **SHORT) for n in range(3)]
    assert len({raw.headers["x-warmpod-pod"] for raw in made}) == 3
    async with router(pods[::-1], policy="round-robin") as second:
        for raw in made * 2:
            stored = raw.parse()
            following = await responses(second).create(input="And?", previous_response_id=stored.id, **SHORT)
            assert following.usage.input_tokens > stored.usage.input_tokens + stored.usage.output_tokens
            assert (await responses(second).retrieve(following.id)).output_text == following.output_text
        events = [event async for event in await responses(second).retrieve(stored.id, stream=True)]
        assert (events[0].type, events[-1].response.output_text) == ("response.created", stored.output_text)
        assert await second.metric("router_requests_total", route="/v1/responses/{id}") == 7


async def test_one_caller_cannot_reach_anothers_response(pods, keys):
    async with router(pods, api_key_file=keys) as it:
        alice, bob = responses(it, "alice"), responses(it, "bob")
        stored = await alice.create(input="A secret", **SHORT)
        attempts = [bob.retrieve(stored.id), bob.cancel(stored.id), bob.retrieve("resp_unknown")]
        for attempt in [*attempts, bob.create(input="Repeat it", previous_response_id=stored.id, **SHORT)]:
            with pytest.raises(openai.NotFoundError, match="No response with the id"):
                await attempt
        assert (await bob.create(input="Mine now", extra_body={"request_id": stored.id}, **SHORT)).id != stored.id
        assert (await alice.retrieve(stored.id)).output_text == stored.output_text


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_background_response_is_load_until_it_ends(pods, streamed):
    async with router(pods) as it:
        long = {"model": "demo", "input": "Go on", "background": True, "max_output_tokens": 20_000}
        if streamed:
            async with await responses(it).create(stream=True, **long) as events:
                started = (await anext(events)).response
        else:
            started = await responses(it).create(**long)
        await it.reaches(0, "router_in_flight")
        await asyncio.sleep(0.5)
        assert await it.metric("router_pod_in_flight") == 1
        assert (await responses(it).cancel(started.id)).status == "cancelled"
        await it.comes_to_rest()


async def test_a_response_whose_pod_is_gone_says_so_and_no_address_is_dialled(pods):
    async with router(pods[:1]) as it:
        stored = await responses(it).create(input="Hello", **SHORT)
    async with rig() as other:
        with pytest.raises(openai.NotFoundError, match="pod that stored this response is gone"):
            await responses(other).retrieve(stored.id)
        assert other.seen == []


async def test_a_response_on_an_unhealthy_pod_is_worth_asking_for_again():
    async with rig(health_interval=0.05) as it:
        await it.post({"model": "demo", "input": "Hello"}, RESPONSES)
        (seen,) = it.seen
        await next(pod for pod in it.pods if pod.id == seen.pod).stop()
        await it.reaches(1, "pod_healthy")
        following = {"model": "demo", "input": "And?", "previous_response_id": seen.json()["request_id"]}
        assert await it.refusal(following, RESPONSES) == (503, "response_pod_down")


async def test_the_ids_of_an_engine_that_makes_its_own_are_remembered(keys):
    numbers, alice = itertools.count(), {"Authorization": "Bearer alice"}

    async def store(request):
        return web.json_response({"id": f"own_{next(numbers)}"})

    async with rig(3, policy="round-robin", api_key_file=keys) as it:
        it.script += [store] * 5
        await it.post({"model": "demo", "input": "Hello"}, RESPONSES, headers=alice)
        for number in range(4):
            following = {"model": "demo", "input": "And?", "previous_response_id": f"own_{number}"}
            assert (await it.post(following, RESPONSES, headers=alice)).status == 200
        assert len({seen.pod for seen in it.seen}) == 1
        assert (await it.post(following, RESPONSES, headers={"Authorization": "Bearer bob"})).status == 404


@pytest.mark.parametrize("fields", [{"store": False}, {"request_id": "resp_mine"}])
async def test_a_body_that_needs_no_id_from_the_router_passes_unchanged(fields):
    async with rig() as it:
        await it.post(body := {"model": "demo", "input": "Hello"} | fields, RESPONSES)
        assert it.seen[0].json() == body


async def test_the_picker_names_the_owning_pod_and_its_rank_and_no_fallback():
    async with gateway([{"options": ",ranks=2"}] * 2, policy="round-robin", ext_proc_fallbacks=1) as it:
        await eventually(it.is_ready)
        for _ in range(4):
            first, later = it.exchange(), it.exchange()
            pod = await first.request(b'{"model": "demo", "input": "Hello"}', RESPONSES)
            assert await later.request(None, f"/team{RESPONSES}/{json.loads(first.body)['request_id']}") == pod
            assert later.headers["x-data-parallel-rank"] == first.headers["x-data-parallel-rank"]
            assert "," not in pod
