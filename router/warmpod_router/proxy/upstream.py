"""Connections to pods, for clients' requests."""

import io
import socket
from typing import Any

import aiohttp
from multidict import CIMultiDict
from yarl import URL

# Engines run on uvicorn, which closes an idle connection after 5 s. Closing it first avoids a race with that.
_KEEP_IDLE_SECONDS = 4.0
# What is read ahead of a slow client, before the pod is made to wait.
_READ_AHEAD_BYTES = 64 * 1024
# An answer that is not streamed has no deadline, so a host that vanished is found by the kernel, in about 25 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Upstream:
    """Must be made and closed inside the event loop."""

    def __init__(self, connect_timeout: float) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_IDLE_SECONDS, socket_factory=_socket),
            timeout=aiohttp.ClientTimeout(total=None, connect=connect_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=_READ_AHEAD_BYTES,
        )

    async def close(self) -> None:
        await self._session.close()

    async def send(self, method: str, url: str, headers: CIMultiDict[str], body: bytes) -> aiohttp.ClientResponse:
        # A large body is written in slices. The content type applies only if the client gave none.
        large = len(body) > aiohttp.payload.TOO_LARGE_BYTES_BODY
        data = aiohttp.get_payload(io.BytesIO(body) if large else body, content_type="application/json")
        return await self._session.request(
            method,
            URL(url, encoded=True),
            headers=headers,
            data=data if method == "POST" else None,
            allow_redirects=False,
        )


def _socket(address: tuple[Any, ...]) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made
