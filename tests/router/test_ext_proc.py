"""The endpoint picker's protocol, with the test as the gateway."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.processes import free_address
from tests.support.scripted_pods import CHAT, DONE, EVENT, chat, eventually, rig, scripted_pods
from warmpod_indexer.pods import PodSpec
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.stubs import ext_proc_pb2 as pb
from warmpod_proto.stubs.ext_proc_pb2_grpc import ExternalProcessorStub
from warmpod_router.server import serve
from warmpod_router.settings import RouterSettings

DESTINATION = "x-gateway-destination-endpoint"
BODY = json.dumps(chat()).encode()


def headers(values, end=False):
    listed = [pb.HeaderValue(key=key, raw_value=value.encode()) for key, value in values.items()]
    return pb.HttpHeaders(headers=pb.HeaderMap(headers=listed), end_of_stream=end)


def set_by(mutation):
    assert all(option.append_action == option.OVERWRITE_OR_ADD for option in mutation.set_headers)
    return {option.header.key: option.header.raw_value.decode() for option in mutation.set_headers}


class Exchange:
    """One HTTP request, as a gateway tells of it."""

    def __init__(self, channel):
        self.call = ExternalProcessorStub(channel).Process()

    async def tell(self, metadata=None, **part):
        message = pb.ProcessingRequest(**part)
        for namespace, values in (metadata or {}).items():
            message.metadata_context.filter_metadata[namespace].update(values)
        await self.call.write(message)

    async def request(self, body=BODY, path=CHAT, subset=None, extra=None, trailers=False, **first):
        """Returns the destination, or the status of a refusal."""
        hint = None if subset is None else {"envoy.lb.subset_hint": {f"{DESTINATION}-subset": subset}}
        values = {":method": "GET" if body is None else "POST", ":path": path} | (extra or {})
        await self.tell(hint, request_headers=headers(values, end=body is None), **first)
        reading = asyncio.ensure_future(self.call.read())
        for start in range(0, len(body or b""), 100_000):
            end = start + 100_000 >= len(body) and not trailers
            with suppress(asyncio.InvalidStateError):  # A refusal ends the stream early.
                await self.tell(request_body=pb.HttpBody(body=body[start : start + 100_000], end_of_stream=end))
        if trailers:
            await self.tell(request_trailers=pb.HttpTrailers())
        self.reply = await reading
        if self.reply.HasField("immediate_response"):
            self.error = json.loads(self.reply.immediate_response.body)["error"]
            return self.reply.immediate_response.status.code
        self.headers = set_by(self.reply.request_headers.response.header_mutation)
        self.chunks = []
        while body is not None and not (self.chunks and self.chunks[-1].end_of_stream):
            reply = await self.call.read()
            if reply.HasField("request_trailers"):
                break
            self.chunks.append(reply.request_body.response.body_mutation.streamed_response)
        self.body = b"".join(chunk.body for chunk in self.chunks)
        return self.headers[DESTINATION]

    async def start_answer(self, metadata=None, kind="text/event-stream", status="200"):
        await self.tell(metadata, response_headers=headers({":status": status, "content-type": kind}))
        return set_by((await self.call.read()).response_headers.response.header_mutation)

    async def relay(self, data, end=False):
        await self.tell(response_body=pb.HttpBody(body=data, end_of_stream=end))
        chunk = (await self.call.read()).response_body.response.body_mutation.streamed_response
        assert (chunk.body, chunk.end_of_stream) == (data, end)


@asynccontextmanager
async def gateway(pods=3, **options):
    address = free_address()
    async with (
        rig(pods, ext_proc=Address.parse(address), **options) as it,
        grpc.aio.insecure_channel(address) as channel,
    ):
        it.channel, it.exchange = channel, lambda: Exchange(channel)
        yield it


@pytest.mark.parametrize("trailers", [False, True])
async def test_a_request_and_its_answer_pass_whole(trailers):
    body = json.dumps(chat("x" * 300_000, stream=True)).encode()
    usage = b'data: {"usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 8}}}\n\n'
    async with gateway() as it:
        exchange = it.exchange()
        pod = await exchange.request(body, extra={DESTINATION: it.pods[0].id, "x-request-id": "r1"}, trailers=trailers)
        assert pod in [pod.id for pod in it.pods]
        assert exchange.reply.dynamic_metadata["envoy.lb"][DESTINATION] == pod
        assert exchange.reply.request_headers.response.clear_route_cache
        assert exchange.body == body
        assert max(len(chunk.body) for chunk in exchange.chunks) < 2**16
        assert [chunk.end_of_stream for chunk in exchange.chunks][-2:] == [False, not trailers]
        assert await it.metric("router_pod_in_flight", pod=pod) == 1
        answer = await exchange.start_answer()
        assert answer == {"x-warmpod-pod": pod, "x-warmpod-cached-tokens": "0", "x-request-id": "r1"}
        await exchange.relay(EVENT)
        assert await it.metric("router_pod_queued_tokens") == 0
        await exchange.relay(usage + DONE, end=not trailers)
        if trailers:
            await exchange.tell(response_trailers=pb.HttpTrailers())
            assert (await exchange.call.read()).HasField("response_trailers")
        assert await it.metric("router_pod_in_flight") == 0
        assert await it.metric("router_requests_total", status="200") == 1
        assert await it.metric("router_prediction_error_tokens_total", pod=pod) == 8


async def test_a_subset_hint_confines_the_choice_and_the_fallbacks():
    async with gateway(4, policy="round-robin", ext_proc_fallbacks=2) as it:
        ids = [pod.id for pod in it.pods]
        for _ in range(4):
            assert sorted((await it.exchange().request(subset=ids[1:3])).split(",")) == sorted(ids[1:3])
        assert len(set((await it.exchange().request()).split(","))) == 3
        for subset in ([], [free_address()]):
            assert await it.exchange().request(subset=subset) == 503


async def test_load_follows_the_gateway_to_a_fallback():
    async with gateway(ext_proc_fallbacks=1) as it:
        exchange = it.exchange()
        chosen, fallback = (await exchange.request()).split(",")
        answer = await exchange.start_answer({"envoy.lb": {f"{DESTINATION}-served": fallback}})
        assert answer["x-warmpod-pod"] == fallback
        assert [await it.metric("router_pod_in_flight", pod=pod) for pod in (chosen, fallback)] == [0, 1]


@pytest.mark.parametrize("stage", ["headers", "request", "answer"])
@pytest.mark.parametrize("ending", ["cancel", "half-close", "disconnect"])
async def test_load_is_released_however_the_stream_ends(stage, ending):
    async with gateway() as it:
        exchange = it.exchange()
        if stage == "headers":
            await exchange.tell(request_headers=headers({":method": "POST", ":path": CHAT}))
        else:
            await exchange.request()
        if stage == "answer":
            await exchange.start_answer()
            await exchange.relay(EVENT)
        await it.reaches(1, "router_in_flight")
        if ending == "cancel":
            exchange.call.cancel()
        else:
            await (exchange.call.done_writing() if ending == "half-close" else it.channel.close())
        await it.comes_to_rest()
        assert await it.metric("router_requests_total", status="499") == 1


async def test_refusals_are_immediate_responses():
    async with gateway(max_in_flight=1, max_body_bytes=1000) as it:
        assert await it.exchange().request(b"{") == 400
        assert await it.exchange().request(json.dumps(chat(model="none")).encode()) == 404
        assert await it.exchange().request(BODY.ljust(1001)) == 413
        for path in ("/reset_prefix_cache", "/v1/completions/../load_lora_adapter", "/team/v1/load_lora_adapter"):
            assert await it.exchange().request(path=path) == 404
        for separator in ("#", ";", "%3F", "/..", "/"):
            assert await it.exchange().request(path=f"/reset_prefix_cache{separator}{CHAT}") == 404
        for path in ("/metrics", "/metrics/v1/models", "/team/metrics-x/v1/models"):
            assert await it.exchange().request(None, path) == 404
        first, second = it.exchange(), it.exchange()
        await first.request()
        assert await second.request() == 429
        assert set_by(second.reply.immediate_response.headers)["retry-after"] == "1"
        first.call.cancel()
        await asyncio.gather(*(pod.stop() for pod in it.pods))
        await it.reaches(0, "pod_healthy")
        assert await it.exchange().request() == 503


async def test_a_request_without_a_body_is_answered_at_once():
    async with gateway() as it:
        assert await it.exchange().request(None, "/v1/models") in [pod.id for pod in it.pods]


async def test_a_gateway_in_another_body_mode_is_told_so():
    async with gateway() as it:
        exchange = it.exchange()
        assert await exchange.request(protocol_config=pb.ProtocolConfiguration(request_body_mode=pb.BUFFERED)) == 500
        assert "FULL_DUPLEX_STREAMED" in exchange.error["message"]


async def test_keys_salts_and_ranks_work_as_in_the_proxy(tmp_path):
    (tmp_path / "keys").write_text("alice")
    async with gateway(
        [{"options": ",ranks=2", "owner": "vllm"}], api_key_file=tmp_path / "keys", salt_by_key=True
    ) as it:
        assert await it.exchange().request() == 401
        exchange = it.exchange()
        await exchange.request(extra={"authorization": "Bearer alice", "content-length": str(len(BODY))})
        assert json.loads(exchange.body).keys() == {"model", "messages", "cache_salt"}
        assert exchange.headers["content-length"] == str(len(exchange.body))
        assert exchange.headers["x-data-parallel-rank"] in ("0", "1")
        assert "authorization" in exchange.reply.request_headers.response.header_mutation.remove_headers


async def test_a_pod_with_a_host_name_is_given_by_its_address():
    async with scripted_pods({}) as ((pod,), _, _):
        named = PodSpec.parse(pod.spec.replace("127.0.0.1", "localhost"))
        async with gateway(0, pod=(named,)) as it:
            assert await it.exchange().request(subset=[pod.id]) == pod.id


async def test_health_is_served_under_the_names_that_gateways_ask_for():
    async with gateway() as it:
        await eventually(it.is_ready)
        health = health_pb2_grpc.HealthStub(it.channel)
        for name in ("", "liveness", "readiness", "envoy.service.ext_proc.v3.ExternalProcessor"):
            reply = await health.Check(health_pb2.HealthCheckRequest(service=name))
            assert reply.status == reply.SERVING


async def test_a_drain_waits_for_streams_but_not_for_a_health_watch():
    address, stop = Address.parse(free_address()), asyncio.Event()
    ports = {"listen": Address.parse(free_address()), "admin": Address.parse(free_address()), "ext_proc": address}

    async def run(settings):
        async with serve(settings):
            await stop.wait()

    async with scripted_pods({}) as ((pod,), _, _), grpc.aio.insecure_channel(str(address)) as channel:
        running = asyncio.create_task(run(RouterSettings(pod=(PodSpec.parse(pod.spec),), drain_timeout=600, **ports)))
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), wait_for_ready=True)
        while (await watch.read()).status != health_pb2.HealthCheckResponse.SERVING:
            pass
        exchange = Exchange(channel)
        await exchange.request()
        stop.set()
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
        await exchange.start_answer()
        assert not running.done()
        await exchange.relay(DONE, end=True)
        await running


async def test_a_gateway_that_leaves_while_it_gets_the_body_back_is_no_fault_of_the_router(caplog):
    body = json.dumps({"model": "demo", "input": "a" * 8 * 2**20}).encode()
    async with gateway(1) as it:
        for _ in range(10):
            exchange = it.exchange()
            await exchange.tell(request_headers=headers({":path": "/v1/embeddings"}))
            await exchange.tell(request_body=pb.HttpBody(body=body, end_of_stream=True))
            await exchange.call.read()
            exchange.call.cancel()
        await it.comes_to_rest()
        assert await it.metric("router_requests_total", status="499") == 10
    assert "ExecuteBatchError" not in caplog.text
