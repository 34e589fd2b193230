import gzip
import json
import socket

import pytest

from tests.support.central_indexer import CentralIndexer
from tests.support.processes import free_address, warmpod
from warmpod import Client, ClientError

TEXT = "The quick brown fox!"
IDS = list(TEXT.encode())


def hits(indexer, body):
    status, answer = indexer.call("POST", "/v1/score", body)
    assert status == 200, answer
    return {pod["pod"]: pod["cached_tokens"] for pod in answer["pods"]}


def test_the_answer_has_the_documented_shape_best_pod_first(indexer):
    same = {"rank": 0, "state": "exact", "seq": 0}
    assert indexer.call("POST", "/v1/score", {"model": "demo", "prompt": IDS}) == (
        200,
        {
            "prompt_tokens": 20,
            "pods": [
                {"pod": "b:1", "cached_tokens": 16, "tiers": {"gpu": 16}, **same},
                {"pod": "a:1", "cached_tokens": 8, "tiers": {"gpu": 8}, **same},
                {"pod": "c:1", "cached_tokens": 0, "tiers": {}, **same},
            ],
        },
    )


@pytest.mark.parametrize(
    "body",
    [
        {"model": "demo", "prompt": TEXT},
        {"model": "demo", "prompt": [TEXT]},
        {"model": "demo", "prompt": [IDS]},
        {"prompt": IDS, "pods": [], "cache_salt": None, "model": "demo"},
        {"model": "demo", "prompt": IDS, "max_tokens": 5, "stream": True},
        {"metadata": {"prompt": [1, 2, 3]}, "model": "demo", "prompt": IDS},
        {"user": '"prompt": [1, 2, 3]', "model": "demo", "prompt": TEXT},
        json.dumps({"model": "demo", "prompt": IDS}, indent=2),
    ],
)
def test_every_spelling_of_a_prompt_scores_alike(indexer, body):
    assert hits(indexer, body) == {"b:1": 16, "a:1": 8, "c:1": 0}


@pytest.mark.parametrize("prompt", [IDS, TEXT])
def test_adapters_salts_and_filters(indexer, prompt):
    assert hits(indexer, {"model": "sql", "prompt": prompt}) == {"a:1": 12}
    assert hits(indexer, {"model": "demo", "prompt": prompt, "cache_salt": "pepper"}) == {"b:1": 4, "a:1": 0, "c:1": 0}
    assert hits(indexer, {"model": "demo", "prompt": prompt, "pods": ["a:1", "gone:1"]}) == {"a:1": 8}
    assert hits(indexer, {"model": "nobody's", "prompt": prompt}) == {}


def test_a_request_that_skips_the_cache_scores_nothing(indexer):
    assert set(hits(indexer, {"model": "demo", "prompt": IDS, "prompt_logprobs": 1}).values()) == {0}


def test_text_with_no_tokenizer_is_refused_rather_than_scored_as_a_miss(indexer):
    status, answer = indexer.call("POST", "/v1/score", {"model": "opaque", "prompt": "Hello"})
    assert status == 422 and "--tokenizer" in answer["error"]["message"]
    assert hits(indexer, {"model": "opaque", "prompt": list(range(9))}) == {"x:1": 8}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "JSON"),
        (b'{"model": "demo", "prompt": [1, 2', 400, "JSON"),
        (b'{"model": "demo", "prompt": [1, 2]} x', 400, "JSON"),
        (b'{"model": "\xff", "prompt": [1, 2]}', 400, "UTF-8"),
        (b"[1]", 400, "object"),
        ({"prompt": IDS}, 400, "`model`"),
        ({"model": "", "prompt": IDS}, 400, "`model`"),
        ({"model": "demo"}, 400, "`prompt`"),
        ({"model": "demo", "prompt": []}, 400, "`prompt`"),
        ({"model": "demo", "prompt": [1, -2]}, 400, "`prompt`"),
        ({"model": "demo", "prompt": [1.5]}, 400, "`prompt`"),
        ({"model": "demo", "prompt": [2**64]}, 400, "`prompt`"),
        ({"model": "demo", "prompt": ["a", "b"]}, 400, "batch"),
        ({"model": "demo", "prompt": IDS, "pods": "a:1"}, 400, "`pods`"),
        ({"model": "demo", "prompt": IDS, "cache_salt": 5}, 400, "`cache_salt`"),
        ({"model": "demo", "prompt": [1] * 1001}, 400, "limit of 1,000"),
        ({"model": "demo", "prompt": "x" * 100_000}, 413, "100,000 bytes"),
    ],
)
def test_a_bad_request_is_told_why(indexer, body, status, words):
    got, answer = indexer.call("POST", "/v1/score", body)
    assert got == status and words in answer["error"]["message"]


