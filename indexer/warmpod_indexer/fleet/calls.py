"""Our own HTTP calls to engines."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
from multidict import CIMultiDict

from warmpod_proto.runtime.connections import describe, is_local_limit
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.security import read_secret

# A rendered prompt of two million tokens fits.
_MAX_REPLY_BYTES = 64 * 2**20
_TIMEOUT_TICKS = 30


class EngineError(Exception):
    """The engine gave no complete answer."""


class EngineDown(EngineError):
    """No connection to the engine could be made."""


class EngineRefusing(EngineDown):
    """The engine's port refused the connection."""


class EngineSilent(EngineError):
    """The engine did not answer in time."""


class LocalLimit(EngineError):
    """This process ran out of descriptors or memory, which says nothing about the engine."""


class Reply(NamedTuple):
    status: int
    body: bytes

    def json(self) -> Any:
        """The decoded body, or None if it is not JSON."""
        try:
            return msgspec.json.decode(self.body)
        except (ValueError, RecursionError):
            return None


class EngineKey:
    """The API key that engines ask for, as its file is now."""

    headers: Mapping[str, str]

    def __init__(self, path: Path | None, reloader: Reloader[Any]) -> None:
        reloader.follow("--engine-api-key-file", lambda: read_secret(path, "--engine-api-key-file"), self._set)

    def _set(self, key: str | None) -> None:
        self.headers = {"authorization": f"Bearer {key}"} if key else {}


class EngineCalls:
    """Must be made and closed inside the event loop."""

    def __init__(self, key: EngineKey) -> None:
        self._key = key
        # Compression is declined, so that the size of an answer is the size that arrives.
        headers = {"Accept-Encoding": "identity"}
        self._kept_alive, self._one_use = (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, force_close=force_close),
                headers=headers,
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,
            )
            for force_close in (False, True)
        )

    async def close(self) -> None:
        await self._kept_alive.close()
        await self._one_use.close()

    async def call(
        self,
        method: str,
        url: str,
        json: object,
        timeout: float,
        headers: Mapping[str, str] | None = None,
        *,
        max_bytes: int = _MAX_REPLY_BYTES,
        new_connection: bool = False,
    ) -> Reply:
        if self._kept_alive.closed:
            raise EngineError("this process is shutting down")
        body = json if json is None or isinstance(json, bytes) else msgspec.json.encode(json)
        sent = CIMultiDict(self._key.headers, **({} if body is None else {"Content-Type": "application/json"}))
        sent.update(headers or {})
        try:
            async with (
                _timeout_in_ticks(timeout),
                (self._one_use if new_connection else self._kept_alive).request(
                    method,
                    url,
                    data=body,
                    headers=sent,
                    allow_redirects=False,  # Addresses come from configuration and discovery alone.
                ) as response,
            ):
                return Reply(response.status, await _read(response, max_bytes))
        except TimeoutError:
            raise EngineSilent(f"no answer in {timeout:g} s") from None
        except aiohttp.ClientConnectorError as error:
            raise _connect_failure(error.os_error) from None
        except (aiohttp.InvalidURL, UnicodeError):
            raise EngineDown("cannot connect: the host name is not valid") from None
        except (aiohttp.ClientError, OSError) as error:
            kind = LocalLimit if is_local_limit(error) else EngineError
            raise kind(f"the connection broke: {type(error).__name__}") from None


@contextlib.asynccontextmanager
async def _timeout_in_ticks(seconds: float) -> AsyncIterator[None]:
    """Each tick takes a pass of the event loop, so a saturated or paused process gives the engine longer."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / _TIMEOUT_TICKS, tick, left - 1)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds / _TIMEOUT_TICKS, tick, _TIMEOUT_TICKS - 1)
        try:
            yield
        finally:
            timer.cancel()


def _connect_failure(error: OSError) -> EngineError:
    if isinstance(error, socket.gaierror):
        try:
            socket.socket().close()  # A resolver without a free descriptor reports an unknown name.
        except OSError as limit:
            error = limit
    kind = LocalLimit if is_local_limit(error) else EngineRefusing if error.errno == errno.ECONNREFUSED else EngineDown
    return kind(f"cannot connect: {describe(error)}")


async def _read(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    body = bytearray()
    while chunk := await response.content.readany():
        body += chunk
        if len(body) > max_bytes:
            raise EngineError(f"the answer is over {max_bytes >> 20} MiB")
    return bytes(body)
