"""Connections to pods, for clients' requests. aiohttp's client would add a sixth to a request's CPU."""

import asyncio
import math
import socket
import ssl
import time
from collections import deque
from typing import Any

from aiohappyeyeballs import start_connection

from warmpod_indexer.fleet.pod import Pod
from warmpod_proto.runtime.addresses import Address
from warmpod_router.lifecycle.verdict import CannotConnect, TooLate
from warmpod_router.proxy.pod_response import PodConnection, PodResponse

# Engines run on uvicorn, which closes an idle connection after 5 s. Closing it first avoids a race with that.
_KEEP_IDLE_SECONDS = 4.0
_SWEEP_SECONDS = 0.5
_LOOKUP_SECONDS = 10.0
_NEXT_ADDRESS_SECONDS = 0.25
# An answer that is not streamed has no deadline, so a host that vanished is found by the kernel, in about 25 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Upstream:
    def __init__(self, connect_timeout: float) -> None:
        self._connect_timeout = connect_timeout
        self._idle: dict[Pod, deque[PodConnection]] = {}
        """Oldest first."""
        self._lookups: dict[Address, tuple[float, asyncio.Task[Any]]] = {}
        self._tls = ssl.create_default_context()
        self._tls.set_alpn_protocols(["http/1.1"])

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                now = time.monotonic()
                self._close_idle(now - _KEEP_IDLE_SECONDS)
                self._lookups = {address: each for address, each in self._lookups.items() if each[0] > now}
        finally:
            self._close_idle(time.monotonic())

    async def send(self, pod: Pod, head: bytes, body: bytes, send_by: float = math.inf) -> PodResponse:
        """Returns once the answer has begun. Raises `CannotConnect`, `TooLate`, or `ConnectionError` on a break."""
        connection = self._take_idle(pod) or await self._connect(pod)
        if time.monotonic() > send_by:
            connection.transport.abort()
            raise TooLate
        response = connection.request(head, body)
        try:
            await response.start()
        except BaseException:
            response.release()
            raise
        return response

    def _take_idle(self, pod: Pod) -> PodConnection | None:
        # The sweep is late when the event loop is busy.
        idle, oldest = self._idle.get(pod), time.monotonic() - _KEEP_IDLE_SECONDS
        while idle and idle[-1].idle_since > oldest:
            if not (newest := idle.pop()).transport.is_closing():
                return newest
        return None

    async def _connect(self, pod: Pod) -> PodConnection:
        def keep(connection: PodConnection) -> None:
            connection.idle_since = time.monotonic()
            (self._idle.get(pod) or self._idle.setdefault(pod, deque())).append(connection)

        address, tls = pod.spec.address, self._tls if pod.spec.scheme == "https" else None
        try:
            async with asyncio.timeout(self._connect_timeout):
                found = await self._look_up(address)
                made = await start_connection(found, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS, socket_factory=_socket)
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: PodConnection(keep), sock=made, ssl=tls, server_hostname=address.host if tls else None
                )
        except (OSError, UnicodeError) as error:
            raise CannotConnect from error
        if connection.transport.is_closing():
            raise ConnectionError("the pod closed a new connection")
        return connection

    async def _look_up(self, address: Address) -> Any:
        """Connections that are made together share one lookup. One that failed is not kept."""
        try:
            return socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        except socket.gaierror:
            _, lookup = self._lookups.get(address, (0.0, None))
        if lookup is None or (lookup.done() and (lookup.cancelled() or lookup.exception())):
            loop = asyncio.get_running_loop()
            lookup = loop.create_task(loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM))
            lookup.add_done_callback(lambda done: done.cancelled() or done.exception())  # Nobody may wait by then.
            self._lookups[address] = time.monotonic() + _LOOKUP_SECONDS, lookup
        return await asyncio.shield(lookup)

    def _close_idle(self, before: float) -> None:
        for pod, idle in list(self._idle.items()):
            while idle and idle[0].idle_since <= before:
                idle.popleft().transport.abort()
            if not idle:
                del self._idle[pod]


def _socket(address: tuple[Any, ...]) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made
