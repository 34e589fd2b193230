"""A router whose files change while it serves."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import aiohttp
import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support.certificates import Authority
from tests.support.processes import free_address, free_endpoint, warmpod
from tests.support.scripted_pods import DONE, EVENT, RouterClient, chat, eventually, rig, scripted_pods, stream
from warmpod_indexer.server import serve as serve_indexer
from warmpod_indexer.settings import IndexerSettings
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.security import ClientTls
from warmpod_proto.stubs.ext_proc_pb2_grpc import ExternalProcessorStub


def bearer(key):
    return {"headers": {"Authorization": f"Bearer {key}"}}


def written(path, text):
    path.write_text(text)
    return path


async def status_of(it):
    async with it.session.get(f"{it.admin}/v1/status") as response:
        return await response.json()


@asynccontextmanager
async def configured(path, *flags):
    """A router process. `reload(text)` replaces its config file, sends SIGHUP and waits for that to be read."""
    listen, admin = free_address(), free_address()
    with warmpod("router", "--config", path, "--listen", listen, "--admin", admin, *flags) as process:
        await asyncio.to_thread(process.wait_for, f"http://{admin}/readyz")

        async def reload(text):
            before = process.output().count("--config")
            written(path.with_suffix(".new"), text).replace(path)
            process.send(signal.SIGHUP)
            await eventually(lambda: process.output().count("--config") > before)

        async with aiohttp.ClientSession() as session:
            it = RouterClient(session, listen, admin)
            it.process, it.reload = process, reload
            yield it


async def test_pods_join_drain_and_leave_while_a_stream_goes_on(tmp_path):
    async with scripted_pods({}, {}) as ((first, second), script, _):
        config = written(tmp_path / "router.yaml", f"pod: [{first.spec}]\n")
        async with configured(config) as it:
            script.append(stream(EVENT, gate := asyncio.Event(), DONE))
            running = await it.open(chat(stream=True))
            await it.reload(f"pod: ['{first.spec},drain=true']\n")
            refusal = await it.post(chat())
            assert (refusal.status, "draining" in await refusal.text()) == (503, True)

            await it.reload(both := f"pod: ['{first.spec},drain=true', {second.spec}]\n")
            await it.reaches(1, "router_model_pods")
            assert {(await it.post(chat())).headers["x-warmpod-pod"] for _ in range(4)} == {second.id}
            assert [pod["drain"] for pod in (await status_of(it))["pods"]] == ["draining", None]
            gate.set()
            assert await running.read() == EVENT + DONE
            await it.reaches(1, "router_pod_drained", pod=first.id)
            await eventually(lambda: f"pod {first.id} is drained and idle" in it.process.output())
            assert "has left" not in it.process.output()

            for broken in ("pod: [", "", "pods: []"):
                await it.reload(broken)
                assert await it.metric("reload_failed", source="--config") == 1
                status = await status_of(it)
                assert ("router.yaml" in status["reload_problems"]["--config"], len(status["pods"])) == (True, 2)

            await it.reload(f"pod: [{first.spec}]\npolicy: least-load\nlog-level: debug\n")
            status = await status_of(it)
            assert (status["needs_restart"], status["reload_problems"]) == (["--policy", "--log-level"], {})
            assert "a restart is needed to apply the change to --policy" in it.process.output()
            assert (status["policy"], (await it.post(chat())).headers["x-warmpod-pod"]) == ("fastest", first.id)
            await it.reload(both)
            assert await it.metric("restart_needed") == 0


async def test_a_hundred_reloads_under_load_fail_no_request_and_leak_no_descriptor(tmp_path):
    keys, statuses = written(tmp_path / "keys", "steady\n"), []
    async with scripted_pods({}, {}, {}) as ((steady, *others), _, _):
        config = written(tmp_path / "router.yaml", f"pod: [{steady.spec}]\n")
        async with configured(config, "--api-key-file", keys) as it:

            async def call():
                while True:
                    statuses.append((await it.post(chat(), **bearer("steady"))).status)

            def descriptors():
                return len(os.listdir(f"/proc/{it.process.pid}/fd"))  # noqa: PTH208

            at_first = descriptors()
            callers = [asyncio.create_task(call()) for _ in range(4)]
            for turn in range(100):
                written(tmp_path / "next", f"key-{turn}\nsteady\n").replace(keys)
                await it.reload(f"pod: [{steady.spec}, '{others[turn // 10 % 2].spec},drain={turn % 3 == 0}']\n")
            for caller in callers:
                assert caller.cancel()
            assert (set(statuses), len(statuses) > 100) == ({200}, True)
            await eventually(lambda: descriptors() < at_first + 15, "idle connections to be closed")


async def test_keys_tenants_and_tokens_change(tmp_path):
    keys, admin, engine = (written(tmp_path / name, f"old-{name}\n") for name in ("chat", "admin", "engine"))
    tenants = written(tmp_path / "tenants.yaml", "tenants:\n  chat: {key-file: chat}\n")
    async with rig(tenants_file=tenants, admin_token_file=admin, engine_api_key_file=engine) as it:
        for path in (keys, admin, engine):
            path.write_text(f"new-{path.name}\n")
        await it.server.reloader.reload()
        assert [(await it.post(chat(), **bearer(f"{age}-chat"))).status for age in ("old", "new")] == [401, 200]
        assert it.seen[0].headers["Authorization"] == "Bearer new-engine"
        assert (await it.server.fleet.call(next(iter(it.server.fleet.pods.values())), "POST", "/any", {})).status == 200
        assert it.seen[1].headers.getall("Authorization") == ["Bearer new-engine"]
        answers = [await it.session.get(f"{it.admin}/v1/pods", **bearer(f"{age}-admin")) for age in ("old", "new")]
        assert [answer.status for answer in answers] == [401, 200]

        tenants.write_text("tenants:\n  chat: {key-file: chat, models: [other]}\n")
        await it.server.reloader.reload()
        assert await it.refusal(chat(), **bearer("new-chat")) == (404, "model_not_found")
        tenants.write_text("tenants:\n  chat:\n")
        await it.server.reloader.reload()
        assert await it.refusal(chat()) == (401, "invalid_api_key")
        assert "restart" in it.server.reloader.problems()["--tenants-file"]


async def test_a_router_follows_its_indexer_to_a_new_token_and_authority(tmp_path):
    token, ca = written(tmp_path / "token", "old\n"), tmp_path / "ca.crt"
    ports = {name: Address.parse(free_address()) for name in ("http", "grpc")}

    def indexer(name):
        authority = Authority(tmp_path, name)
        cert, key = authority.issue("indexer")
        ca.write_bytes(authority.ca_file.read_bytes())
        settings = IndexerSettings(**ports, admin_token_file=token, tls_cert_file=cert, tls_key_file=key)
        return serve_indexer(settings, Reloader(settings))

    async def is_answered():
        return (await status_of(it))["indexer_problem"] is None

    first = indexer("old")
    async with rig(indexer=(ports["grpc"],), indexer_token_file=token, indexer_ca_file=ca) as it:
        async with first:
            await eventually(is_answered)
        token.write_text("new\n")
        async with indexer("new"):
            await it.server.reloader.reload()
            await eventually(is_answered)


async def test_the_picker_alone_asks_for_its_token_and_certificate(tmp_path):
    authority, address = Authority(tmp_path), free_address()
    (cert, key), token = authority.issue("any"), written(tmp_path / "token", "old\n")
    tls = {"tls_cert_file": cert, "tls_key_file": key, "ext_proc_client_ca_file": authority.ca_file}
    anonymous, known = (
        ClientTls(ca_file=authority.ca_file),
        ClientTls(ca_file=authority.ca_file, cert_file=cert, key_file=key),
    )

    async def code(client, offered):
        async with grpc.aio.secure_channel(address, client.grpc()) as channel:
            call = ExternalProcessorStub(channel).Process(iter(()), metadata=[("authorization", f"Bearer {offered}")])
            return (await call.code()).name

    async with rig(ext_proc=Address.parse(address), ext_proc_token_file=token, **tls) as it:
        token.write_text("new\n")
        await it.server.reloader.reload()
        codes = [await code(known, "new"), await code(known, "old"), await code(anonymous, "new")]
        assert codes == ["OK", "UNAUTHENTICATED", "UNAVAILABLE"]
        async with grpc.aio.secure_channel(address, known.grpc()) as channel:
            await HealthStub(channel).Check(HealthCheckRequest())
        assert (await it.session.get(f"https://{it.listen}/health", ssl=anonymous.http())).status == 200


@pytest.mark.parametrize("server", ["indexer", "worker", "sidecar"])
async def test_sighup_reloads_every_other_server(tmp_path, server):
    http, key = free_address(), written(tmp_path / "key", "old\n")
    flags = {
        "indexer": f"--http {http} --grpc {free_address()} --admin-token-file",
        "worker": f"--model demo --backend timed --listen {http} --api-key-file",
        "sidecar": f"--http {http} --engine http://{free_address()} --engine-events {free_endpoint()} "
        f"--events {free_endpoint()} --engine-api-key-file",
    }[server].split()
    with warmpod(server, *flags, key) as process:
        process.wait_for(health := f"http://{http}/{'health' if server == 'worker' else 'healthz'}")
        process.send(signal.SIGHUP)
        await eventually(lambda: f"reloaded {flags[-1]}" in process.output())
        process.wait_for(health)
