import json
import struct

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from warmpod_proto.stubs import warmpod_pb2 as pb
from warmpod_proto.stubs.llm_d_pb2 import GetPodScoresRequest
from warmpod_proto.stubs.llm_d_pb2_grpc import IndexerServiceStub
from warmpod_proto.stubs.warmpod_pb2_grpc import IndexerStub

TEXT = "The quick brown fox!"
IDS = pb.TokenIds(ids=TEXT.encode())


@pytest.fixture
def channel(indexer):
    with grpc.insecure_channel(indexer.grpc, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


@pytest.mark.parametrize(
    "prompt",
    [
        pb.Prompt(model="demo", token_ids=IDS),
        pb.Prompt(model="demo", packed_token_ids=struct.pack("<20Q", *TEXT.encode())),
        pb.Prompt(model="demo", text=TEXT),
        pb.Prompt(body=json.dumps({"model": "demo", "prompt": TEXT})),
        pb.Prompt(model="demo", body=json.dumps({"model": "overridden", "prompt": TEXT})),
    ],
)
def test_every_kind_of_content_scores_alike(channel, prompt):
    same = {"state": pb.POD_STATE_EXACT, "seq": 0}
    assert IndexerStub(channel).Score(pb.ScoreRequest(prompt=prompt, pods=["b:1", "c:1"])) == pb.ScoreResponse(
        prompt_tokens=20,
        pods=[pb.PodScore(pod="b:1", cached_tokens=16, tiers={"gpu": 16}, **same), pb.PodScore(pod="c:1", **same)],
    )


def test_a_picture_ends_a_hit_on_plain_text(channel):
    prompt = pb.Prompt(model="demo", token_ids=IDS, media=[pb.MediaSpan(identifier="cat", offset=13, length=2)])
    assert IndexerStub(channel).Score(pb.ScoreRequest(prompt=prompt)).pods[0].cached_tokens == 12


@pytest.mark.parametrize(
    ("prompt", "code", "words"),
    [
        (pb.Prompt(token_ids=IDS), "INVALID_ARGUMENT", "`model`"),
        (pb.Prompt(model="demo"), "INVALID_ARGUMENT", "no content"),
        (pb.Prompt(model="demo", packed_token_ids=b"123"), "INVALID_ARGUMENT", "8 bytes"),
        (pb.Prompt(model="demo", packed_token_ids=bytes(8008)), "INVALID_ARGUMENT", "limit of 1,000"),
        (pb.Prompt(model="demo", body="{"), "INVALID_ARGUMENT", "JSON"),
        (pb.Prompt(model="demo", token_ids=IDS, media=[pb.MediaSpan(offset=21)]), "INVALID_ARGUMENT", "within"),
        (pb.Prompt(model="opaque", text="Hello"), "FAILED_PRECONDITION", "--tokenizer"),
        (pb.Prompt(model="demo", text="x" * 100_001), "RESOURCE_EXHAUSTED", "100000"),
    ],
)
def test_a_bad_request_is_told_why(channel, prompt, code, words):
    with pytest.raises(grpc.RpcError) as refusal:
        IndexerStub(channel).Score(pb.ScoreRequest(prompt=prompt))
    assert refusal.value.code().name == code and words in refusal.value.details()


def test_llm_d_clients_get_the_bytes_that_they_expect(channel):
    """Written out by hand from llm-d's field numbers, so that our own .proto file is under test too."""
    request = b"\x0a\x14" + TEXT.encode() + b"\x12\x04demo" + b"\x1a\x03b:1"
    answer = channel.unary_unary("/indexer.v1.IndexerService/GetPodScores")(request)
    # Five blocks: llm-d's score has no rule for the last token.
    assert answer == b"\x0a\x0e" + b"\x0a\x03b:1" + b"\x11" + struct.pack("<d", 5.0)


@pytest.mark.parametrize(
    ("model", "expected"),
    [("demo", {"b:1": 5.0, "a:1": 2.0}), ("sql", {"a:1": 3.0}), ("cold", {"c:1": 1.6}), ("nobody's", {})],
)
def test_llm_d_scores_are_weighted_blocks_and_leave_out_misses(channel, model, expected):
    answer = IndexerServiceStub(channel).GetPodScores(GetPodScoresRequest(prompt=TEXT, model_name=model))
    assert {score.pod: score.score for score in answer.scores} == expected


def test_health_answers_the_names_that_probes_use(channel):
    health = HealthStub(channel)
    for name in ("", "liveness", "readiness", "warmpod.v1.Indexer", "indexer.v1.IndexerService"):
        assert health.Check(HealthCheckRequest(service=name)).status == HealthCheckResponse.SERVING
    assert next(health.Watch(HealthCheckRequest(service="other"))).status == HealthCheckResponse.SERVICE_UNKNOWN
    with pytest.raises(grpc.RpcError) as refusal:
        health.Check(HealthCheckRequest(service="other"))
    assert refusal.value.code() is grpc.StatusCode.NOT_FOUND


def test_reflection_describes_every_service(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = DescriptorPool(database)
    methods = {name: set(pool.FindServiceByName(name).methods_by_name) for name in database.get_services()}
    assert methods["warmpod.v1.Indexer"] == {"Score", "ListPods", "Report"}
    assert methods["indexer.v1.IndexerService"] == {"GetPodScores"}
    assert "Check" in methods["grpc.health.v1.Health"]
