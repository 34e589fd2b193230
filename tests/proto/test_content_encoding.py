import gzip
import zlib

import pytest

from warmpod_proto.runtime.content_encoding import decoded_body
from warmpod_proto.runtime.errors import ApiError

TEXT = b"0123456789" * 10


async def decompress(body, encoding, limit, part_bytes=7):
    parts = (body[start : start + part_bytes] for start in range(0, len(body), part_bytes))

    async def read():
        return next(parts, b"")

    return await decoded_body(read, encoding, limit)


@pytest.mark.parametrize("size", [2**18 - 1, 2**18, 2**20 + 1])
async def test_every_member_of_a_gzip_file_is_unpacked(size):
    assert await decompress(gzip.compress(bytes(size)) * 2, "gzip", 2**22, part_bytes=2**20) == bytes(2 * size)


@pytest.mark.parametrize(("encoding", "wbits"), [("gzip", 31), ("GZIP ", 31), ("deflate", 15), ("deflate", -15)])
async def test_a_body_at_the_limit_is_unpacked(encoding, wbits):
    assert await decompress(zlib.compress(TEXT, wbits=wbits), encoding, len(TEXT)) == TEXT


@pytest.mark.parametrize(
    ("body", "encoding", "status"),
    [
        (gzip.compress(TEXT + b"!"), "gzip", 413),
        (gzip.compress(TEXT)[:-4], "gzip", 400),
        (TEXT, "gzip", 400),
        (TEXT, "br", 415),
    ],
    ids=["too large", "cut short", "not packed", "unknown"],
)
async def test_any_other_is_refused(body, encoding, status):
    with pytest.raises(ApiError) as refusal:
        await decompress(body, encoding, len(TEXT))
    assert refusal.value.status == status
