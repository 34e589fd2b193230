"""Our own HTTP calls to engines."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import aiohttp
import msgspec

from warmpod_proto.runtime.connections import describe

# A rendered prompt of two million tokens fits.
_MAX_REPLY_BYTES = 64 * 2**20


class EngineError(Exception):
    """The engine gave no complete answer."""


class EngineDown(EngineError):
    """No connection to the engine could be made."""


class EngineSilent(EngineError):
    """The engine did not answer in time."""


class Reply(NamedTuple):
    status: int
    body: bytes

    def json(self) -> Any:
        """The decoded body, or None if it is not JSON."""
        try:
            return msgspec.json.decode(self.body)
        except (ValueError, RecursionError):
            return None


class EngineCalls:
    """Must be made and closed inside the event loop."""

    def __init__(self, api_key: str | None) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(
        self, method: str, url: str, json: object, timeout: float, headers: Mapping[str, str] | None = None
    ) -> Reply:
        body = json if json is None or isinstance(json, bytes) else msgspec.json.encode(json)
        try:
            async with self._session.request(
                method,
                url,
                data=body,
                headers=headers if body is None else {"Content-Type": "application/json", **(headers or {})},
                timeout=aiohttp.ClientTimeout(total=timeout, ceil_threshold=float("inf")),
                allow_redirects=False,  # Addresses come from configuration and discovery alone.
            ) as response:
                return Reply(response.status, await _read(response))
        except TimeoutError:
            raise EngineSilent(f"no answer in {timeout:g} s") from None
        except aiohttp.ClientConnectorError as error:
            raise EngineDown(f"cannot connect: {describe(error.os_error)}") from None
        except (aiohttp.InvalidURL, UnicodeError):
            raise EngineDown("cannot connect: the host name is not valid") from None
        except (aiohttp.ClientError, OSError) as error:
            raise EngineError(f"the connection broke: {type(error).__name__}") from None


async def _read(response: aiohttp.ClientResponse) -> bytes:
    chunks, size = [], 0
    while chunk := await response.content.readany():
        chunks.append(chunk)
        size += len(chunk)
        if size > _MAX_REPLY_BYTES:
            raise EngineError(f"the answer is over {_MAX_REPLY_BYTES >> 20} MiB")
    return b"".join(chunks)
