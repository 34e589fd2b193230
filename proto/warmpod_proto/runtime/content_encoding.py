"""Compressed request bodies. aiohttp would unpack one on the event loop, to its end, even after a refusal."""

import asyncio
import zlib

from warmpod_proto.runtime.errors import ApiError

_GZIP_OR_ZLIB, _RAW_DEFLATE = 32 + zlib.MAX_WBITS, -zlib.MAX_WBITS


def body_too_large(limit: int) -> ApiError:
    return ApiError(413, f"The body is over the limit of {limit:,} bytes.", code="body_too_large")


async def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    """`encoding` is the `Content-Encoding` header. Raises `ApiError`, and unpacks no more than `limit` bytes."""
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "x-gzip", "deflate"):
        message = f"The Content-Encoding {encoding[:40]!r} is not supported. Send gzip or deflate, or none."
        raise ApiError(415, message, headers={"Accept-Encoding": "gzip, deflate"})
    # Some clients send `deflate` without its zlib header, whose first byte names method 8.
    raw = encoding == "deflate" and int.from_bytes(body[:1]) & 0x0F != zlib.DEFLATED
    unpacker = zlib.decompressobj(_RAW_DEFLATE if raw else _GZIP_OR_ZLIB)
    mismatch = ApiError(400, "The body does not match its Content-Encoding.")
    try:
        plain = await asyncio.to_thread(unpacker.decompress, body, limit + 1)
    except zlib.error:
        raise mismatch from None
    if len(plain) > limit:
        raise body_too_large(limit)
    if not unpacker.eof or unpacker.unused_data:
        raise mismatch
    return plain
