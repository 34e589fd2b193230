"""The admin token, TLS and mTLS, on both ports."""

import http.client

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client import CollectorRegistry

from tests.support.central_indexer import CentralIndexer
from tests.support.certificates import Authority
from tests.support.scripted_pods import eventually
from warmpod import AsyncClient, Client, ClientError, ClientTls
from warmpod_indexer.client.remote import RemoteScorer
from warmpod_indexer.settings import RemoteSettings
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.port_security import PortSecurity
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.security import SecuritySettings, read_secrets


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("doors")


@pytest.fixture(scope="module")
def authority(folder):
    return Authority(folder)


@pytest.fixture(scope="module")
def tls(authority):
    cert_file, key_file = authority.issue("client")
    return ClientTls(ca_file=authority.ca_file, cert_file=cert_file, key_file=key_file)


@pytest.fixture(scope="module")
def guarded(folder, authority, tls):
    (folder / "tokens").write_text("new\nold\n")
    cert_file, key_file = authority.issue("server")
    flags = ["--admin-token-file", folder / "tokens", "--tls-cert-file", cert_file, "--tls-key-file", key_file]
    with CentralIndexer(*flags, "--tls-client-ca-file", authority.ca_file, token="new", tls=tls) as indexer:
        yield indexer.wait()


@pytest.fixture(params=["grpc", "url"])
def address(request, guarded):
    return getattr(guarded, request.param)


def status_of(address, **options):
    try:
        with Client(address, **options) as client:
            client.score("demo", [1])
    except ClientError as error:
        return error.status
    return 200


def test_every_line_of_the_token_file_opens_the_door_and_nothing_else(address, tls):
    statuses = {token: status_of(address, token=token, tls=tls) for token in ("new", "old", "ne", "NEW", None)}
    assert statuses == {"new": 200, "old": 200, "ne": 401, "NEW": 401, None: 401}


async def test_the_async_client_gets_in(address, tls):
    async with AsyncClient(address, token="new", tls=tls) as client:
        assert await client.pods() == []


def test_a_token_does_not_stand_in_for_a_certificate(address, folder, authority):
    assert status_of(address, token="new", tls=ClientTls(ca_file=authority.ca_file)) in (403, 503)
    cert_file, key_file = Authority(folder, "stranger").issue("client")
    forged = ClientTls(ca_file=authority.ca_file, cert_file=cert_file, key_file=key_file)
    assert status_of(address, token="new", tls=forged) == 503


def test_a_client_refuses_a_server_that_it_does_not_trust(address, folder, tls):
    wary = ClientTls(ca_file=Authority(folder, "other").ca_file, cert_file=tls.cert_file, key_file=tls.key_file)
    assert status_of(address, token="new", tls=wary) == 503


def test_probes_need_neither_token_nor_certificate_and_reach_nothing_else(guarded, authority):
    def get(path):
        connection = http.client.HTTPSConnection(guarded.http, context=ClientTls(ca_file=authority.ca_file).http())
        try:
            connection.request("GET", path)
            return connection.getresponse().status
        finally:
            connection.close()

    assert [get(path) for path in ("/healthz", "/readyz")] == [200, 200]
    assert {get(path) for path in ("/metrics", "/v1/pods", "/healthz/../metrics", "//healthz")} == {403}


def test_over_grpc_only_health_needs_no_token(guarded, tls):
    with grpc.secure_channel(guarded.grpc, tls.grpc(), [("grpc.enable_http_proxy", 0)]) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError) as refusal:
            ProtoReflectionDescriptorDatabase(channel).get_services()
    assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED


async def test_a_router_reaches_a_guarded_indexer_by_name(guarded, folder, tls):
    settings = RemoteSettings(
        indexer=(Address("localhost", Address.parse(guarded.grpc).port),),
        indexer_token_file=folder / "tokens",
        indexer_ca_file=tls.ca_file,
        indexer_cert_file=tls.cert_file,
        indexer_key_file=tls.key_file,
    )
    async with RemoteScorer(settings, CollectorRegistry()) as scorer:
        await eventually(scorer.ready)
        assert await scorer.list_pods() == []


def test_a_key_that_does_not_fit_its_certificate_is_named(authority):
    settings = SecuritySettings(tls_cert_file=authority.issue("one")[0], tls_key_file=authority.issue("two")[1])
    with pytest.raises(UsageError, match="not a matching"):
        PortSecurity(settings, Reloader(settings))


@pytest.mark.parametrize(("content", "words"), [(None, "No such file"), (" \n", "is empty"), ("sécret", "ASCII")])
def test_a_token_file_that_would_leave_the_door_open_or_shut_is_refused(tmp_path, content, words):
    if content is not None:
        (tmp_path / "token").write_text(content)
    with pytest.raises(UsageError, match=words):
        read_secrets(tmp_path / "token", "--admin-token-file")
