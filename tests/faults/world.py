"""An engine, perhaps a sidecar, and an indexer on a bad network and a virtual clock, all from one seed.

The block manager, streams, republisher, snapshots and index are the real ones. Only sockets and time are played.
"""

import random
from array import array
from collections import deque
from dataclasses import dataclass

from tests.support.events import serve
from warmpod_indexer.index import Index
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodState
from warmpod_indexer.streams.state.mirror import StreamCounters
from warmpod_indexer.streams.state.snapshot import Snapshot
from warmpod_indexer.streams.state.stream import Stream
from warmpod_proto.kv.events import encode_batch
from warmpod_proto.kv.framing import Message
from warmpod_proto.kv.stamps import SNAPSHOT_START
from warmpod_worker.engine.block_manager import BlockManager
from warmpod_worker.engine.sequence import Sequence
from warmpod_worker.sidecar.republisher import Republisher

POD, MODEL, TOPIC = "pod:1", "m", b"kv@pod:1@m"
BLOCK = 2
NOWHERE = (-1, -1)
"""Before every position. A position is (the engine's life, the batch's number)."""
TIMEOUT = 1.5


def tree_of_prompts(rng, count):
    prompts = [[rng.randrange(1000) for _ in range(2 * BLOCK)] for _ in range(2)]
    while len(prompts) < count:
        stem = rng.choice(prompts)[: rng.randrange(BLOCK, 5 * BLOCK)]
        prompts.append(stem + [rng.randrange(1000) for _ in range(rng.randrange(1, 3 * BLOCK))])
    return prompts


class Engine:
    def __init__(self, world, log_length):
        self.world, self.log_length = world, log_length
        self.life, self.subscriber = -1, None
        self.positions, self.truths = {}, {}
        self.restart()

    def restart(self):
        self.life, self.seq = self.life + 1, -1
        self.cache = BlockManager(self.world.rng.randrange(9, 20), BLOCK)
        self.log = deque(maxlen=self.log_length)
        self.truth = [0] * len(self.world.prompts)

    def work(self):
        rng, prompts = self.world.rng, self.world.prompts
        if rng.random() < 0.01:
            self.cache.clear()
        else:
            serve(self.cache, rng.choice(prompts))
        if events := self.cache.take_events():
            self.seq += 1
            timestamp = 1000.0 + len(self.positions)
            self.truth = [len(self.cache.find_prefix(Sequence(p.tokens, 1))) * BLOCK for p in self.world.probes]
            self.positions[timestamp], self.truths[timestamp] = (self.life, self.seq), self.truth
            message = Message(TOPIC, self.seq, encode_batch(timestamp, events))
            self.log.append(message)
            self.subscriber.wire.append((message, (self.life, self.seq)))

    def answer(self, start):
        return [(message, (self.life, -1)) for message in self.log if message.seq >= start]


