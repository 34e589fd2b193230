"""Clients' connections to the inference port: what they may hold, and for how long they may stall."""

import asyncio
import resource
from collections.abc import Awaitable, Callable, Sized
from typing import cast

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import error_response
from warmpod_router.lifecycle.budget import MemoryBudget, Reservation

_LONGEST_HEADER_BYTES = 16 * 1024
_USUAL_HEADERS_BYTES = 4 * 1024  # --max-in-flight bounds these.
_HEADER_COPIES = 4  # As bytes and as text, from the client and for the pod.
_SWEEP_SECONDS = 0.25
# Behind a client that does not read, the buffers for the pod's answer fill up to about this.
_STALLED_STREAM_BYTES = 512 * 1024
# Descriptors that requests may not take, so that health checks and events go on.
_SPARE_DESCRIPTORS, _DESCRIPTORS_PER_POD = 64, 4


class InferenceServer(web.Server):
    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        budget: MemoryBudget,
        client_timeout: float,
        pods: Sized,
    ) -> None:
        super().__init__(handler, handler_cancellation=True)
        self.budget = budget
        self.clients: set[ClientConnection] = set()
        self._client_timeout = client_timeout
        self._pods = pods
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def __call__(self) -> "ClientConnection":
        return ClientConnection(self)

    def has_descriptors_for(self, requests: int) -> bool:
        """Each request needs a connection to its pod besides its client's."""
        needed = len(self.clients) + min(requests, len(self.clients))
        spare = _SPARE_DESCRIPTORS + _DESCRIPTORS_PER_POD * len(self._pods)
        return self._descriptors == resource.RLIM_INFINITY or needed + spare <= self._descriptors

    async def run(self) -> None:
        # Time is counted in sweeps, so that a pause of this process is never blamed on a client.
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for client in list(self.clients):
                client.drop_if_stalled(self._client_timeout)


class ClientConnection(web.RequestHandler):
    def __init__(self, server: InferenceServer) -> None:
        # Bodies are unpacked by the pipeline, so that a refused one never is.
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            max_line_size=_LONGEST_HEADER_BYTES,
            max_field_size=_LONGEST_HEADER_BYTES,
        )
        self.server = server
        self.is_serving = False
        self._memory = Reservation(server.budget)
        self._body: aiohttp.StreamReader | None = None
        self._header_bytes = self._kept_bytes = self._unsent_bytes = 0
        self._stalled_seconds = 0.0

    def begin(self, request: web.BaseRequest) -> None:
        """Raises 429. aiohttp keeps a request's headers until the connection's next request, so they count as long."""
        self.is_serving, self._body, self._header_bytes, self._stalled_seconds = True, request.content, 0, 0.0
        size = len(request.raw_path) + sum([len(name) + len(value) for name, value in request.raw_headers])
        self._kept_bytes = _HEADER_COPIES * size if size > _USUAL_HEADERS_BYTES else 0
        self._memory.resize(self._kept_bytes)
        if self._kept_bytes and self.server.budget.is_nearly_full:
            self.close()
            raise self.server.budget.exhausted()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = cast(asyncio.Transport, transport)  # aiohttp forgets it on closing, while it may still flush.
        self.server.clients.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.server.clients.discard(self)
        self._memory.resize(0)

    def data_received(self, data: bytes) -> None:
        if data and (self._body is None or self._body.is_eof()):
            self._header_bytes += len(data)
            if not self._memory.try_add(len(data)):
                self._refuse(self.server.budget.exhausted())
                return
        super().data_received(data)

    def resume_writing(self) -> None:
        self._stalled_seconds = 0.0
        super().resume_writing()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """Gives aiohttp's own refusals the API's shape. Its message could quote a key, and is left out."""
        super().handle_error(request, status, exc, message)
        if isinstance(exc, LineTooLong):
            message = f"The URL or a header is over the limit of {_LONGEST_HEADER_BYTES} bytes."
            error = ApiError(431, message, code="header_too_large")
        elif status < 500:
            error = ApiError(status, "The request is not valid HTTP, or has too many headers.", code="invalid_http")
        else:
            error = ApiError(status, "The router failed. Its log has the cause.", code="internal_error")
        answer = error_response(error, request.path)
        answer.force_close()
        return answer

    def drop_if_stalled(self, timeout: float) -> None:
        """A client stalls while its headers are incomplete, or while it does not read. Between requests it may rest."""
        unsent, before = self._socket.get_write_buffer_size(), self._unsent_bytes
        owes_headers = not self.is_serving and (self._header_bytes or self._body is None)
        if not (unsent or before or owes_headers):
            if self._kept_bytes and not self.is_serving and self.server.budget.is_nearly_full:
                self._socket.close()
            return
        self._unsent_bytes = unsent
        self._stalled_seconds = self._stalled_seconds + _SWEEP_SECONDS if owes_headers or unsent >= before else 0.0
        self._memory.resize(self._header_bytes + self._kept_bytes + _STALLED_STREAM_BYTES * bool(unsent))
        crowds_out = self._memory.size and not self._memory.fits(self._memory.size, bulk=True)
        if self._stalled_seconds > timeout or (crowds_out and self._stalled_seconds > _SWEEP_SECONDS):
            self._socket.abort()
            self._memory.resize(0)

    def _refuse(self, error: ApiError) -> None:
        """Refuses a request whose headers have not been read."""
        if self.is_serving:
            self._socket.abort()
        elif not self._socket.is_closing():
            body = msgspec.json.encode(error.body())
            head = b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: 1\r\nConnection: close\r\n"
            self._socket.write(
                b"%bContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (head, len(body), body)
            )
            self._socket.close()
