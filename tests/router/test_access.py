"""Who gets in, what they can reach, and the limits on what they send."""

import asyncio
import gzip
import json

import aiohttp
import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support.certificates import Authority
from tests.support.processes import free_address
from tests.support.scripted_pods import CHAT, after, chat, eventually, rig
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.security import ClientTls


def bearer(key):
    return {"headers": {"Authorization": f"Bearer {key}"}}


@pytest.fixture
def secret(tmp_path):
    def write(*lines):
        path = tmp_path / lines[0]
        path.write_text("\n".join(lines) + "\n")
        return path

    return write


async def exchange(it, request):
    """Sends bytes that no HTTP client would leave alone, and returns the status."""
    reader, writer = await asyncio.open_connection(it.listen.host, it.listen.port)
    writer.write(request)
    status_line = await reader.readline()
    writer.close()
    return int(status_line.split()[1])


def post(target, body=b'{"model": "demo", "prompt": "a"}', method="POST"):
    return b"%b %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (method.encode(), target, len(body), body)


async def test_keys_are_checked_and_go_no_further(secret):
    async with rig(api_key_file=secret("alice", "bob")) as it:
        for headers in ({}, {"Authorization": "Bearer alic"}, {"Authorization": "alice"}, {"X-Api-Key": "é"}):
            assert await it.refusal(chat(), headers=headers) == (401, "invalid_api_key")
        async with it.session.get(f"{it.url}/v1/models") as response:
            assert response.status == 401
        assert it.seen == []
        assert (await it.post(chat(), **bearer("bob"))).status == 200
        assert (await it.post(chat(), "/v1/messages", headers={"X-Api-Key": "alice"})).status == 200
        assert not any(name in seen.headers for seen in it.seen for name in ("Authorization", "X-Api-Key"))


async def test_the_engines_key_is_lent_only_to_checked_callers(secret):
    async with rig(api_key_file=secret("alice"), engine_api_key_file=secret("engine")) as it:
        await it.post(chat(), **bearer("alice"))
        assert it.seen[0].headers.getall("Authorization") == ["Bearer engine"]
    async with rig(engine_api_key_file=secret("engine")) as it:
        await it.post(chat())
        assert "Authorization" not in it.seen[0].headers


async def test_the_admin_token_and_api_keys_open_different_doors(secret):
    async with rig(api_key_file=secret("alice"), admin_token_file=secret("admin")) as it:
        assert (await it.post(chat(), **bearer("admin"))).status == 401
        for key, expected in (("alice", 401), ("admin", 200)):
            async with it.session.post(f"{it.admin}/v1/explain", json=chat(), **bearer(key)) as response:
                assert response.status == expected


@pytest.mark.parametrize("checked_here", [True, False])
async def test_tenants_cannot_see_each_others_cache(secret, checked_here):
    async with rig(
        [{"owner": "warmpod"}], salt_by_key=True, api_key_file=secret("alice", "bob") if checked_here else None
    ) as it:

        async def send(key, **fields):
            response = await it.post(chat("A long and private prompt. " * 50, **fields), **bearer(key))
            return it.seen[-1].json()["cache_salt"], int(response.headers["x-warmpod-cached-tokens"]) > 0

        salt, hit = await send("alice")
        assert not hit
        assert "alice" not in salt
        assert await send("alice") == (salt, True)
        others = [await send("bob"), await send("bob", cache_salt=salt), await send("alice", cache_salt="project")]
        assert [hit for _, hit in others] == [False] * 3
        assert len({salt, *dict(others)}) == 4
        await it.post({"model": "demo", "input": "a"}, "/v1/embeddings", **bearer("alice"))
        assert it.seen[-1].json()["cache_salt"] == salt
        assert (await it.post(chat())).status == 401


ADMIN_SPELLINGS = [
    b"/reset_prefix_cache",
    b"/v1/load_lora_adapter",
    b"/v1/unload_lora_adapter",
    b"/v1/load%5Flora_adapter",
    b"/V1/LOAD_LORA_ADAPTER",
    b"//v1/load_lora_adapter",
    b"/v1/load_lora_adapter/",
    b"/v1/completions/../load_lora_adapter",
    b"/v1/completions/%2e%2e/load_lora_adapter",
    b"/v1/completions/..%2fload_lora_adapter",
    b"/v1/completions;/../../sleep",
    b"/v1/completions%00/sleep",
    b"/v1/completions%0a",
    b"/v1/completions%3f/../../sleep",
    b"/v1\\load_lora_adapter",
    b"/v1/models/../load_lora_adapter",
    b"/sleep?/v1/completions",
    b"/v1/completions/render",
    b"/tokenize/../sleep",
    b"/v1/responses/../load_lora_adapter",
    b"/v1/responses/%2e%2e%2fload_lora_adapter",
    b"/v1/responses/a/b",
    b"/server_info",
    b"/collective_rpc",
    b"/flush_cache",
    b"/metrics",
    b"/v1/explain",
    b"/",
]


