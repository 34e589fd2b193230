"""A large fleet in one indexer: memory, score latency under ingest, pauses, churn and a flood."""

import argparse
import http.client
import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import numpy as np
import zmq

from benchmarks.measure import cpu_seconds, percentile, print_table, resident_bytes
from tests.support.processes import free_address, free_endpoint, free_port, wait_until, warmpod
from warmpod_indexer.index import Index
from warmpod_indexer.scores import PodState, Scores

BLOCK_SIZE, SYSTEM_BLOCKS, TURN_BLOCKS, TURNS_PER_POD = 16, 250, 500, 40
POD_BLOCKS = SYSTEM_BLOCKS + TURNS_PER_POD * TURN_BLOCKS
INGESTED_BLOCKS_PER_SECOND = 1_000_000
MODEL = "model"

_rng = random.Random(0)
_SYSTEM, _TURN = (_rng.choices(range(128_000), k=BLOCK_SIZE * blocks) for blocks in (SYSTEM_BLOCKS, TURN_BLOCKS))
_TURN_TAIL = msgspec.msgpack.encode(_TURN[1:])[3:]


def _array(length, packed):
    return msgspec.Raw(b"\xdc" + length.to_bytes(2) + packed)


def _hashes(turn, before=b"", after=b""):
    """A turn's engine hashes as msgpack, each between two fixed strings. Quick enough to outrun the indexer."""
    hashes = np.arange(turn * TURN_BLOCKS, (turn + 1) * TURN_BLOCKS, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    rows = np.tile(np.frombuffer(before + b"\xcf" + bytes(8) + after, np.uint8), (TURN_BLOCKS, 1))
    rows[:, len(before) + 1 : len(before) + 9] = hashes.view(np.uint8).reshape(-1, 8)
    return rows.tobytes()


class Fleet:
    """Pods that all hold one system prompt, and a queue of turns each, which differ in their first token."""

    def __init__(self, pods):
        self.pods, self.turn = pods, 0
        self.seqs, self.held = [0] * pods, [deque() for _ in range(pods)]

    def fill(self):
        for pod in range(self.pods):
            store = ["BlockStored", list(range(1, SYSTEM_BLOCKS + 1)), None, _SYSTEM, BLOCK_SIZE, None, "GPU"]
            yield self._batch(pod, [store])
        yield from (self.next_turn() for _ in range(self.pods * TURNS_PER_POD))

    def next_turn(self):
        """Stores a turn. A full pod first removes its oldest, with one event for each block."""
        self.turn += 1
        pod, removals = self.turn % self.pods, b""
        self.held[pod].append(self.turn)
        if len(self.held[pod]) > TURNS_PER_POD:
            removals = _hashes(self.held[pod].popleft(), b"\x93\xacBlockRemoved\x91", b"\xa3GPU")
        tokens = _array(len(_TURN), msgspec.msgpack.encode(self.turn) + _TURN_TAIL)
        store = ["BlockStored", _array(TURN_BLOCKS, _hashes(self.turn)), SYSTEM_BLOCKS, tokens, BLOCK_SIZE, None, "GPU"]
        return self._batch(pod, _array(1 + TURN_BLOCKS * bool(removals), removals + msgspec.msgpack.encode(store)))

    def hit(self, turn, score):
        """What a turn should score on a pod, after the batch that the score names."""
        age = score.seq - ((turn - 1) // self.pods + 1)
        held = score.pod == f"pod:{turn % self.pods + 1}" and 0 <= age < TURNS_PER_POD
        return len(_SYSTEM) + len(_TURN) * held

    def _batch(self, pod, events):
        self.seqs[pod] += 1
        return pod, self.seqs[pod] - 1, msgspec.msgpack.encode([time.time(), events, 0])


class Served:
    """The fleet publishing to a real indexer process."""

    def __init__(self, fleet, process, publisher, connection):
        self.fleet, self.process, self.publisher, self.connection = fleet, process, publisher, connection

    def send(self, pod, seq, payload):
        self.publisher.send_multipart([f"kv@pod:{pod + 1}@{MODEL}".encode(), seq.to_bytes(8), payload])

    def score(self, tokens):
        """The answer's pods, and the seconds that it took."""
        body = msgspec.json.encode({"model": MODEL, "prompt": tokens})
        started = time.perf_counter()
        self.connection.request("POST", "/v1/score", body, {"Content-Type": "application/json"})
        answer = self.connection.getresponse().read()
        seconds = time.perf_counter() - started
        return msgspec.json.decode(answer, type=Scores).pods, seconds

    def catch_up(self):
        sent = sum(self.fleet.seqs)
        wait_until(lambda: sum(score.seq + 1 for score in self.score([0])[0]) == sent, "the batches sent")

    def fill(self):
        for number, batch in enumerate(self.fleet.fill(), 1):
            self.send(*batch)
            if number % 200 == 0:
                self.catch_up()
        self.catch_up()

    def latencies_under_ingest(self, seconds):
        """Scores a held turn every 10 ms. Also gives the blocks that were stored or removed in a second."""
        started, first, latencies = time.monotonic(), self.fleet.turn, []

        def publish():
            while (elapsed := time.monotonic() - started) < seconds:
                if (self.fleet.turn - first) * 2 * TURN_BLOCKS < elapsed * INGESTED_BLOCKS_PER_SECOND:
                    self.send(*self.fleet.next_turn())
                else:
                    time.sleep(0.001)

        with ThreadPoolExecutor(1) as threads:
            publishing = threads.submit(publish)
            while not publishing.done():
                turn = self.fleet.turn - self.fleet.pods * TURNS_PER_POD // 2
                scores, latency = self.score([*_SYSTEM, turn, *_TURN[1:], 0])
                if wrong := [score for score in scores if score.cached_tokens != self.fleet.hit(turn, score)]:
                    raise SystemExit(f"a wrong score: {wrong[0]}")
                latencies.append(latency)
                time.sleep(0.01)
            publishing.result()
        self.catch_up()
        return latencies, (self.fleet.turn - first) * 2 * TURN_BLOCKS / (time.monotonic() - started)

    def flood(self, seconds):
        """Publishes as fast as it can, and gives the blocks a second that this came to."""
        self.publisher.xpub_nodrop = False
        started, first = time.monotonic(), self.fleet.turn
        while time.monotonic() - started < seconds:
            self.send(*self.fleet.next_turn())
        return (self.fleet.turn - first) * 2 * TURN_BLOCKS / seconds


def serve(pods, seconds):
    port, events = free_port(), free_endpoint()
    with (
        warmpod("indexer", "--http", f"127.0.0.1:{port}", "--grpc", free_address(), "--events", events) as process,
        zmq.Context.instance().socket(zmq.XPUB) as publisher,
        closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection,
    ):
        process.wait_for(f"http://127.0.0.1:{port}/healthz")
        publisher.linger, publisher.rcvtimeo, publisher.sndtimeo = 0, 60_000, 60_000
        publisher.xpub_nodrop = True  # An indexer that falls behind shows as a lower rate, not as lost batches.
        publisher.connect(events)
        publisher.recv()  # The subscription.
        served = Served(Fleet(pods), process, publisher, connection)
        served.fill()
        memory, started = resident_bytes(process.pid), cpu_seconds(process.pid)
        latencies, rate = served.latencies_under_ingest(seconds)
        busy = (cpu_seconds(process.pid) - started) / seconds
        flood_rate = served.flood(seconds)
        peak = resident_bytes(process.pid, peak=True)
    return [
        f"{pods:,}",
        f"{pods * POD_BLOCKS:,}",
        f"{memory / 1e6:,.0f}",
        f"{rate / 1e6:.2f}M",
        *(f"{1e3 * percentile(latencies, share):.1f}" for share in (0.5, 0.99, 1)),
        f"{busy:.0%}",
        f"{flood_rate / 1e6:.1f}M",
        f"{peak / 1e6:,.0f}",
    ]


def churn(pods, times):
    """The index alone. Whatever one call costs, a score that arrives during it has to wait."""
    index, fleet, rows, empty = Index(), Fleet(pods), [], resident_bytes()
    caches = [index.add(f"pod:{pod}", 0, MODEL) for pod in range(pods)]
    for cache in caches:
        cache.state = PodState.EXACT

    def phase(name, calls):
        longest = 0.0
        for call, *arguments in calls:
            started = time.thread_time()
            call(*arguments)
            longest = max(longest, time.thread_time() - started)
        rows.append((name, f"{index.blocks:,}", f"{(resident_bytes() - empty) / 1e6:,.0f}", f"{1e3 * longest:.1f}"))

    def applying(batches):
        for pod, _, payload in batches:
            yield caches[pod].apply, payload
            yield (index.tidy,)

    def leaving():
        waiting = [True]
        yield from ((index.remove, cache.pod) for cache in caches)
        while waiting.pop():
            yield (lambda: waiting.append(index.tidy()),)

    phase("Filled", applying(fleet.fill()))
    phase("Churned once", applying(fleet.next_turn() for _ in range(pods * TURNS_PER_POD)))
    phase(f"Churned {times} times", applying(fleet.next_turn() for _ in range((times - 1) * pods * TURNS_PER_POD)))
    if index.blocks != pods * POD_BLOCKS or index.faults:
        raise SystemExit(f"the index has {index.blocks} blocks, and these faults: {index.faults}")
    phase("Every pod removed", leaving())
    print_table(f"The index alone, {pods:,} pods", ["After", "Blocks", "Memory, MB", "Longest call, CPU ms"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--seconds", type=float, default=10, help="of scoring, and of flooding, for each fleet")
    parser.add_argument("--churn", type=int, default=10, help="how many times the largest fleet's blocks are replaced")
    options = parser.parse_args()
    columns = ["Pods", "Blocks", "Process, MB", "Blocks/s", "p50, ms", "p99, ms", "Max, ms", "CPU"]
    rows = [serve(pods, options.seconds) for pods in options.pods]
    print_table("Scoring 12,001 tokens over HTTP during ingest", [*columns, "Flood, blocks/s", "Peak, MB"], rows)
    churn(max(options.pods), options.churn)


if __name__ == "__main__":
    main()
