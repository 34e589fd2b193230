"""`--processes N` is one router from outside. Each test talks to both front ends of a real `warmpod router`."""

import asyncio
import json
import os
import signal
import ssl
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import grpc
import pytest

from tests.router.test_ext_proc import Exchange
from tests.support.certificates import Authority
from tests.support.processes import children_of, free_address, holder_of, is_alive, warmpod
from tests.support.scripted_pods import (
    DONE,
    EVENT,
    RouterClient,
    after,
    chat,
    crash,
    eventually,
    scripted_pods,
    stream,
)
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import UsageError
from warmpod_router.settings import RouterSettings

LONG = chat("A long prefill. " * 1200, stream=True)
"""Until its first token, its pod has no room for another."""


class Rig(RouterClient):
    async def clients(self, tls=None):
        """A client of each front end, by its process id. Each has one connection, and so one request at a time."""
        await self.reaches(2, "router_front_ends")
        found, pids = {}, children_of(self.process.pid)
        while len(found) < 2:
            connector = aiohttp.TCPConnector(limit=1, keepalive_timeout=600, ssl=tls or True)
            session = await self.stack.enter_async_context(aiohttp.ClientSession(connector=connector))
            client = RouterClient(session, self.listen, None)
            client.url = self.url
            async with session.get(f"{self.url}/health"):
                ((protocol, _),), *_ = connector._conns.values()
            found[holder_of(pids, protocol.transport.get_extra_info("sockname")[1])] = client
        return found


@asynccontextmanager
async def two_front_ends(*flags, pods=1, tls=None, env=None):
    listen, admin = free_address(), free_address()
    async with AsyncExitStack() as stack:
        started, script, seen = await stack.enter_async_context(scripted_pods(*[{}] * pods))
        flags = [*flags, *(f"--pod={pod.spec}" for pod in started)]
        connector = aiohttp.TCPConnector(ssl=tls or True)
        it = Rig(await stack.enter_async_context(aiohttp.ClientSession(connector=connector)), listen, admin)
        if tls:
            it.url, it.admin = f"https://{listen}", f"https://{admin}"
        it.process = stack.enter_context(
            warmpod("router", "--processes", 2, "--listen", listen, "--admin", admin, *flags, env=env)
        )
        it.stack, it.pods, it.script, it.seen = stack, started, script, seen

        async def is_up():
            assert it.process.running()
            try:
                return await it.is_ready()
            except aiohttp.ClientConnectionError:
                return False

        await eventually(is_up)
        yield it


def key(name):
    return {"headers": {"Authorization": f"Bearer {name}"}}


def tenants_file(folder, **fields):
    for name in fields:
        (folder / name).write_text(f"{name}\n")
    listed = {name: each | {"key-file": name} for name, each in fields.items()}
    (folder / "tenants.yaml").write_text(json.dumps({"tenants": listed}))
    return "--tenants-file", folder / "tenants.yaml"


async def test_there_is_one_set_of_limits_metrics_and_history(tmp_path):
    flags = (*tenants_file(tmp_path, one={"max-in-flight": 1}, any={}), "--max-buffered-bytes", 2**20)
    async with two_front_ends(*flags, "--alias=chat=demo:7", "--max-held", 0) as it:
        first, second = (await it.clients()).values()
        it.script.append(after(gate := asyncio.Event()))
        running = asyncio.create_task(first.post(chat(padding="x" * 600_000), **key("one")))
        await it.reaches(1, "router_pod_in_flight")
        assert await second.refusal(chat(), **key("one")) == (429, "tenant_max_in_flight")
        assert await it.metric("router_in_flight") == 1
        assert await it.metric("router_buffered_bytes") > 600_000
        assert await second.refusal(chat(padding="x" * 600_000), **key("any")) == (429, "buffers_full")
        gate.set()
        assert (await running).status == 200
        # A client that waits for each answer is within its limit, whichever front end it comes to next.
        answers = [await client.post(chat(model="chat"), **key("one")) for client in [first, second] * 20]
        assert {answer.status for answer in answers} == {200}
        assert await it.metric("router_requests_total", status="200") == 41
        assert await it.metric("router_request_seconds_count") == 41
        assert await it.metric("router_tenant_requests_total", tenant="one") == 42
        assert await it.metric("router_alias_weight") == 7
        for answer in answers[-2:]:
            async with it.session.get(f"{it.admin}/v1/requests/{answer.headers['x-request-id']}") as report:
                assert (await report.json())["legs"][0]["candidates"][0]["pod"] == it.pods[0].id
        await it.comes_to_rest()
        await it.reaches(0, "router_tenant_in_flight")


async def test_front_ends_share_the_token_cache_and_the_limit_on_requests():
    picker = free_address()
    async with two_front_ends("--max-in-flight", 1, "--ext-proc", picker, pods=2) as it:
        first, second = (await it.clients()).values()
        body = chat() | {"messages": [{"role": "user", "content": f"{turn} " * 3000} for turn in range(8)]}
        await first.post(body)
        assert (kept := await it.metric("token_cache_bytes")) > 8 * 40_000
        await it.reaches(0, "router_in_flight")
        await second.post(body)
        assert await it.metric("token_cache_bytes") == kept

        await it.reaches(0, "router_in_flight")
        it.script.extend([crash, after(gate := asyncio.Event())])
        running = asyncio.create_task(first.post(chat()))
        await it.reaches(1, "router_retries_total")
        assert await second.refusal(chat()) == (429, "too_many_requests")
        gate.set()
        assert (await running).status == 200

        # MessagePack holds neither of these.
        await it.reaches(0, "router_in_flight")
        assert (await second.post(chat(max_tokens=2**70))).status in (200, 400)
        assert (await second.post(b'{"model": "\\ud800", "prompt": "a"}', "/v1/completions")).status in (400, 404)

        for _ in range(8):
            await it.reaches(0, "router_in_flight")
            async with grpc.aio.insecure_channel(picker, [("grpc.use_local_subchannel_pool", 1)]) as channel:
                assert await Exchange(channel).request() in [pod.id for pod in it.pods]
        await it.comes_to_rest()
        assert await it.metric("router_front_end_restarts_total") == 0


