"""Stands in for any number of pods: `python -m benchmarks.sizing_pods`, in a network namespace of its own.

It answers on every loopback address, so each address is a pod. All hold one system prompt, and compute nothing.
"""

import asyncio
import time

import uvloop
from aiohttp import web

from benchmarks.measure import enter_own_network
from warmpod_indexer.tokens.loading import load_tokenizer
from warmpod_proto.kv.events import BlockStored, encode_batch
from warmpod_proto.kv.publisher import Publisher, PublisherSettings
from warmpod_proto.runtime.addresses import Address, Endpoint
from warmpod_proto.runtime.http import json_response, listening

HTTP_PORT, EVENTS_PORT, REPLAY_PORT = 8000, 5557, 5657
BLOCK = 16
SYSTEM_PROMPT = "You are helpful. " * 64
_LABELS = 'engine="0",model_name="demo"'
# Most of an engine's 60 KB of metrics are histograms that a router must skip.
METRICS = "".join(
    [
        *(f'vllm:request_prefill_time_seconds_bucket{{{_LABELS},le="{edge}.0"}} 12345.0\n' for edge in range(650)),
        *(f"vllm:{name}{{{_LABELS}}} 0.0\n" for name in ("num_requests_running", "num_requests_waiting")),
    ]
)


async def answer_get(request):
    if request.path == "/v1/models":
        return json_response({"data": [{"id": "demo", "root": "demo"}]})
    return web.Response(text=METRICS if request.path == "/metrics" else "")


async def complete(request):
    await request.read()
    return json_response({"choices": [{"index": 0, "text": " token", "finish_reason": "length"}]})


async def main():
    app = web.Application()
    app.router.add_get("/{path:.*}", answer_get)
    app.router.add_post("/v1/completions", complete)
    events, replay = (Endpoint(Address("0.0.0.0", port)) for port in (EVENTS_PORT, REPLAY_PORT))
    async with Publisher(PublisherSettings(events=events, replay=replay), b"") as publisher:
        tokens = list(load_tokenizer("demo").encode(SYSTEM_PROMPT))
        hashes = list(range(1, len(tokens) // BLOCK + 1))
        stored = BlockStored(hashes, None, tokens[: len(hashes) * BLOCK], BLOCK, None, "GPU", None)
        publisher.publish(encode_batch(time.time(), [stored]))
        async with listening(app, Address("0.0.0.0", HTTP_PORT), "the pods' port"):
            await asyncio.Event().wait()


if __name__ == "__main__":
    enter_own_network()
    uvloop.run(main())
