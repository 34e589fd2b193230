"""Pods for the router benchmarks: `python -m benchmarks.mock_pods TOKENIZER events|plain PORT...`.

They answer with a checksum of the last message, by which the client knows that its own request came through. With
`events` they also keep a prefix cache that never evicts, report its hits, and publish its events on their port + 1.
"""

import asyncio
import random
import sys
import time
import zlib
from contextlib import AsyncExitStack

import msgspec
import uvloop
import xxhash
from aiohttp import web

from warmpod_indexer.tokens.cache import TokenCache
from warmpod_indexer.tokens.loading import load_tokenizer
from warmpod_indexer.tokens.request import parse_request
from warmpod_indexer.tokens.rules import DEFAULT_RULES
from warmpod_indexer.tokens.truncation import Truncation
from warmpod_proto.kv.events import BlockStored, encode_batch
from warmpod_proto.kv.publisher import Publisher, PublisherSettings
from warmpod_proto.runtime.addresses import Address, Endpoint
from warmpod_proto.runtime.http import json_response, listening

MODEL = "bench"
BLOCK = 16
CHUNK_SECONDS = 0.02
CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
_HEAD = {"id": "chatcmpl-0123456789abcdef0123456789abcdef", "created": 1790000000, "model": MODEL}
_DELTA = {"index": 0, "delta": {"content": " token"}, "logprobs": None, "finish_reason": None}
CHUNK = b"data: %b\n\n" % msgspec.json.encode(_HEAD | {"object": "chat.completion.chunk", "choices": [_DELTA]})
DONE = b"data: [DONE]\n\n"


def checksum(messages):
    return f"{len(messages)} {zlib.crc32(messages[-1]['content'].encode())}"


class MockPod:
    def __init__(self, source, tokenizer, token_cache, publisher):
        self._source, self._tokenizer, self._token_cache, self._publisher = source, tokenizer, token_cache, publisher
        self._cached = set()

    def app(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        for path in (CHAT, MESSAGES):
            app.router.add_post(f"{path}/render", self._render)
        app.router.add_post(MESSAGES, self._message)
        app.router.add_post(CHAT, self._chat)
        return app

    async def _health(self, _):
        return web.Response()

    async def _models(self, _):
        model = {"id": MODEL, "object": "model", "owned_by": "vllm", "root": self._source, "max_model_len": 10**6}
        return json_response({"object": "list", "data": [model]})

    def _tokens(self, parsed):
        parsed = DEFAULT_RULES.convert(parsed, self._tokenizer.templates)
        pieces = self._token_cache.encode(self._tokenizer, self._tokenizer.render(parsed), None, None)
        return self._tokenizer.finish(parsed, pieces, Truncation())

    async def _render(self, request):
        tokens = self._tokens(parse_request(request.path.removesuffix("/render"), await request.read()))
        return json_response({"request_id": "render", "token_ids": tokens.tolist(), "model": MODEL})

    async def _chat(self, request):
        parsed = parse_request(CHAT, await request.read())
        if parsed.stream:
            return await self._stream(request, parsed.max_tokens)
        usage = {"completion_tokens": 1}
        if self._publisher:
            tokens = self._tokens(parsed)
            usage |= {"prompt_tokens": len(tokens), "prompt_tokens_details": {"cached_tokens": self._cache(tokens)}}
            await asyncio.sleep(0.005)  # From an engine too, the event comes before the answer.
        message = {"role": "assistant", "content": checksum(parsed.fields["messages"])}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return json_response(_HEAD | {"object": "chat.completion", "choices": [choice], "usage": usage})

    async def _message(self, request):
        parsed = parse_request(MESSAGES, await request.read())
        hit = self._cache(tokens := self._tokens(parsed))
        await asyncio.sleep(0.005)
        usage = {"input_tokens": len(tokens) - hit, "cache_read_input_tokens": hit, "output_tokens": 1}
        content = [{"type": "text", "text": checksum(parsed.fields["messages"])}]
        return json_response(_HEAD | {"type": "message", "role": "assistant", "content": content, "usage": usage})

    def _cache(self, tokens):
        """Stores the prompt, and returns its hit."""
        hashes, parent = [], 0
        for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
            hashes.append(parent := xxhash.xxh64_intdigest(tokens[start : start + BLOCK], parent))
        hit = next((at for at, block in enumerate(hashes) if block not in self._cached), len(hashes))
        if hit < len(hashes):
            self._cached.update(hashes[hit:])
            new = tokens[hit * BLOCK : len(hashes) * BLOCK].tolist()
            stored = BlockStored(hashes[hit:], hashes[hit - 1] if hit else None, new, BLOCK, None, "GPU", None)
            self._publisher.publish(encode_batch(time.time(), [stored]))
        return min(hit, (len(tokens) - 1) // BLOCK) * BLOCK

    async def _stream(self, request, chunks):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await asyncio.sleep(random.uniform(0, CHUNK_SECONDS))
        for _ in range(chunks):
            await response.write(CHUNK)
            await asyncio.sleep(CHUNK_SECONDS)
        await response.write(DONE)
        return response


async def main(source, mode, *ports):
    tokenizer, token_cache = load_tokenizer(source), TokenCache(2**27)
    async with AsyncExitStack() as stack:
        for port in map(int, ports):
            settings = PublisherSettings(events=Endpoint(Address("127.0.0.1", port + 1)))
            publisher = await stack.enter_async_context(Publisher(settings, b"")) if mode == "events" else None
            pod = MockPod(source, tokenizer, token_cache, publisher)
            await stack.enter_async_context(listening(pod.app(), Address("127.0.0.1", port), "PORT"))
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