async def test_a_front_end_that_dies_loses_only_its_own_requests(tmp_path):
    async with two_front_ends(*tenants_file(tmp_path, one={"max-in-flight": 2}, any={})) as it:
        (doomed_id, doomed), (_, other) = (await it.clients()).items()
        also_doomed = (await it.clients())[doomed_id]
        await doomed.post(chat(), **key("any"))
        assert await it.metric("router_requests_total") == 1
        it.script.extend([stream(EVENT, gate := asyncio.Event(), EVENT, DONE), stream(asyncio.Event())])
        surviving = await other.open(chat(stream=True), **key("any"))
        lost = [asyncio.create_task(client.post(LONG, **key("one"))) for client in (doomed, also_doomed)]
        await it.reaches(1, "router_held")
        os.kill(doomed_id, signal.SIGKILL)
        for request in lost:
            with pytest.raises(aiohttp.ClientError):
                await request
        await it.reaches(1, "router_front_end_restarts_total")
        loads = ("router_held", "router_pod_in_flight", "router_in_flight", "router_tenant_in_flight")
        assert [await it.metric(name) for name in loads] == [0, 1, 1, 1]
        assert len(it.seen) == 3, "its held request must not be sent"
        gate.set()
        assert await surviving.read() == EVENT + EVENT + DONE
        assert await it.metric("router_requests_total") == 2, "a counter must not fall"
        for client in (await it.clients()).values():
            assert (await client.post(chat(), **key("one"))).status == 200
        await it.comes_to_rest()
        assert all(each.ended for each in it.seen)


async def test_reloads_reach_every_front_end_and_a_new_one_starts_from_the_last_good_files(tmp_path):
    authority = Authority(tmp_path)
    certificate, private_key = authority.issue("router")
    tls = ssl.create_default_context(cafile=authority.ca_file)
    (keys := tmp_path / "keys").write_text("old\n")
    (config := tmp_path / "router.yaml").write_text("alias: a=demo\n")
    flags = "--api-key-file", keys, "--config", config, "--tls-cert-file", certificate, "--tls-key-file", private_key
    async with two_front_ends(*flags, tls=tls) as it:

        async def statuses(model, name):
            clients = (await it.clients(tls)).values()
            return [(await client.post(chat(model=model), **key(name))).status for client in clients]

        assert await statuses("a", "old") == [200, 200]
        keys.write_text("new\n")
        config.write_text("alias: b=demo\n")
        it.process.send(signal.SIGHUP)
        await it.reaches(3, "reloads_total", result="applied")
        assert [await statuses("b", "old"), await statuses("b", "new")] == [[401, 401], [200, 200]]

        for path in (keys, certificate, config):
            path.write_text("")
        await it.reaches(3, "reload_failed")
        for pid in children_of(it.process.pid):
            os.kill(pid, signal.SIGKILL)
        await it.reaches(2, "router_front_end_restarts_total")
        assert [await statuses("b", "old"), await statuses("b", "new")] == [[401, 401], [200, 200]]


@pytest.mark.parametrize("signals", [1, 2])
async def test_one_sigterm_drains_every_front_end_and_a_second_ends_their_streams(signals):
    async with two_front_ends() as it:
        clients, gate = await it.clients(), asyncio.Event()
        it.script.extend([stream(EVENT, gate, DONE)] * 2)
        answers = [await client.open(chat(stream=True)) for client in clients.values()]
        it.process.send(signal.SIGTERM)
        await eventually(lambda: it.process.output().count("waiting up to") == 2)
        assert not await it.is_ready()
        assert await it.metric("router_in_flight") == 2
        gate.set() if signals == 1 else it.process.send(signal.SIGTERM)
        for answer in answers:
            assert (DONE if signals == 1 else b"shutting_down") in await answer.read()
        assert await asyncio.to_thread(it.process.wait) == 0
        assert not any(map(is_alive, clients))
        assert "Traceback" not in it.process.output()


async def test_no_second_router_shares_the_port_and_nothing_outlives_a_killed_scheduler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")
    async with two_front_ends(env={"TMPDIR": str(folder)}) as it:
        with warmpod("router", "--processes", 2, "--listen", it.listen, "--admin", free_address()) as second:
            assert await asyncio.to_thread(second.wait) == 2
            assert f"cannot listen on {it.listen}: address already in use" in second.output()
        running, stopped = children_of(it.process.pid)
        os.kill(stopped, signal.SIGSTOP)
        it.process.kill()
        await eventually(lambda: not (is_alive(running) or is_alive(stopped)), seconds=10)
        assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"processes": 129}, "--processes is at most 128"),
        ({"processes": 2, "listen": Address("127.0.0.1", 0)}, "a fixed port in --listen"),
        ({"processes": 2, "ext_proc": Address("127.0.0.1", 0)}, "a fixed port in --ext-proc"),
    ],
)
def test_settings_that_front_ends_cannot_run_with_are_refused(fields, cause):
    with pytest.raises(UsageError, match=cause):
        RouterSettings(**fields)
