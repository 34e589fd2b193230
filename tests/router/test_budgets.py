"""Every byte that a client makes the router keep, and every wait for a client, has a limit."""

import asyncio
import gzip
import json
import socket
import tracemalloc

import pytest
from aiohttp import web

from tests.router.test_ext_proc import BODY, gateway, headers
from tests.support.scripted_pods import CHAT, DONE, EVENT, after, chat, eventually, rig, stream
from warmpod_proto.stubs import ext_proc_pb2 as pb
from warmpod_router.lifecycle import intake

MIB = 2**20
EMBEDDINGS = "/v1/embeddings"


def embedding(size):
    return json.dumps({"model": "demo", "input": "a" * size}).encode()


async def connect(it, sent=b"", receive_buffer=None):
    client = socket.socket()
    if receive_buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    client.setblocking(False)
    await asyncio.get_running_loop().sock_connect(client, (it.listen.host, it.listen.port))
    await asyncio.get_running_loop().sock_sendall(client, sent)
    return client


def raw_post(body, path=CHAT, headers=b""):
    return b"POST %b HTTP/1.1\r\nHost: x\r\n%bContent-Length: %d\r\n\r\n%b" % (path.encode(), headers, len(body), body)


async def received(client):
    """The next bytes, or none once the router has dropped the connection."""
    try:
        return await asyncio.get_running_loop().sock_recv(client, MIB)
    except ConnectionResetError:
        return b""


async def test_large_bodies_fill_only_a_part_of_the_budget_and_give_it_back():
    gate, packed = asyncio.Event(), gzip.compress(embedding(3 * MIB))
    async with rig(max_buffered_bytes=16 * MIB) as it:
        it.script += [after(gate)] * 3
        posts = []
        for _ in range(3):
            posts.append(asyncio.create_task(it.post(packed, EMBEDDINGS, headers={"Content-Encoding": "gzip"})))
            await eventually(lambda: len(it.seen) == len(posts))
        assert await it.refusal(packed, EMBEDDINGS, headers={"Content-Encoding": "gzip"}) == (429, "buffers_full")
        assert 9 * MIB < await it.metric("router_buffered_bytes") < 10 * MIB
        assert (await it.post(embedding(100_000), EMBEDDINGS)).status == 200
        gate.set()
        assert [(await post).status for post in posts] == [200] * 3
        await it.reaches(0, "router_buffered_bytes")


async def test_a_legal_request_that_is_larger_than_the_budget_passes_alone():
    async with rig(max_buffered_bytes=MIB) as it:
        assert (await it.post(embedding(2 * MIB), EMBEDDINGS)).status == 200


async def test_a_stream_keeps_neither_its_body_nor_its_tokens():
    gate = asyncio.Event()
    async with rig() as it:
        it.script.append(stream(EVENT, gate, DONE))
        response = await it.open(chat("word " * 20_000, stream=True))
        assert await it.metric("router_buffered_bytes") < 250_000
        gate.set()
        await response.read()


async def test_what_is_kept_of_ended_requests_is_within_the_budget():
    async with rig(max_buffered_bytes=MIB) as it:
        for number in range(60):
            assert (await it.post(chat(f"{number} " + "word " * 4000))).status == 200
        assert MIB / 8 < await it.metric("router_buffered_bytes") <= MIB / 4


