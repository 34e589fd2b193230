import asyncio

from aiohttp import web

from tests.support.processes import free_address
from warmpod_proto.addresses import Address
from warmpod_proto.http import listening


async def test_a_malformed_request_is_refused_and_its_bytes_stay_out_of_the_log(caplog):
    address = Address.parse(free_address())
    async with listening(web.Application(), address, "--listen"):
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nAuthorization Bearer the-secret\r\n\r\n")
        status = await reader.readline()
        writer.close()
    assert b" 400 " in status
    assert "the-secret" not in caplog.text
    assert "not valid HTTP" in caplog.text
