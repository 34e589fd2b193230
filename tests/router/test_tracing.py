"""Spans from a real router and a real indexer, as an OTLP collector receives them."""

import sys

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.central_indexer import CentralIndexer
from tests.support.processes import free_address
from tests.support.scripted_pods import chat, eventually, rig
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.http import listening
from warmpod_proto.runtime.tracing import TracingSettings, tracing

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


async def test_one_trace_runs_from_the_caller_through_router_and_indexer_to_the_pod(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    exports, spans = [], {}

    async def collect(request):
        exports.append(await request.read())
        for resource in ExportTraceServiceRequest.FromString(exports[-1]).resource_spans:
            service = next(
                item.value.string_value for item in resource.resource.attributes if item.key == "service.name"
            )
            spans.update({(service, span.name): span for scope in resource.scope_spans for span in scope.spans})
        return web.Response()

    collector, address = web.Application(), free_address()
    collector.router.add_post("/v1/traces", collect)
    request_span, score_span = (
        ("warmpod-router", "POST /v1/chat/completions"),
        ("warmpod-indexer", "warmpod.v1.Indexer/Score"),
    )
    async with listening(collector, Address.parse(address), "--listen"):
        with CentralIndexer("--otlp-endpoint", f"http://{address}") as indexer:
            remote = {"indexer": (Address.parse(indexer.wait().grpc),), "indexer_timeout": 30.0}
            async with rig(1, otlp_endpoint=f"http://{address}", **remote) as router:
                await router.reaches(1, "remote_replicas")
                body = chat("a private matter", cache_salt="a private salt")
                assert (await router.post(body, headers={"traceparent": f"00-{TRACE}-{CALLER}-01"})).status == 200
                await eventually(lambda: {request_span, score_span} <= spans.keys(), "the spans")

    assert {span.trace_id.hex() for span in spans.values()} == {TRACE}
    root = spans[request_span]
    assert root.parent_span_id.hex() == CALLER
    assert spans[score_span].parent_span_id in {span.span_id for span in spans.values()}
    assert router.seen[0].headers["traceparent"] == f"00-{TRACE}-{root.span_id.hex()}-01"
    assert {item.key: item.value.string_value for item in root.attributes}["warmpod.pod"] == router.pods[0].id
    assert b"private" not in b"".join(exports)


def test_without_the_extra_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with (
        pytest.raises(UsageError, match="otel extra"),
        tracing(TracingSettings(otlp_endpoint="http://127.0.0.1:1"), "x"),
    ):
        pass
