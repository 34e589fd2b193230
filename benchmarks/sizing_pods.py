"""Stands in for many pods: `python -m benchmarks.sizing_pods COUNT`, in a network namespace of its own.

Each loopback address is a pod, with a prefix cache and an event socket. All start with one system prompt. They compute
nothing, and the fleet evicts a conversation for each new one, so a request causes the same events at any size.
"""

import asyncio
import sys
import time
from collections import OrderedDict

import msgspec
import uvloop
import xxhash
import zmq
from aiohttp import web

from benchmarks.measure import enter_own_network
from warmpod_proto.kv.events import BlockRemoved, BlockStored, encode_batch
from warmpod_proto.kv.framing import Message, live_frames
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.http import json_response, listening

HTTP_PORT, EVENTS_PORT = 8000, 5557
BLOCK = 16
SYSTEM_PROMPT = "You are helpful. " * 64
KEPT_CONVERSATIONS = 100
_LABELS = 'engine="0",model_name="demo"'
# Most of an engine's 60 KB of metrics are histograms that a router must skip.
METRICS = "".join(
    [
        *(f'vllm:request_prefill_time_seconds_bucket{{{_LABELS},le="{edge}.0"}} 12345.0\n' for edge in range(650)),
        *(f"vllm:{name}{{{_LABELS}}} 0.0\n" for name in ("num_requests_running", "num_requests_waiting")),
    ]
)


def pod_ip(number):
    return f"127.1.{number // 250}.{1 + number % 250}"


class Pod:
    def __init__(self, context, ip):
        self.socket, self._seq, self._cached = context.socket(zmq.XPUB), 0, set()
        self.socket.bind(f"tcp://{ip}:{EVENTS_PORT}")

    def store(self, tokens):
        """Returns the hit, and the hashes of the new blocks. The demo model's tokens are bytes."""
        hashes, parent = [], 0
        for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
            hashes.append(parent := xxhash.xxh64_intdigest(tokens[start : start + BLOCK], parent))
        hit = next((at for at, block in enumerate(hashes) if block not in self._cached), len(hashes))
        if new := hashes[hit:]:
            self._cached.update(new)
            ids, parent = list(tokens[hit * BLOCK : len(hashes) * BLOCK]), hashes[hit - 1] if hit else None
            self._publish(BlockStored(new, parent, ids, BLOCK, None, "GPU", None))
        return min(hit, (len(tokens) - 1) // BLOCK) * BLOCK, new

    def evict(self, hashes):
        self._cached.difference_update(hashes)
        self._publish(BlockRemoved(hashes, "GPU"))

    def _publish(self, event):
        self.socket.send_multipart(live_frames(Message(b"", self._seq, encode_batch(time.time(), [event]))))
        self._seq += 1


async def answer_get(request):
    if request.path == "/v1/models":
        return json_response({"data": [{"id": "demo", "root": "demo"}]})
    return web.Response(text=METRICS if request.path == "/metrics" else "")


async def main(count):
    context, conversations = zmq.Context(), OrderedDict()
    context.max_sockets = count + 1
    pods = {ip: Pod(context, ip) for ip in map(pod_ip, range(count))}

    async def complete(request):
        pod, body = pods[request.transport.get_extra_info("sockname")[0]], msgspec.json.decode(await request.read())
        hit, new = pod.store(tokens := body["prompt"].encode())
        conversations.setdefault((pod, body["user"]), []).extend(new)
        if len(conversations) > KEPT_CONVERSATIONS:
            (holder, _), hashes = conversations.popitem(last=False)
            holder.evict(hashes)
        await asyncio.sleep(0.005)
        usage = {"prompt_tokens": len(tokens), "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": hit}}
        return json_response({"choices": [{"index": 0, "text": " token", "finish_reason": "length"}], "usage": usage})

    app = web.Application()
    app.router.add_get("/{path:.*}", answer_get)
    app.router.add_post("/v1/completions", complete)
    async with listening(app, Address("0.0.0.0", HTTP_PORT), "the pods' port"):
        unheard = set(pods.values())
        while unheard:
            for pod in [pod for pod in unheard if pod.socket.poll(0)]:
                pod.store(SYSTEM_PROMPT.encode())
                unheard.remove(pod)
            await asyncio.sleep(0.5)
        await asyncio.Event().wait()


if __name__ == "__main__":
    enter_own_network()
    uvloop.run(main(int(sys.argv[1])))
