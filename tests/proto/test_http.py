import asyncio
import time

from aiohttp import web

from tests.support.processes import free_address
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.http import listening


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


async def test_a_running_handler_gets_the_drain_time_once():
    address, app, running = Address.parse(free_address()), web.Application(), asyncio.Event()

    async def hang(_):
        running.set()
        await asyncio.Event().wait()

    app.router.add_get("/", hang)
    async with listening(app, address, "--listen", drain_seconds=4):
        _, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        await running.wait()
        started = time.monotonic()
    writer.close()
    assert 3.9 < time.monotonic() - started < 7.9