def test_the_body_limit_holds_after_decompression(indexer):
    headers = {"Content-Encoding": "gzip"}
    assert indexer.call("POST", "/v1/score", gzip.compress(b" " * 200_000), headers)[0] == 413


def test_a_body_may_come_in_chunks_and_a_huge_one_is_refused_unread(indexer):
    body = json.dumps({"model": "sql", "prompt": IDS}).encode()
    assert hits(indexer, iter([body[:30], body[30:]])) == {"a:1": 12}
    assert indexer.call("POST", "/v1/score", iter([b" " * 60_000] * 2))[0] == 413
    assert indexer.call("POST", "/v1/score", b"{", {"Content-Length": str(2**40)})[0] == 413
    assert indexer.call("POST", "/v1/score", body, {"Content-Encoding": "gzip"})[0] == 400


def test_a_client_that_waits_for_leave_to_send_gets_it(indexer):
    host, port = indexer.http.split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.sendall(b"POST /v1/score HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 100")


def test_unknown_routes_answer_in_openai_shape(indexer):
    assert indexer.call("GET", "/v1/score")[0] == 405
    assert indexer.call("GET", "/nothing")[1]["error"]["type"] == "not_found_error"


def test_health_and_metrics(indexer):
    assert indexer.call("GET", "/healthz")[0] == indexer.call("GET", "/readyz")[0] == 200
    hits(indexer, {"model": "demo", "prompt": IDS})
    samples = dict(line.rsplit(" ", 1) for line in indexer.call("GET", "/metrics")[1].splitlines())
    assert float(samples["warmpod_index_blocks"]) == sum(pod.blocks for pod in indexer.client.pods()) > 0
    assert float(samples["warmpod_http_score_seconds_count"]) > 0


@pytest.mark.parametrize("flag", ["--http", "--grpc"])
def test_a_taken_port_is_one_line(indexer, flag):
    taken = indexer.http if flag == "--http" else indexer.grpc
    ports = {"--http": free_address(), "--grpc": free_address(), flag: taken}
    with warmpod("indexer", *(word for pair in ports.items() for word in pair), "--log-level", "error") as second:
        assert second.wait() == 2
        assert second.output() == (
            f"warmpod: cannot listen on {taken}: address already in use. Choose another address with {flag}.\n"
        )


@pytest.mark.parametrize("prompt", [[1], "text"])
def test_a_list_of_too_many_pods_is_refused(prompt):
    with CentralIndexer() as indexer:
        for client in (indexer.wait().client, Client(indexer.grpc)):
            with client, pytest.raises(ClientError, match="at most 65,536 pods"):
                client.score("m", prompt, pods=["a"] * 65_537)


@pytest.mark.parametrize("prompt", ["The quick brown fox!", list(b"The quick brown fox!")])
def test_a_limit_is_a_whole_number_of_pods(indexer, prompt):
    for limit, count in ((1, 1), (0, 3), (None, 3), (10**30, 3)):
        _, answer = indexer.call("POST", "/v1/score", {"model": "demo", "prompt": prompt, "limit": limit})
        assert [pod["pod"] for pod in answer["pods"]] == ["b:1", "a:1", "c:1"][:count]
    for limit in (-1, 1.5, "2", True):
        status, answer = indexer.call("POST", "/v1/score", {"model": "demo", "prompt": prompt, "limit": limit})
        assert (status, answer["error"]["param"]) == (400, "limit")