async def test_a_refused_body_is_never_unpacked(tmp_path):
    (tmp_path / "keys").write_text("secret")
    async with rig(api_key_file=tmp_path / "keys") as it:
        # Unpacking this would fail, and end the connection.
        with await connect(it, raw_post(b"no gzip" * 1000, headers=b"Content-Encoding: gzip\r\n")) as client:
            assert (await received(client)).startswith(b"HTTP/1.1 401")
            client.sendall(raw_post(BODY, headers=b"Authorization: Bearer secret\r\n"))
            assert (await received(client)).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (raw_post(BODY, headers=b"Cookie: %b\r\n" % (b"x" * 9000)), 200),
        (raw_post(BODY, headers=b"Cookie: %b\r\n" % (b"x" * 20_000)), 431),
        (raw_post(BODY, f"{CHAT}?{'x' * 20_000}"), 431),
        (raw_post(BODY, headers=b"A: b\r\n" * 200), 400),
        (raw_post(BODY, headers=b"Content-Encoding: zstd\r\n"), 415),
        (raw_post(BODY, headers=b"Content-Encoding: gzip\r\n"), 400),
        (raw_post(BODY, headers=b"Transfer-Encoding: chunked\r\n"), 400),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
        (b"OPTIONS * HTTP/1.1\r\nHost: x\r\n\r\n", 404),
    ],
    ids=["cookie", "longer cookie", "URL", "many headers", "zstd", "no gzip", "two lengths", "TLS", "no path"],
)
async def test_every_refusal_has_the_apis_shape(sent, status):
    async with rig(1) as it:
        with await connect(it, sent) as client:
            head, _, body = (await received(client)).partition(b"\r\n\r\n")
    assert int(head.split()[1]) == status
    assert status == 200 or json.loads(body)["error"].keys() == {"message", "type", "param", "code"}


async def test_a_client_that_expects_100_gets_it():
    async with rig(1) as it:
        with await connect(it, raw_post(BODY, headers=b"Expect: 100-continue\r\n")[: -len(BODY)]) as client:
            assert await received(client) == b"HTTP/1.1 100 Continue\r\n\r\n"
            client.sendall(BODY)
            assert (await received(client)).startswith(b"HTTP/1.1 200")


async def test_a_gzip_body_passes_the_picker_as_it_does_the_proxy():
    async with gateway() as it:
        exchange, packed = it.exchange(), gzip.compress(BODY)
        await exchange.request(packed, extra={"content-encoding": "gzip", "content-length": str(len(packed))})
        assert (exchange.body, exchange.headers["content-length"]) == (BODY, str(len(BODY)))
        assert "content-encoding" in exchange.reply.request_headers.response.header_mutation.remove_headers
        assert await it.exchange().request(extra={"content-encoding": "br"}) == 415


async def test_a_client_that_stalls_in_its_headers_is_dropped_and_a_resting_one_is_not():
    async with rig(1, client_timeout=0.3) as it:
        with await connect(it, raw_post(BODY)) as resting, await connect(it) as silent:
            assert (await received(resting)).startswith(b"HTTP/1.1 200")
            with await connect(it, b"POST / HTTP/1.1\r\nHost:") as stalled:
                assert [await received(client) for client in (silent, stalled)] == [b"", b""]
            resting.sendall(raw_post(BODY))
            assert (await received(resting)).startswith(b"HTTP/1.1 200")
            resting.sendall(b"POST")
            assert await received(resting) == b""


async def test_unfinished_headers_cannot_fill_the_budget():
    head = b"POST / HTTP/1.1\r\n" + b"A: %b\r\n" % (b"x" * 10_000) * 10
    async with rig(1, max_buffered_bytes=MIB) as it:
        clients = [await connect(it, head) for _ in range(30)]
        await eventually(lambda: 0 < it.server.pipeline.budget.used <= 0.75 * MIB)
        assert (await it.post(chat())).status == 200
        for client in clients:
            client.close()


async def test_an_answer_is_in_flight_until_it_is_read_and_a_client_that_never_reads_is_dropped():
    async def large(request):
        return web.Response(body=b'"%b"' % (b"x" * (4 * MIB - 2)), content_type="application/json")

    async with rig(1, client_timeout=1.0) as it:
        it.script.append(large)
        with await connect(it, raw_post(embedding(1), EMBEDDINGS), receive_buffer=4096):
            await eventually(lambda: it.server.pipeline.budget.used > 4 * MIB)
            assert await it.metric("router_in_flight") == 1
            await it.reaches(1, "router_requests_total", status="499")
            await it.reaches(0, "router_buffered_bytes")


