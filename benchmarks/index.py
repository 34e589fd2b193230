"""warmpod's indexer beside Dynamo's: the same events over ZMQ, then the same queries over HTTP."""

import argparse
import http.client
import json
import statistics
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import zmq

from benchmarks import index_workload
from benchmarks.index_workload import BLOCK_SIZE, END_MARK
from benchmarks.measure import PEERS, cpu_seconds, enter_own_network, print_table, resident_bytes
from tests.support.processes import Process, free_address, free_endpoint, free_port, wait_until, warmpod

# Both indexers keep up with this, so neither's memory is that of a queue.
SECONDS_PER_BATCH = 0.002
QUERY_PASSES = 5


class Warmpod:
    route, health = "/v1/score", "/healthz"

    def start(self, port, publishers):
        events = free_endpoint()
        for publisher in publishers:
            publisher.connect(events)
        return warmpod("indexer", "--http", f"127.0.0.1:{port}", "--grpc", free_address(), "--events", events)

    def topic(self, pod):
        return f"kv@pod:{pod + 1}@default".encode()

    def body(self, tokens):
        return {"model": "default", "prompt": tokens}

    def hits(self, answer):
        return {int(score["pod"].removeprefix("pod:")) - 1: score["cached_tokens"] for score in answer["pods"]}

    def expected(self, held, length):
        return min(held, (length - 1) // BLOCK_SIZE * BLOCK_SIZE)


class Dynamo:
    route, health = "/query", "/health"

    def start(self, port, publishers):
        ports = [publisher.bind_to_random_port("tcp://127.0.0.1") for publisher in publishers]
        workers = ",".join(f"{pod}=tcp://127.0.0.1:{events}" for pod, events in enumerate(ports))
        flags = ["--port", port, "--block-size", BLOCK_SIZE, "--threads", 4, "--workers", workers]
        return Process(PEERS / "python", "-m", "dynamo.indexer", *flags)

    def topic(self, pod):
        return b""

    def body(self, tokens):
        return {"model_name": "default", "token_ids": tokens}

    def hits(self, answer):
        return {int(pod): ranks["0"] for pod, ranks in answer["scores"].items()}

    def expected(self, held, length):
        return held


class Figures(NamedTuple):
    blocks_per_cpu_second: float
    bytes_per_block: float
    query_microseconds: float


def measure(indexer, workload, pods):
    with ExitStack() as stack:
        publishers = [stack.enter_context(zmq.Context.instance().socket(zmq.XPUB)) for _ in range(pods)]
        for publisher in publishers:
            publisher.linger, publisher.sndhwm, publisher.rcvtimeo = 0, 0, 60_000
        port = free_port()
        process = stack.enter_context(indexer.start(port, publishers))
        process.wait_for(f"http://127.0.0.1:{port}{indexer.health}")
        for publisher in publishers:
            publisher.recv()  # The subscription.
        connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)))

        def ask(body):
            connection.request("POST", indexer.route, body, {"Content-Type": "application/json"})
            return indexer.hits(json.loads(connection.getresponse().read()))

        def encode(tokens):
            return json.dumps(indexer.body(tokens), separators=(",", ":")).encode()

        time.sleep(1)  # Lets start-up end, so that it is not counted.
        memory, started, seqs = resident_bytes(process.pid), cpu_seconds(process.pid), [0] * pods
        for pod, payload in workload.batches:
            publishers[pod].send_multipart([indexer.topic(pod), seqs[pod].to_bytes(8), payload])
            seqs[pod] += 1
            time.sleep(SECONDS_PER_BATCH)
        wait_until(lambda: sum(ask(encode([*END_MARK, 0])).values()) == pods * BLOCK_SIZE, "the last batches")
        ingest = cpu_seconds(process.pid) - started
        memory = resident_bytes(process.pid) - memory

        bodies = [encode(query.tokens) for query in workload.queries] * QUERY_PASSES
        started = cpu_seconds(process.pid)
        answers = list(map(ask, bodies))
        querying = cpu_seconds(process.pid) - started
    for query, hits in zip(workload.queries * QUERY_PASSES, answers, strict=True):
        right = [indexer.expected(held, len(query.tokens)) for held in query.held]
        if (given := [hits.get(pod, 0) for pod in range(pods)]) != right:
            raise SystemExit(f"{type(indexer).__name__} answered {given}, not {right}")
    blocks, resident = workload.stored + workload.removed, workload.stored - workload.removed
    return Figures(blocks / ingest, memory / resident, 1e6 * querying / len(bodies))


def compare(requests, pods, rounds):
    workload = index_workload.build(requests, pods)
    runs = [[measure(indexer, workload, pods) for indexer in (Warmpod(), Dynamo())] for _ in range(rounds)]
    measures = [
        ("Ingest, blocks per CPU-second", "3 or more", lambda ratio: ratio >= 3),
        ("Memory, bytes per resident block", "0.4 or less", lambda ratio: ratio <= 0.4),
        ("Score, CPU microseconds", "0.6 or less", lambda ratio: ratio <= 0.6),
    ]
    rows = []
    for number, (name, target, is_met) in enumerate(measures):
        ours, theirs = (statistics.median(run[side][number] for run in runs) for side in (0, 1))
        verdict = "met" if is_met(ours / theirs) else "MISSED"
        rows.append((name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}", f"{target}: {verdict}"))
    tokens = statistics.mean(len(query.tokens) for query in workload.queries)
    title = f"{pods} pods: {workload.stored:,} stores, {workload.removed:,} removals, queries of {tokens:,.0f} tokens"
    print_table(title, ["Measure", "warmpod", "Dynamo", "Ratio", "Target"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="a Mooncake trace; seeded conversations by default")
    parser.add_argument("--pods", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--rounds", type=int, default=3, help="the median counts")
    options = parser.parse_args()
    enter_own_network()  # Dynamo's indexer has no flag for its host.
    requests = index_workload.read_trace(options.trace)
    for pods in options.pods:
        compare(requests, pods, options.rounds)
    print("Every answer of both indexers was right.")


if __name__ == "__main__":
    main()
