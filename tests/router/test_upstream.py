"""The router's HTTP client, against a pod that sends exactly the bytes that it is told to."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import pytest
import uvloop

from tests.support.certificates import Authority
from tests.support.processes import free_port
from tests.support.scripted_pods import eventually
from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.pods import PodSpec
from warmpod_router.lifecycle.verdict import CannotConnect, judge_error
from warmpod_router.proxy import upstream
from warmpod_router.proxy.pod_response import PodResponse

HEAD = b"POST / HTTP/1.1\r\nHost: pod\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3;x=1\r\nllo\r\n"
CLOSE = None


@asynccontextmanager
async def raw_pod(*answers, host="127.0.0.1", tls=None):
    """Yields a function that makes a request, and the list of connections. An answer is a list of writes."""
    connections, script, port = [], list(answers), free_port()

    async def serve(reader, writer):
        connections.append(writer)
        try:
            while await reader.readuntil(b"\r\n\r\n"):
                for data in script.pop(0):
                    if data is CLOSE:
                        return
                    writer.write(data)
                    await writer.drain()
                    await asyncio.sleep(0.001)
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError, ConnectionError):
            pass
        finally:
            writer.close()

    async def ask(body=b"", before_reading=None):
        response, parts = await client.send(pod, HEAD, body), []
        if before_reading:
            await before_reading()
        while data := await response.read():
            parts.append(data)
        return response.status, b"".join(parts)

    client, pod = upstream.Upstream(3), Pod(PodSpec.parse(f"http{'s' if tls else ''}://{host}:{port}"))
    sweeping = asyncio.create_task(client.run())
    async with await asyncio.start_server(serve, "::1" if host == "[::1]" else "127.0.0.1", port, ssl=tls):
        yield ask, connections
    sweeping.cancel()
    await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("writes", "is_reused"),
    [
        ([SIZED], True),
        ([bytes([byte]) for byte in CHUNKED + b"0\r\nTrailer: 1\r\n\r\n"], True),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\n" + SIZED], True),
        ([OK + b"Connection: close\r\nContent-Length: 5\r\n\r\nhello"], False),
        ([b"HTTP/1.0 200 OK\r\n\r\nhe", b"llo", CLOSE], False),
        ([SIZED + SIZED.replace(b"hello", b"stray")], False),
        ([SIZED, SIZED.replace(b"hello", b"stray")], False),
        ([SIZED + b"HTTP/1.1 2"], False),
        ([SIZED, CLOSE], False),
    ],
    ids=["sized", "byte by byte", "informational", "closing", "unframed", "two", "late second", "1.5", "closed"],
)
async def test_an_answer_is_read_whole_and_only_a_clean_connection_is_used_again(writes, is_reused):
    async with raw_pod(writes, [SIZED], host="localhost") as (ask, connections):
        assert await ask() == (200, b"hello")
        await asyncio.sleep(0.05)
        assert await ask() == (200, b"hello")
        assert len(connections) == (1 if is_reused else 2)


@pytest.mark.parametrize(
    "writes",
    [
        [CLOSE],
        [SIZED[:-1], CLOSE],
        [CHUNKED, CLOSE],
        [CHUNKED + b"zz\r\n"],
        [b"SSH-2.0\r\n"],
        [OK + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab"],
        [b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n"],
        [OK + b"Endless: ", *[b"a" * 60_000] * 6],
        [CHUNKED + b"0\r\nEndless: ", *[b"a" * 60_000] * 12],
    ],
    ids=["nothing", "short", "no last chunk", "bad chunk", "not HTTP", "two lengths", "upgrade", "header", "trailer"],
)
async def test_an_answer_that_is_cut_short_or_malformed_is_an_error(writes):
    async with raw_pod(writes) as (ask, _):
        with pytest.raises(ConnectionError):
            await ask()


async def test_a_connection_whose_request_was_answered_early_is_not_used_again():
    async with raw_pod([SIZED], [SIZED]) as (ask, connections):
        assert await ask(b"a" * 2**25) == await ask() == (200, b"hello")
        assert len(connections) == 2


async def test_an_idle_connection_is_closed_before_the_pod_would(monkeypatch):
    monkeypatch.setattr(upstream, "_KEEP_IDLE_SECONDS", 0.1)
    async with raw_pod([SIZED]) as (ask, connections):
        await ask()
        await eventually(connections[0].is_closing, seconds=5)


async def test_an_old_connection_is_not_used_even_if_the_sweep_is_late(monkeypatch):
    monkeypatch.setattr(upstream, "_KEEP_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(upstream, "_SWEEP_SECONDS", 600)
    async with raw_pod([SIZED], [SIZED]) as (ask, connections):
        await ask()
        await asyncio.sleep(0.05)
        await ask()
        assert len(connections) == 2


async def test_a_pod_is_reached_by_its_ipv6_address():
    async with raw_pod([SIZED], host="[::1]") as (ask, _):
        assert await ask() == (200, b"hello")


def served_with_tls(folder, monkeypatch, *hosts):
    authority = Authority(folder)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.ca_file))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(*authority.issue("pod", *hosts))
    return context


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_pod_waits_for_a_slow_reader_and_its_connection_is_then_used_again(has_tls, tmp_path, monkeypatch):
    body = bytes(range(256)) * 2**17
    tls = served_with_tls(tmp_path, monkeypatch) if has_tls else None

    async def run():
        async with raw_pod([OK + b"Content-Length: %d\r\n\r\n" % len(body), body], [SIZED], tls=tls) as (ask, made):

            async def lag():
                await asyncio.sleep(0.5)
                assert not reached_end.is_set()

            reached_end = asyncio.Event()
            monkeypatch.setattr(PodResponse, "on_message_complete", lambda it: (reached_end.set(), complete(it)))
            assert await ask(before_reading=lag) == (200, body)
            assert await ask() == (200, b"hello")
            assert len(made) == 1

    complete = PodResponse.on_message_complete
    uvloop.run(run())  # The router's own loop, whose TLS differs from asyncio's.


async def test_a_certificate_for_another_name_is_refused(tmp_path, monkeypatch):
    async with raw_pod([SIZED], tls=served_with_tls(tmp_path, monkeypatch, "other.test")) as (ask, _):
        with pytest.raises(CannotConnect) as refused:
            await ask()
    assert "TLS failed" in str(judge_error(refused.value))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_refused_connection_shows_that_the_pod_is_down(host):
    with pytest.raises(CannotConnect) as refused:
        await upstream.Upstream(3).send(Pod(PodSpec.parse(f"http://{host}:{free_port()}")), HEAD, b"")
    assert judge_error(refused.value).pod_is_down
