"""Workers inside the test's own event loop, and fronts that make them look like other engines."""

import asyncio
import contextlib
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import zmq
import zmq.asyncio
from aiohttp import web

from tests.support.processes import free_address
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.http import listening
from warmpod_worker.server import serve
from warmpod_worker.settings import WorkerSettings

_INSTANT = {"step_ms": 0, "decode_context_ns": 0, "prefill_token_us": 0, "prefill_context_ns": 0}


@asynccontextmanager
async def worker(**options):
    """Yields the URL of a timed worker that takes no time."""
    defaults = {"model": "demo", "backend": "timed", "listen": Address.parse(free_address()), "cache_tokens": 2**16}
    settings = WorkerSettings(**defaults | _INSTANT | options)
    async with serve(settings):
        yield f"http://{settings.listen}"


@asynccontextmanager
async def front(*ranks, hidden=(), answers=None, edit=None, seen=None, edit_request=None):
    """One address before the workers at the URLs `ranks`, which the rank header chooses between.

    Paths that end in one of `hidden` get 404, and `answers` maps a path to its own JSON, text or response maker.
    `edit(path, answer)` may change a worker's JSON, and `edit_request(path, body)` a POST's. Each POST's path and body
    are appended to `seen`.
    """

    async def handle(request):
        body = await request.read()
        if seen is not None and request.method == "POST":
            seen.append((request.path, msgspec.json.decode(body)))
        if edit_request and request.method == "POST":
            edit_request(request.path, fields := msgspec.json.decode(body))
            body = msgspec.json.encode(fields)
        if (answer := (answers or {}).get(request.path)) is not None:
            if callable(answer):
                return answer()
            return web.Response(text=answer) if isinstance(answer, str) else web.json_response(answer)
        if request.path.endswith(tuple(hidden)):
            return web.json_response({"detail": "Not Found"}, status=404)
        url = ranks[int(request.headers.get("X-data-parallel-rank", 0))] + request.path
        async with session.request(request.method, url, data=body) as response:
            if edit and response.content_type == "application/json":
                answer = await response.json()
                edit(request.path, answer)
                return web.json_response(answer, status=response.status)
            return web.Response(body=await response.read(), status=response.status, content_type=response.content_type)

    app, address = web.Application(client_max_size=2**26), Address.parse(free_address())
    app.router.add_route("*", "/{path:.*}", handle)
    async with aiohttp.ClientSession() as session, listening(app, address, "--listen"):
        yield f"http://{address}"


@asynccontextmanager
async def event_relay(source, target, rewrite):
    """Publishes on `target` what `source` does, each event passed through `rewrite`."""

    async def relay():
        while True:
            topic, seq, payload = await incoming.recv_multipart()
            timestamp, events, *rest = msgspec.msgpack.decode(payload)
            batch = [timestamp, list(map(rewrite, events)), *rest]
            await outgoing.send_multipart([topic, seq, msgspec.msgpack.encode(batch)])

    context = zmq.asyncio.Context()
    incoming, outgoing = context.socket(zmq.SUB), context.socket(zmq.PUB)
    incoming.subscribe(b"")
    incoming.connect(str(source))
    outgoing.bind(str(target))
    task = asyncio.create_task(relay())
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        context.destroy(0)
