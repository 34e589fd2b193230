"""Two workers with --kv-transfer, driven as a router drives them."""

import asyncio
import time

import pytest

from tests.worker.serving import serving, until
from warmpod_proto.runtime.errors import UsageError
from warmpod_worker import WorkerSettings, transfer

PROMPT = list(range(1, 1001))
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


@pytest.fixture
async def pair():
    options = {"kv_transfer": True, "transfer_token_us": 200, "prefill_token_us": 0, "cache_tokens": 1600}
    async with serving(**options) as prefill, serving(**options | {"prefill_token_us": 60_000}) as decode:
        yield prefill, decode


async def prefilled(pod, prompt=PROMPT):
    status, answer = await pod.post("/v1/completions", prompt=prompt, max_tokens=1, kv_transfer_params=TO_PREFILL)
    assert status == 200
    return answer["kv_transfer_params"]


def usage(pod):
    return pod.worker.scheduler.cache.usage


async def test_the_decode_worker_computes_no_prompt_caches_it_and_reports_the_prefill_workers_hit(pair):
    prefill, decode = pair
    await prefill.post("/v1/completions", prompt=PROMPT[:500], max_tokens=1)
    params = await prefilled(prefill)
    assert usage(prefill) == 63 / 100
    started = time.monotonic()
    _, answer = await decode.post("/v1/completions", prompt=PROMPT, max_tokens=3, kv_transfer_params=params)
    assert 0.2 <= time.monotonic() - started < 30  # Computing the prompt would take a minute.
    assert answer["usage"]["prompt_tokens_details"] == {"cached_tokens": 496}
    await until(lambda: not usage(prefill))
    _, again = await decode.post("/v1/completions", prompt=PROMPT, max_tokens=3)
    assert again["usage"]["prompt_tokens_details"] == {"cached_tokens": 992}
    assert again["choices"] == answer["choices"]
    status, _ = await decode.post("/v1/completions", prompt=PROMPT, max_tokens=3, kv_transfer_params=params)
    assert status == 500


async def test_pinned_blocks_hold_up_others_until_the_lease_ends_and_then_serve_nobody(pair, monkeypatch):
    prefill, decode = pair
    monkeypatch.setattr(transfer, "LEASE_SECONDS", 0.3)
    params = await prefilled(prefill)
    assert (await prefill.post("/v1/completions", prompt=PROMPT[::-1], max_tokens=1))[0] == 200
    assert 'vllm:nixl_num_kv_expired_reqs_total{engine="0",model_name="demo"} 1.0' in await prefill.get("/metrics")
    status, answer = await decode.post("/v1/completions", prompt=PROMPT, kv_transfer_params=params)
    assert (status, "410" in answer["error"]["message"]) == (500, True)
    await until(lambda: not usage(decode))
    assert await decode.events() == []


async def test_the_blocks_of_another_prompt_fail_a_stream_after_its_role_chunk(pair):
    prefill, decode = pair
    messages = [{"role": "user", "content": "Hi"}]
    params = await prefilled(prefill)
    status, text = await decode.post("/v1/chat/completions", messages=messages, stream=True, kv_transfer_params=params)
    role, error, done = text.strip().split("\n\n")
    assert (status, '"role":"assistant"' in role, '"error"' in error, done) == (200, True, True, "data: [DONE]")
    assert not usage(prefill)


async def test_a_client_that_leaves_during_the_transfer_frees_both_workers(pair):
    prefill, decode = pair
    params = await prefilled(prefill)
    request = asyncio.create_task(decode.post("/v1/completions", prompt=PROMPT, kv_transfer_params=params))
    await until(lambda: decode.worker.scheduler.receiving)
    request.cancel()
    await until(lambda: not usage(prefill) and not usage(decode))


async def test_parameters_are_refused_without_the_flag_for_a_batch_and_when_they_are_incomplete(pair):
    async with serving() as plain:
        for pod, prompt, params in (
            (plain, PROMPT, TO_PREFILL),
            (pair[0], [[1], [2]], TO_PREFILL),
            (pair[1], PROMPT, {"do_remote_prefill": True}),
            (pair[1], PROMPT, {"do_remote_prefill": True, "remote_host": "a/b"}),
        ):
            status, answer = await pod.post("/v1/completions", prompt=prompt, kv_transfer_params=params)
            assert (status, answer["error"]["param"].partition(".")[0]) == (400, "kv_transfer_params")
    await until(lambda: pair[1].worker.scheduler.idle)


def test_a_real_model_cannot_transfer():
    with pytest.raises(UsageError, match="--backend timed"):
        WorkerSettings(model="demo", kv_transfer=True)