async def test_no_spelling_reaches_an_admin_route():
    async with rig(1) as it:
        for target in (*ADMIN_SPELLINGS, f"http://{it.pods[0].id}/sleep".encode()):
            for method in ("POST", "GET"):
                assert await exchange(it, post(target, method=method)) == 404, (method, target)
        assert await exchange(it, post(b"/v1/completions", method="DELETE")) == 405
        assert it.seen == []


async def test_pods_see_only_the_listed_spelling_of_a_route():
    async with rig(1) as it:
        for target in (b"/v1/%63ompletions", f"http://{it.listen}/v1/completions".encode(), b"/v1/completions#/../x"):
            assert await exchange(it, post(target)) == 200
        assert [seen.path for seen in it.seen] == ["/v1/completions"] * 3


@pytest.mark.parametrize(
    "header", [b"X-Name: caf\xe9", b"X-Request-Id: \xff", b"X-Data-Parallel-Rank: \xb2", b"X-Empty:"]
)
async def test_odd_headers_cost_no_request(header):
    async with rig(1) as it:
        assert await exchange(it, post(b"/v1/completions?a=%zz").replace(b"Host: x", b"Host: x\r\n" + header)) == 200


async def test_a_body_over_the_limit_is_refused_however_it_is_sent():
    async def endless():
        while True:
            yield b" " * 1000
            await asyncio.sleep(0)

    fitting = json.dumps(chat()).encode().ljust(2000)
    async with rig(max_body_bytes=2000) as it:
        assert (await it.post(fitting)).status == 200
        assert await it.refusal(fitting + b" ") == (413, "body_too_large")
        announced = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n"
        assert await exchange(it, announced) == 413
        packed = gzip.compress(b" " * 1_000_000)
        assert await it.refusal(packed, headers={"Content-Encoding": "gzip"}) == (413, "body_too_large")
        async with it.session.post(it.url + CHAT, data=endless()) as response:
            assert response.status == 413
        assert len(it.seen) == 1


async def test_long_prompts_and_deep_json_are_refused():
    async with rig(max_prompt_tokens=100, max_json_depth=8) as it:
        assert await it.refusal(chat("a" * 101)) == (400, "context_length_exceeded")
        assert (await it.refusal({"model": "demo", "prompt": [1] * 101}, "/v1/completions"))[0] == 400
        for depth in (9, 100_000):
            deep = b'{"model": "demo", "messages": [{}], "x": %b}' % (b"[" * depth + b"]" * depth)
            for path in (CHAT, "/v1/embeddings"):
                assert await it.refusal(deep, path) == (400, "json_too_deep")
        assert it.seen == []


async def test_a_client_that_stops_sending_is_timed_out():
    async with rig(client_timeout=0.2) as it:
        assert await exchange(it, post(b"/v1/completions")[:-1]) == 408


async def test_one_request_too_many_gets_429_at_once():
    gate = asyncio.Event()
    async with rig(max_in_flight=3) as it:
        it.script += [after(gate)] * 3
        posts = [asyncio.create_task(it.post(chat())) for _ in range(3)]
        await eventually(lambda: len(it.seen) == 3)
        refused = await it.post(chat())
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        gate.set()
        assert [response.status for response in await asyncio.gather(*posts)] == [200] * 3
        assert (await it.post(chat())).status == 200


async def test_an_unusable_key_file_stops_the_start(tmp_path):
    with pytest.raises(UsageError, match="cannot read --api-key-file"):
        async with rig(api_key_file=tmp_path / "missing"):
            pass


async def test_mutual_tls_guards_the_inference_port_and_the_picker(tmp_path):
    authority, picker = Authority(tmp_path), Address.parse(free_address())
    cert_file, key_file = authority.issue("server")
    known = ClientTls(
        ca_file=authority.ca_file, **dict(zip(("cert_file", "key_file"), authority.issue("client"), strict=True))
    )
    stranger = ClientTls(ca_file=authority.ca_file)

    async def picker_health(tls):
        async with grpc.aio.secure_channel(str(picker), tls.grpc()) as channel:
            return await HealthStub(channel).Check(HealthCheckRequest(service="liveness"))

    tls = {"tls_cert_file": cert_file, "tls_key_file": key_file, "tls_client_ca_file": authority.ca_file}
    async with rig(ext_proc=picker, **tls) as it:
        with pytest.raises(aiohttp.ClientError):
            await it.post(chat())
        it.url = f"https://{it.listen}"
        with pytest.raises(aiohttp.ClientError):
            await it.post(chat(), ssl=stranger.http())
        assert (await it.post(chat(), ssl=known.http())).status == 200
        assert len(it.seen) == 1
        with pytest.raises(grpc.RpcError):
            await picker_health(stranger)
        assert (await picker_health(known)).status == HealthCheckResponse.SERVING