class Follower:
    """A stream with its sockets: the indexer, and the receiving half of the sidecar."""

    def __init__(self, world, source, has_replay):
        self.world, self.source, self.has_replay = world, source, has_replay
        source.subscriber = self
        self.checkpoints = []
        self.restart()

    def restart(self):
        self.index = Index()
        self.stream = Stream(
            self.index.add(POD, 0, MODEL), StreamCounters(), self.world.now, has_replay=self.has_replay
        )
        self.wire, self.replies, self.fetch = deque(), deque(), None
        self.seen = NOWHERE
        """The newest position of which it has had word."""

    def checkpoint(self):
        if self.stream.worth_saving:
            self.checkpoints.append(self.stream.mirror.snapshot().encode())

    def restore(self, checkpoint):
        self.stream.restore(Snapshot.decode(checkpoint), self.world.now)
        self.after_call()

    def after_call(self):
        self.check()

    def deliver(self, faults):
        """Hands over one live message, or loses, repeats or delays it."""
        if not self.wire:
            return
        rng = self.world.rng
        if rng.random() < faults:
            fault = rng.choice(("lose", "repeat", "delay"))
            item = self.wire[0] if fault == "repeat" else self.wire.popleft()
            if fault != "lose":
                self.wire.insert(rng.randint(0, len(self.wire)), item)
            return
        message, position = self.wire.popleft()
        self.hear(message, position)
        self.stream.receive(message, self.world.now)
        self.after_call()

    def hear(self, message, position):
        # A restart that breaks no connection and lands on the very next number shows only in the process start time.
        last = self.stream.mirror.last
        if last and self.source is self.world.engine:
            reach = max(self.world.engine.positions[last.timestamp], self.seen)
            if position[0] > reach[0] and last.seq < message.seq <= max(reach[1], last.seq) + 1:
                self.suspect()
        self.seen = max(self.seen, position)

    def reply(self, faults):
        """Takes the fetch under way one step on."""
        rng, stream = self.world.rng, self.stream
        if stream.fetch is None:
            return
        if stream.fetch is not self.fetch:
            self.fetch, self.asked_at = stream.fetch, self.world.now
            answer = self.source.answer(self.fetch.start)
            self.replies = deque([] if answer is None else [*answer, None])
            if self.replies and rng.random() < faults:
                cut = rng.randrange(len(self.replies))
                if 0 < cut < len(self.replies) - 2 and rng.random() < 0.5:
                    del self.replies[cut]
                else:
                    self.replies = deque(list(self.replies)[:cut])
            return
        if not self.replies:
            if self.world.now - self.asked_at < TIMEOUT:
                return
            stream.on_end(self.world.now, complete=False)
        elif (reply := self.replies.popleft()) is None:
            stream.on_end(self.world.now, complete=True)
        else:
            self.hear(*reply)
            if stream.fetch is self.fetch:
                stream.on_reply(reply[0], self.world.now)
        self.after_call()

    def drain(self):
        while self.wire or (self.stream.fetch and (self.stream.fetch is not self.fetch or self.replies)):
            self.deliver(0)
            self.reply(0)

    def tick(self):
        self.stream.tick(self.world.now, 2.0)
        self.index.tidy()
        self.after_call()

    def suspect(self):
        if self.source is self.world.engine:
            self.seen = max(self.seen, (self.source.life, -1))
        self.stream.suspect(self.world.now)
        self.after_call()

    def disconnect(self):
        self.wire.clear()
        if self.source is self.world.engine:
            self.seen = max(self.seen, (self.source.life, -1))
        self.stream.disconnected(self.world.now)
        self.after_call()

    def scores(self):
        return [self.index.score(probe)[0].cached_tokens for probe in self.world.probes]

    def check(self):
        mirror, engine = self.stream.mirror, self.world.engine
        standing = (mirror, mirror.version, mirror.cache.state, self.seen)
        if standing == getattr(self, "checked", None):
            return
        self.checked, scores = standing, self.scores()
        if mirror.last is None or mirror.cache.state is PodState.RECOVERING:
            assert not any(scores), "it scores while it knows nothing"
            return
        position, truth = engine.positions[mirror.last.timestamp], engine.truths[mirror.last.timestamp]
        assert position >= self.seen or not any(scores), f"it scores at {position}, having heard of {self.seen}"
        assert all(score <= true for score, true in zip(scores, truth, strict=True)), f"{scores} exceeds {truth}"
        assert mirror.cache.stream_state is not PodState.EXACT or scores == truth, (
            f"{scores} is called exact, but is {truth}"
        )
        assert mirror.cache.seq == position[1]


class Sidecar(Follower):
    def restart(self):
        super().restart()
        self.kept = deque(maxlen=6)
        self.republisher = Republisher(self.stream.mirror, self, lambda: self.world.now)

    def publish(self, seq, payload):
        self.announce(seq, payload)
        self.kept.append(self.subscriber.wire[-1])

    def announce(self, seq, payload):
        self.subscriber.wire.append((Message(TOPIC, seq, payload), self.seen))

    def forget(self):
        self.kept.clear()

    def after_call(self):
        self.republisher.send_due(self.world.now)
        self.check()

    def answer(self, start):
        if start is None:
            self.republisher.want_snapshot()
            return None
        parts = self.republisher.snapshot() if start == SNAPSHOT_START else []
        batches = [item for item in self.kept if item[0].seq >= start]
        notices = [*parts, self.republisher.heartbeat()]
        return batches + [(Message(TOPIC, self.republisher.last_seq, notice), self.seen) for notice in notices]


@dataclass(frozen=True)
class Setup:
    sidecar: bool
    log_length: int | None
    """Batches in the engine's replay log: 0 for no replay, None for all of them."""
    close_sidecar: bool = False
    """Nothing is lost on the way to the sidecar while it runs, and its checkpoint stays within the log's reach."""

    @property
    def covered(self):
        return self.log_length is None or self.close_sidecar


