"""Server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from aiohttp import web

from warmpod_proto.runtime.http import stream_response

_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}


def data_event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


def named_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), data_event({"type": kind, **fields}))


async def stream(request: web.Request, events: AsyncGenerator[bytes, None]) -> web.StreamResponse:
    response = stream_response(request, _HEADERS)
    try:
        await response.prepare(request)
        async with aclosing(events):
            async for chunk in events:
                await response.write(chunk)
        await response.write_eof()
    except ConnectionError:
        pass  # The client has left, and the handler is about to be cancelled.
    return response
