"""Pods that stream at an engine's pace: `python -m benchmarks.paced_pods TOKENIZER PORT...`.

Each steps by its own clock, and in a step every stream gets a token. As vLLM does, a pod publishes a step's events as
one batch: a prompt's blocks, a block for every 16 tokens generated, and one event for each block that it evicts.
"""

import asyncio
import random
import sys
import time
from collections import deque
from contextlib import AsyncExitStack
from dataclasses import dataclass

import msgspec
import uvloop
from aiohttp import web

from benchmarks.mock_pods import BLOCK, CHAT, CHUNK, CHUNK_SECONDS, DONE, MockPod
from benchmarks.sizing_pods import METRICS
from warmpod_indexer.tokens.cache import TokenCache
from warmpod_indexer.tokens.loading import load_tokenizer
from warmpod_indexer.tokens.request import parse_request
from warmpod_proto.kv.events import AllBlocksCleared, BlockRemoved, BlockStored, encode_batch
from warmpod_proto.kv.publisher import Publisher, PublisherSettings
from warmpod_proto.runtime.addresses import Address, Endpoint
from warmpod_proto.runtime.http import listening

_FRAMED_CHUNK = b"%x\r\n%b\r\n" % (len(CHUNK), CHUNK)


@dataclass(eq=False)
class Stream:
    client: asyncio.Transport
    left: int
    blocks: list[int]
    ended: asyncio.Future


class PacedPod(MockPod):
    """A request's blocks are evicted when a later one needs room, so the caches are full from the second on."""

    def __init__(self, *parts):
        super().__init__(*parts)
        self._streams, self._free, self._events = [], deque(), [AllBlocksCleared()]
        self._is_stepping = False

    def app(self):
        app = super().app()
        app.router.add_get("/metrics", self._metrics)
        return app

    async def _metrics(self, _):
        return web.Response(text=METRICS)

    async def _chat(self, request):
        parsed = parse_request(CHAT, await request.read())
        tokens = self._tokens(parsed)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"")
        stream = Stream(request.transport, parsed.max_tokens, [], asyncio.get_running_loop().create_future())
        self._store(stream, tokens[: len(tokens) // BLOCK * BLOCK].tolist())
        self._streams.append(stream)
        if not self._is_stepping:
            self._is_stepping = True
            asyncio.get_running_loop().call_later(random.uniform(0, CHUNK_SECONDS), self._step)
        await stream.ended
        details = {"cached_tokens": 0}
        usage = {"prompt_tokens": len(tokens), "completion_tokens": parsed.max_tokens, "prompt_tokens_details": details}
        await response.write(b"data: %b\n\n%b" % (msgspec.json.encode({"choices": [], "usage": usage}), DONE))
        return response

    def _store(self, stream, tokens):
        hashes = [random.getrandbits(64) for _ in range(len(tokens) // BLOCK)]
        self._events += [BlockRemoved([self._free.popleft()], "GPU") for _ in hashes[: len(self._free)]]
        parent = stream.blocks[-1] if stream.blocks else None
        self._events.append(BlockStored(hashes, parent, tokens, BLOCK, None, "GPU", None))
        stream.blocks += hashes

    def _step(self):
        for stream in self._streams:
            stream.left -= 1
            if stream.left % BLOCK == 0:
                self._store(stream, [7] * BLOCK)
        if self._events:
            self._publisher.publish(encode_batch(time.time(), self._events))
            self._events = []
        for stream in list(self._streams):
            stream.client.write(_FRAMED_CHUNK)
            if not stream.left:
                self._streams.remove(stream)
                self._free += reversed(stream.blocks)
                stream.ended.set_result(None)
        self._is_stepping = bool(self._streams)
        if self._streams:
            asyncio.get_running_loop().call_later(CHUNK_SECONDS, self._step)


async def main(source, *ports):
    tokenizer, token_cache = load_tokenizer(source), TokenCache(0)
    async with AsyncExitStack() as stack:
        for port in map(int, ports):
            settings = PublisherSettings(events=Endpoint(Address("127.0.0.1", port + 1)))
            pod = PacedPod(source, tokenizer, token_cache, await stack.enter_async_context(Publisher(settings, b"")))
            await stack.enter_async_context(listening(pod.app(), Address("127.0.0.1", port), "PORT"))
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