SETUPS = [
    Setup(sidecar, log_length) for sidecar in (False, True) for log_length in (0, 5, None)
] + [Setup(True, 10, close_sidecar=True)]  # fmt: skip


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now = 1.0
        self.setup = setup = SETUPS[seed % len(SETUPS)]
        self.faults = rng.choice((0.05, 0.15, 0.4))
        self.prompts = tree_of_prompts(rng, 8)
        self.probes = [Prompt(MODEL, array("Q", [*prompt, 0])) for prompt in self.prompts]
        self.engine = Engine(self, setup.log_length)
        self.sidecar = Sidecar(self, self.engine, setup.log_length != 0) if setup.sidecar else None
        self.indexer = Follower(
            self, self.sidecar or self.engine, rng.random() < 0.5 if self.sidecar else setup.log_length != 0
        )
        self.followers = [follower for follower in (self.sidecar, self.indexer) if follower]

    def run(self, steps=150):
        actions = {
            self.work: 22,
            self.carry: 50,
            self.wait: 10,
            self.checkpoint: 4,
            self.restart_engine: 1.5,
            self.restart_indexer: 1.5,
            self.restart_sidecar: 1.5 if self.sidecar else 0,
            self.alarm: 2,
        }
        for action in self.rng.choices(list(actions), list(actions.values()), k=steps):
            self.now += 0.001
            action()
            if self.setup.close_sidecar:
                self.sidecar.drain()
                if self.engine.seq % 4 == 0:
                    self.sidecar.checkpoint()
        if self.rng.random() < 0.5:
            self.rng.choice(self.followers).wire.clear()  # The last batches are lost, and no later one tells.
        self.calm_down()

    def work(self):
        self.engine.work()

    def carry(self):
        follower = self.rng.choice(self.followers)
        for _ in range(self.rng.randint(1, 4)):
            self.rng.choice((follower.deliver, follower.reply))(self.faults)

    def wait(self, seconds=None):
        self.now += seconds or self.rng.choice((0.2, 0.6, 2.0, 2.0, 6.0, 31.0))
        for follower in self.followers:
            follower.tick()

    def checkpoint(self):
        self.rng.choice(self.followers).checkpoint()

    def alarm(self):
        """A connection breaks, or a health check fails, and nothing has restarted."""
        follower = self.rng.choice(self.followers)
        self.rng.choice((follower.disconnect, follower.suspect))()

    def restart_engine(self):
        follower, silent = self.engine.subscriber, self.rng.random() < 0.4 and not self.setup.close_sidecar
        while silent and follower.wire:  # Behind a proxy, say. What was sent arrives first, or never.
            follower.deliver(self.faults)
        follower.replies.clear()
        self.engine.restart()
        for _ in range(self.rng.choice((0, 0, 3, 8 if self.setup.close_sidecar else 30))):
            self.engine.work()  # It may run past the old number unheard.
        follower.wire.clear()
        if not silent:
            follower.disconnect()
        if self.setup.close_sidecar:
            follower.drain()
            follower.checkpoint()

    def restart_indexer(self):
        self.indexer.restart()
        if self.rng.random() < 0.3:
            self.carry()
        if self.indexer.checkpoints:
            self.indexer.restore(self.rng.choice(self.indexer.checkpoints))  # Redis may hold one of any age.

    def restart_sidecar(self):
        self.indexer.replies.clear()
        self.indexer.disconnect()
        for _ in range(self.rng.randrange(3)):
            self.engine.work()
        self.sidecar.restart()
        if self.sidecar.checkpoints:
            self.sidecar.restore(self.sidecar.checkpoints[-1])
        if self.setup.close_sidecar:
            self.sidecar.drain()
            self.sidecar.checkpoint()

    def calm_down(self):
        """With the faults over, scores must come back."""
        for seconds in [2.0] * 4 + [600.0] + [2.0] * 8:
            for follower in self.followers:
                follower.drain()
                follower.reply(0)
            self.wait(seconds)
        for follower in self.followers:
            follower.drain()
        scores, state = self.indexer.scores(), self.indexer.stream.mirror.cache.state
        if self.setup.covered:
            assert scores == self.engine.truth, f"it ends at {scores}"
            assert state is PodState.EXACT or not self.engine.log, f"it ends {state}"
        if self.setup.log_length != 0:  # Replay shows every loss in the end.
            assert all(score <= true for score, true in zip(scores, self.engine.truth, strict=True)), "it ends too high"
        if self.sidecar:
            assert scores == self.sidecar.scores(), "it ends unlike its sidecar"
        assert state is not PodState.RECOVERING, "it is stuck"
