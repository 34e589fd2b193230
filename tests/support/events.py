"""An engine's two ZMQ sockets, which fail on demand, and event intake inside the test's own event loop."""

import asyncio
import time
from array import array
from collections import deque
from contextlib import asynccontextmanager

import zmq
import zmq.asyncio
from prometheus_client import CollectorRegistry

from tests.support.processes import free_endpoint
from warmpod_indexer.index import Index
from warmpod_indexer.pods import PodSpec
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.streams.settings import StreamSettings
from warmpod_indexer.streams.streams import Streams
from warmpod_proto.kv.events import encode_batch
from warmpod_proto.runtime.addresses import Endpoint
from warmpod_worker.engine.block_manager import BlockManager
from warmpod_worker.engine.sequence import Sequence

POD, MODEL, BLOCK = "127.0.0.1:1", "m", 4
_END = b"\xff" * 8


def tokens(number, blocks=3):
    """A prompt that shares nothing with that of another number, and ends just after a block."""
    return [number, *range(blocks * BLOCK)]


def serve(cache, prompt, salt=None, adapter=None):
    """Runs one prompt through a block manager, and returns its hit."""
    sequence = Sequence(array("Q", prompt), 1, adapter, salt)
    assert cache.admit(sequence)
    hit = sequence.computed
    cache.seal(sequence, len(prompt))
    cache.release(sequence)
    return hit


async def until(condition, seconds=30.0):
    async with asyncio.timeout(seconds):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


class ScriptedEngine:
    """Binds, or connects `to` an indexer. `log` is its replay buffer's length, or 0 for no replay socket."""

    def __init__(self, *, to=None, log=0, topic=f"kv@{POD}@{MODEL}", old_layout=False, blocks=64, ports=None, rank=0):
        self.events, self.replay = ports or (free_endpoint(), free_endpoint())
        self.topic, self.rank = topic.encode(), rank
        self.replies_at_most = None
        """Replies after this many are lost, and the end marker with them."""
        self._to, self._log_length, self._old_layout, self._blocks = to, log, old_layout, blocks
        self.start()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.stop()

    def start(self):
        self.forget()
        self._context = zmq.asyncio.Context()
        self.socket = self._context.socket(zmq.XPUB)
        self.socket.xpub_verbose, self.socket.sndhwm, self.socket.ipv6 = True, 0, "[" in (self._to or self.events)
        self.socket.connect(self._to) if self._to else self.socket.bind(self.events)
        self._replaying = None
        if self._log_length:
            router = self._context.socket(zmq.ROUTER)
            router.bind(self.replay)
            self._replaying = asyncio.create_task(self._serve_replay(router))

    def forget(self):
        """Starts afresh, and keeps its connections."""
        self.cache, self.seq, self.log = BlockManager(self._blocks, BLOCK), -1, deque(maxlen=self._log_length)

    def stop(self):
        if self._replaying:
            self._replaying.cancel()
        self._context.destroy(0)

    def spec(self, pod=POD):
        events = "" if self._to else f",events={self.events}"
        return PodSpec.parse(f"http://{pod}{events}" + (f",replay={self.replay}" if self._log_length else ""))

    async def subscribed(self):
        async with asyncio.timeout(30):
            while await self.socket.recv() != b"\x01":
                pass

    def serve(self, prompt, *, lose=False):
        serve(self.cache, prompt)
        return self.publish(encode_batch(time.time(), self.cache.take_events(), self.rank), lose=lose)

    def publish(self, payload, *, lose=False):
        self.seq += 1
        frames = [self.topic, self.seq.to_bytes(8), payload]
        self.log.append(frames)
        if not lose:
            self.socket.send_multipart(frames)
        return frames

    async def _serve_replay(self, router):
        while True:
            asker, _, start = await router.recv_multipart()
            replies = [*(frames for frames in self.log if frames[1] >= start), [b"", _END, b""]]
            for frames in replies[: self.replies_at_most]:
                await router.send_multipart([asker, b"", *frames[self._old_layout :]])


class Intake:
    def __init__(self, settings):
        self.index, self.registry = Index(), CollectorRegistry()
        self.streams = Streams(settings, self.index, self.registry)
        self.events = str(settings.events)

    def hit(self, prompt, pod=POD, rank=0):
        scores = self.index.score(Prompt(MODEL, array("Q", prompt)), [pod])
        return sum(score.cached_tokens for score in scores if score.rank == rank)

    def standing(self, pod=POD, rank=0):
        cache = self.index.get(pod, rank)
        return cache and (cache.state, cache.seq)

    async def reaches(self, state, seq, pod=POD, rank=0):
        try:
            await until(lambda: self.standing(pod, rank) == (state, seq))
        except TimeoutError:
            raise AssertionError(f"it is {self.standing(pod, rank)}, not {state} at {seq}") from None

    def count(self, name, **labels):
        return self.registry.get_sample_value(f"warmpod_{name}_total", labels) or 0


@asynccontextmanager
async def intake(*specs, central=False, **options):
    if central:
        options["events"] = Endpoint.parse(free_endpoint(options.get("ranks", 1)))
    running = Intake(StreamSettings(**options))
    async with running.streams:
        for spec in specs:
            running.streams.add_pod(spec)
        yield running
