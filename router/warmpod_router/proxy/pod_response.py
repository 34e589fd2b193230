"""One request on a connection to a pod, and its answer as it arrives. llhttp parses it, through httptools."""

import asyncio
from collections.abc import Callable

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from multidict import CIMultiDict

# What is read ahead of a slow client, before the pod is made to wait.
_READ_AHEAD_BYTES = 64 * 1024
# The parser keeps a header or a trailer until its end.
_LONGEST_HEAD_BYTES = 256 * 1024
# A long body is written in slices, since TLS would otherwise copy all of it at once.
_SLICE_BYTES = 2**20


class PodConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_idle: Callable[["PodConnection"], None]) -> None:
        self.idle_since = 0.0
        self._on_idle = on_idle
        self._response: PodResponse | None = None
        self._unsent: memoryview | None = None
        self._may_write = True

    def request(self, head: bytes, body: bytes) -> "PodResponse":
        self._response = response = PodResponse(self)
        if len(body) <= _SLICE_BYTES:
            self.transport.writelines((head, body))
        else:
            self.transport.write(head)
            self._unsent = memoryview(body)
            self._write_slice()
        return response

    def end(self, *, reusable: bool) -> None:
        """Closing the connection cancels the pod's work, if it is unfinished."""
        unsent, self._unsent, self._response = self._unsent, None, None
        # A pod may answer before it has read the whole request.
        if reusable and not (unsent or self.transport.get_write_buffer_size()):
            self._on_idle(self)
        else:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        if self._response is None:
            self.transport.abort()
        else:
            self._response.feed(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._response is not None:
            self._response.on_close(is_clean=exc is None)

    def pause_writing(self) -> None:
        self._may_write = False

    def resume_writing(self) -> None:
        self._may_write = True
        asyncio.get_running_loop().call_soon(self._write_slice)

    def _write_slice(self) -> None:
        if (unsent := self._unsent) and self._may_write and not self.transport.is_closing():
            self._unsent = unsent[_SLICE_BYTES:] or None
            self.transport.write(unsent[:_SLICE_BYTES])
            asyncio.get_running_loop().call_soon(self._write_slice)


class PodResponse:
    """Its methods raise `ConnectionError` for an answer that is cut short, or is not HTTP."""

    def __init__(self, connection: PodConnection) -> None:
        self.status = 0
        self.headers: CIMultiDict[str] = CIMultiDict()
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._connection: PodConnection | None = connection
        self._parser: HttpResponseParser | None = HttpResponseParser(self)
        self._is_complete = self._keeps_alive = self._is_paused = False
        self._unread_bytes = self._bytes_since_body = 0
        self._waiter: asyncio.Future[None] | None = None
        self._pass_on: Callable[[bytes], bool] | None = None

    @property
    def at_end(self) -> bool:
        return self._is_complete and not self._chunks

    @property
    def is_framed(self) -> bool:
        """If not, the answer ends when the connection does, and a crash looks the same."""
        return "transfer-encoding" in self.headers or "content-length" in self.headers

    async def start(self) -> None:
        """Waits for the status and the headers."""
        while not self.status:
            await self._next_read()

    async def read(self, pass_on: Callable[[bytes], bool] | None = None) -> bytes:
        """The next part of the body, or nothing at its end.

        While it waits, parts go to `pass_on` from the socket's own callback, until that leaves one by returning False.
        """
        chunks, self._pass_on = self._chunks, pass_on
        try:
            while not (chunks or self._is_complete):
                await self._next_read()
        finally:
            self._pass_on = None
        data, self._unread_bytes = b"".join(chunks), 0
        chunks.clear()
        if self._is_paused and self._connection:
            self._is_paused = False
            self._connection.transport.resume_reading()
        return data

    def release(self) -> None:
        if (connection := self._connection) is not None:
            self._connection = self._parser = None
            connection.end(reusable=self._is_complete and self._keeps_alive and not self._is_paused)
        self._wake()

    def feed(self, data: bytes) -> None:
        assert self._parser and self._connection
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self._keeps_alive = False
            return self.release()
        chunks = self._chunks
        if self._is_complete:
            return self.release()
        if chunks:
            self._bytes_since_body = 0
            if self._pass_on and not self._unread_bytes and self._pass_on(b"".join(chunks)):
                return chunks.clear()
            self._unread_bytes += len(data)
            if self._unread_bytes > _READ_AHEAD_BYTES and not self._is_paused:
                self._is_paused = True
                self._connection.transport.pause_reading()
        else:
            self._bytes_since_body += len(data)
            if self._bytes_since_body > _LONGEST_HEAD_BYTES:
                return self.release()
        return self._wake()

    def on_close(self, is_clean: bool) -> None:
        self._is_complete, self._keeps_alive = is_clean and bool(self.status) and not self.is_framed, False
        self.release()

    def on_message_begin(self) -> None:
        if self.status:
            raise ValueError("a second answer to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Trailers are dropped.
            self.headers.add(name.decode("latin-1"), value.decode(errors="surrogateescape").strip(" \t"))

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._keeps_alive = status, self._parser.should_keep_alive()
        else:
            self.headers.clear()  # Such as those of 100 Continue.

    def on_message_complete(self) -> None:
        self._is_complete = bool(self.status)

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _next_read(self) -> asyncio.Future[None]:
        if self._connection is None:
            raise ConnectionError("the answer was cut short, or is not HTTP")
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter
