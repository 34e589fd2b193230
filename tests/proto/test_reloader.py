"""Files that change under a running server."""

import asyncio
import os
import ssl
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import grpc
import pytest
from aiohttp import web
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support.certificates import Authority
from tests.support.processes import free_address
from tests.support.scripted_pods import answer, eventually
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.http import listening
from warmpod_proto.runtime.port_security import PortSecurity
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.rpc import Health, channel_options, grpc_listening, new_server
from warmpod_proto.runtime.security import BearerTokens, ClientTls, SecuritySettings
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_proto.runtime.watched_files import read_bytes


def accepted(tokens, *offered):
    return [token for token in offered if tokens.match(f"Bearer {token}")]


async def test_a_symlink_swap_is_noticed_with_the_same_size_and_time(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "keys").write_text(name)
        os.utime(tmp_path / name / "keys", (0, 0))
    (tmp_path / "..data").symlink_to("old")
    (tmp_path / "keys").symlink_to("..data/keys")
    tokens = BearerTokens.followed(tmp_path / "keys", "--keys", reloader := Reloader(None))
    async with BackgroundTasks() as tasks:
        tasks.start(reloader.run())
        (tmp_path / "..next").symlink_to("new")
        (tmp_path / "..next").replace(tmp_path / "..data")
        await eventually(lambda: accepted(tokens, "old", "new") == ["new"], seconds=10)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), ("", "is empty"), ("alice\nb", "half-written"), ("é", "ASCII")]
)
async def test_a_broken_file_changes_nothing_and_holds_up_no_other(tmp_path, caplog, content, cause):
    keys, other, reloader = tmp_path / "keys", tmp_path / "other", Reloader(None)
    keys.write_text("alice\nbob\n")
    other.write_text("one\n")
    tokens, others = (BearerTokens.followed(path, f"--{path.name}", reloader) for path in (keys, other))
    keys.unlink() if content is None else keys.write_text(content)
    other.write_text("two\n")
    await reloader.reload()
    assert (accepted(tokens, "alice", "bob", "b"), accepted(others, "one", "two")) == (["alice", "bob"], ["two"])
    assert cause in reloader.problems()["--keys"]
    assert cause in caplog.text
    keys.write_text("alice")
    await reloader.reload()
    assert (accepted(tokens, "alice", "bob"), reloader.problems()) == (["alice"], {})


async def test_a_pipe_is_read_once():
    source, sink = os.pipe()
    os.write(sink, b"alice\n")
    os.close(sink)
    tokens = BearerTokens.followed(Path(f"/dev/fd/{source}"), "--keys", reloader := Reloader(None))
    await reloader.reload()
    os.close(source)
    assert (accepted(tokens, "alice"), reloader.problems()) == (["alice"], {})


async def test_http_and_grpc_get_a_new_certificate_and_new_authorities(tmp_path):
    old, new = Authority(tmp_path, "old"), Authority(tmp_path, "new")
    cert, key, ca = (tmp_path / name for name in ("tls.crt", "tls.key", "ca.crt"))

    def install(*files):
        for source, target in zip(files, (cert, key, ca), strict=False):
            target.write_bytes(source.read_bytes())

    async def reached(trusted, issuer):
        cert_file, key_file = issuer.issue("client")
        tls = ClientTls(ca_file=trusted.ca_file, cert_file=cert_file, key_file=key_file)
        async with (
            aiohttp.ClientSession() as session,
            grpc.aio.secure_channel(str(rpc), tls.grpc(), channel_options()) as channel,
        ):
            calls = session.get(f"https://{http}/", ssl=tls.http()), HealthStub(channel).Check(HealthCheckRequest())
            results = await asyncio.gather(*calls, return_exceptions=True)
        return [not isinstance(result, aiohttp.ClientError | ssl.SSLError | grpc.RpcError) for result in results]

    install(*old.issue("server"), old.ca_file)
    settings = SecuritySettings(tls_cert_file=cert, tls_key_file=key, tls_client_ca_file=ca)
    security = PortSecurity(settings, reloader := Reloader(settings))
    http, rpc = Address.parse(free_address()), Address.parse(free_address())
    Health([], lambda: True).add_to(server := new_server(1024))
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(listening(web.Server(answer), http, "--http", tls=security.http_tls()))
        await stack.enter_async_context(grpc_listening(server, rpc, "--grpc", security.grpc_tls()))
        identity = new.issue("server")
        install(identity[0])
        await reloader.reload()
        assert "not a matching" in reloader.problems()["--tls-cert-file"]
        assert await reached(old, old) == [True, True]
        install(*identity, new.ca_file)
        await reloader.reload()
        assert await reached(new, new) == [True, True]
        assert await reached(old, new) == await reached(new, old) == [False, False]


@pytest.mark.parametrize("broken", [0, 1])
async def test_a_broken_source_does_not_keep_a_shared_file_from_other_processes(tmp_path, broken):
    certificate, *authorities = paths = [tmp_path / name for name in ("certificate", "first", "second")]
    for path in paths:
        path.write_text("old\n")
    reloader = Reloader(None)
    for own in authorities:
        reloader.follow(own.name, lambda own=own: (read_bytes(certificate), read_bytes(own)), lambda _: None)
    certificate.write_text("new\n")
    authorities[broken].write_text("")
    await reloader.reload()
    assert list(reloader.problems()) == [authorities[broken].name]
    assert reloader.applied_files() == {certificate: b"new\n"} | dict.fromkeys(authorities, b"old\n")
