"""Streams that come a token at a time, through a real router process: its transports are uvloop's, not asyncio's."""

import asyncio
import json
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from tests.support.certificates import Authority
from tests.support.processes import free_address, warmpod
from tests.support.scripted_pods import DONE, EVENT, RouterClient, chat, crash, eventually, rig, scripted_pods, stream
from warmpod_proto.runtime.security import ClientTls, SecuritySettings

USAGE = b'data: {"usage": {"prompt_tokens": 5, "completion_tokens": 1}}\n\n'


async def pause(request):
    await asyncio.sleep(0.005)


def paced(*steps):
    return stream(*[step for given in steps for step in (given, pause)])


@asynccontextmanager
async def router_process(folder, secure):
    """With `secure`, both the client and the pod are behind TLS."""
    authority, listen, admin = Authority(folder), free_address(), free_address()
    cert_file, key_file = authority.issue("server")
    serving = SecuritySettings(tls_cert_file=cert_file, tls_key_file=key_file).http_tls()
    trusting = ClientTls(ca_file=authority.ca_file).http()
    async with (
        scripted_pods({"tls": serving if secure else None}) as ((pod,), script, seen),
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trusting)) as session,
    ):
        flags = ["--pod", pod.spec, "--listen", listen, "--admin", admin]
        flags += ["--tls-cert-file", cert_file, "--tls-key-file", key_file] if secure else []
        with warmpod("router", *flags, env={"SSL_CERT_FILE": str(authority.ca_file)}) as process:
            it = RouterClient(session, listen, admin)
            it.script, it.seen = script, seen
            if secure:
                it.url, it.admin = f"https://{listen}", f"https://{admin}"
            await eventually(lambda: "routing on" in process.output())
            await eventually(it.is_ready)
            yield it
            await it.comes_to_rest()
            assert "Traceback" not in process.output()


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
async def test_streams_pass_whole_or_end_in_an_error_and_connections_serve_again(tmp_path, secure):
    peers = []

    async def note_peer(request):
        peers.append(request.transport.get_extra_info("peername"))

    long_event = b"data: " + b"x" * 200_000 + b"\n\n"
    parts = (EVENT, EVENT[:9], EVENT[9:-1], EVENT[-1:] + EVENT, long_event, EVENT, USAGE, DONE, b"tail")
    async with router_process(tmp_path, secure) as it:
        for _ in range(3):
            it.script.append(paced(note_peer, *parts))
            assert await (await it.post(chat(stream=True))).read() == b"".join(parts)
        assert len(set(peers)) == 1

        it.script.append(paced(EVENT, EVENT, EVENT[:9], crash))
        *events, error, rest = (await (await it.post(chat(stream=True))).read()).split(b"\n\n")
        assert (events, rest) == ([EVENT.rstrip()] * 2, b"")
        assert json.loads(error.removeprefix(b"data: "))["error"]["code"] == "pod_disconnected"

        it.script.append(paced(*[EVENT] * 100_000))
        response = await it.open(chat(stream=True))
        await response.content.readexactly(5 * len(EVENT))
        response.close()
        await eventually(lambda: it.seen[-1].ended, "the pod to be told")


async def test_paced_tokens_take_the_shortcut_past_aiohttps_writer(monkeypatch):
    gates, written, write = [asyncio.Event() for _ in range(5)], [], web.StreamResponse.write

    async def spy(response, data):
        written.extend([data] * ("x-warmpod-pod" in response.headers))
        await write(response, data)

    monkeypatch.setattr(web.StreamResponse, "write", spy)
    async with rig(1) as it:
        it.script.append(stream(*[step for gate in gates for step in (EVENT, gate)], DONE))
        response = await it.open(chat(stream=True))
        for gate in gates:
            assert await response.content.readexactly(len(EVENT)) == EVENT
            assert written == [EVENT]
            gate.set()
        assert await response.content.read() == DONE


async def test_an_http_1_0_client_gets_no_chunk_marks_and_sees_the_end(tmp_path):
    async with router_process(tmp_path, False) as it, aiohttp.ClientSession(version=aiohttp.HttpVersion10) as old:
        it.script.append(paced(EVENT, EVENT, EVENT, DONE))
        response = await RouterClient(old, it.listen, None).post(chat(stream=True))
        assert await response.read() == EVENT * 3 + DONE


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
async def test_a_client_that_falls_behind_short_events_holds_the_pod_back_and_misses_none(tmp_path, secure):
    sent, reading = [], asyncio.Event()

    def event(number):
        return b"data: %03000d\n\n" % number

    async def until_read(request):
        response = await stream()(request)
        while not reading.is_set():
            sent.append(asyncio.get_running_loop().time())
            await response.write(event(len(sent)))
            # Long enough that the router reads each event alone.
            while asyncio.get_running_loop().time() < sent[-1] + 0.0001:
                await asyncio.sleep(0)
        await response.write(DONE)
        return response

    async with router_process(tmp_path, secure) as it:
        it.script.append(until_read)
        response = await it.open(chat(stream=True))
        await eventually(lambda: asyncio.get_running_loop().time() > sent[-1] + 0.5, "the pod to be held back", 30)
        reading.set()
        received = await response.read()
        assert received == b"".join(map(event, range(1, len(sent) + 1))) + DONE
