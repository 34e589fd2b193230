"""Reads request bodies. aiohttp would unpack a compressed one at once and to its end, even after a refusal."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Iterator

from warmpod_proto.runtime.errors import ApiError

_GZIP_OR_ZLIB, _RAW_DEFLATE = 32 + zlib.MAX_WBITS, -zlib.MAX_WBITS
_INPUT_STEP, _OUTPUT_STEP = 2**14, 2**18


def body_too_large(limit: int) -> ApiError:
    return ApiError(413, f"The body is over the limit of {limit:,} bytes (--max-body-bytes).", code="body_too_large")


async def decoded_body(
    read: Callable[[], Awaitable[bytes]], encoding: str, limit: int, on_part: Callable[[int], object] = int
) -> bytes:
    """Calls `read` until it gives nothing. `encoding` is the `Content-Encoding` header. Raises `ApiError`.

    `on_part` is told the size of each decoded part, before it is kept.
    """
    inflater = None if (encoding := encoding.strip().lower()) in ("", "identity") else _Inflater(encoding)
    parts, received, size = [], 0, 0
    while data := await read():
        received += len(data)
        for part in inflater.unpack(data) if inflater else (data,):
            if max(received, size := size + len(part)) > limit:
                raise body_too_large(limit)
            on_part(len(part))
            parts.append(part)
            if inflater:
                await asyncio.sleep(0)
    if inflater and inflater.member and not inflater.member.eof:
        raise _mismatch()
    return b"".join(parts)


class _Inflater:
    """Unpacks in small steps, since a few kilobytes can hold gigabytes."""

    def __init__(self, encoding: str) -> None:
        if encoding not in ("gzip", "x-gzip", "deflate"):
            message = f"The Content-Encoding {encoding[:40]!r} is not supported. Send gzip or deflate, or none."
            raise ApiError(415, message, code="unsupported_encoding", headers={"Accept-Encoding": "gzip, deflate"})
        self._encoding = encoding
        self.member: zlib._Decompress | None = None

    def unpack(self, data: bytes) -> Iterator[bytes]:
        for start in range(0, len(data), _INPUT_STEP):
            rest, step = data[start : start + _INPUT_STEP], b""
            while rest or (len(step) == _OUTPUT_STEP and self.member and not self.member.eof):
                if self.member is None or self.member.eof:  # A gzip file may have several members.
                    # Some clients send `deflate` without its zlib header, whose first byte names method 8.
                    raw = self._encoding == "deflate" and rest[0] & 0x0F != zlib.DEFLATED
                    self.member = zlib.decompressobj(_RAW_DEFLATE if raw else _GZIP_OR_ZLIB)
                try:
                    step = self.member.decompress(rest, _OUTPUT_STEP)
                except zlib.error:
                    raise _mismatch() from None
                rest = self.member.unused_data if self.member.eof else self.member.unconsumed_tail
                yield step


def _mismatch() -> ApiError:
    return ApiError(400, "The body does not match its Content-Encoding.", code="invalid_encoding")