@pytest.mark.parametrize("rests", [False, True], ids=["in flight", "resting"])
async def test_finished_headers_cannot_fill_the_budget_either(rests):
    sent = raw_post(BODY, headers=b"A: %b\r\n" % (b"x" * 10_000) * 5)
    async with rig(1, max_buffered_bytes=MIB) as it:
        clients, budget = [], it.server.pipeline.budget
        for _ in range(1, 4):
            clients.append(await connect(it, sent if rests else sent[:-1]))
            await eventually(lambda: budget.used > len(clients) * 200_000, seconds=5)
        clients.append(await connect(it, sent))
        assert (await received(clients[-1])).startswith(b"HTTP/1.1 429")
        assert (await it.post(chat())).status == 200
        for client in clients:
            client.close()
        await eventually(lambda: budget.reserved.total == 0)


async def test_a_resting_connection_does_not_keep_its_last_answer():
    async def large(request):
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        await response.write(b'"%b"' % (b"x" * 3 * MIB))
        return response

    async with rig(1) as it:
        it.script.append(large)
        tracemalloc.start()
        try:
            async for _ in (await it.open(embedding(1), EMBEDDINGS)).content.iter_any():
                pass
            await eventually(lambda: tracemalloc.get_traced_memory()[0] < 2 * MIB, "the answer to be freed", seconds=5)
        finally:
            tracemalloc.stop()


async def test_the_picker_finds_room_for_a_body_before_it_lets_the_gateway_send_it():
    body = embedding(3 * MIB)
    stated = {":path": EMBEDDINGS, "content-length": str(len(body))}
    async with gateway(max_buffered_bytes=6 * MIB) as it:
        first, second = it.exchange(), it.exchange()
        await first.tell(request_headers=headers(stated))
        await eventually(lambda: it.server.pipeline.budget.used == len(body), seconds=5)
        await second.tell(request_headers=headers(stated))
        assert (await second.call.read()).immediate_response.status.code == 429
        await first.tell(request_body=pb.HttpBody(body=body, end_of_stream=True))
        assert (await first.call.read()).HasField("request_headers")
        first.call.cancel()
        await it.reaches(0, "router_buffered_bytes")


async def test_unfinished_bodies_cannot_keep_the_budget_full(monkeypatch):
    monkeypatch.setattr(intake, "_CROWDED_BODY_SECONDS", 0.2)
    async with rig(1, max_buffered_bytes=MIB) as it:
        clients, budget = [], it.server.pipeline.budget
        for _ in range(3):
            clients.append(await connect(it, raw_post(embedding(250_000), EMBEDDINGS)[:-1]))
        await asyncio.sleep(0.5)
        assert it.server.pipeline.in_flight == 3
        clients.append(await connect(it, raw_post(embedding(250_000), EMBEDDINGS)[:-1]))
        assert (await asyncio.wait_for(received(clients[0]), 5)).startswith(b"HTTP/1.1 429")
        assert budget.used <= 0.75 * MIB
        assert (await it.post(embedding(100_000), EMBEDDINGS)).status == 200
        for client in clients:
            client.close()


async def test_the_picker_takes_in_little_of_a_body_that_it_is_not_reading():
    async def send_parts(exchange, count):
        for _ in range(count):
            await exchange.tell(request_body=pb.HttpBody(body=b" " * 2**16))

    async with gateway(1) as it:
        it.server.pipeline.admission.wait_for_cpu = asyncio.Event().wait
        exchange = it.exchange()
        await exchange.tell(request_headers=headers({":path": EMBEDDINGS}))
        await exchange.tell(request_body=pb.HttpBody(body=embedding(1), end_of_stream=True))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(send_parts(exchange, 16), 1.0)
        exchange.call.cancel()
