"""One publisher's stream, whether an engine or a sidecar sends it. No I/O: it takes messages and clock readings."""

from warmpod_indexer.index import PodCache
from warmpod_indexer.prompt import Prompt, TokenIds
from warmpod_indexer.scores import PodState
from warmpod_indexer.streams.state.diagnosis import Diagnosis
from warmpod_indexer.streams.state.engine_follower import EngineFollower
from warmpod_indexer.streams.state.mirror import Fetch, Incident, Mirror, StreamCounters
from warmpod_indexer.streams.state.routed_prompts import RoutedPrompts
from warmpod_indexer.streams.state.sidecar_follower import SidecarFollower
from warmpod_indexer.streams.state.snapshot import Snapshot
from warmpod_proto.kv.framing import Message, parse_topic
from warmpod_proto.kv.stamps import Stamp, read_stamp


class Stream:
    """After each call, `fetch` is the one request whose replies are awaited. Any earlier one is to be abandoned."""

    def __init__(
        self,
        cache: PodCache,
        counters: StreamCounters,
        now: float,
        *,
        has_replay: bool,
        routed: RoutedPrompts | None = None,
        defers: bool = False,
    ) -> None:
        self.mirror = Mirror(cache, counters, defers=defers)
        self.topic = b""
        self._has_replay = has_replay
        self._routed = routed
        self._found_by_probes = 0
        """Probes that found new batches since the last live message. One is a lost batch, more a dead event socket."""
        self._follower: EngineFollower | SidecarFollower = EngineFollower(self.mirror, has_replay, now)
        if routed is not None:
            self.mirror.find_prefix = self._find_prefix

    def __str__(self) -> str:
        return str(self.mirror)

    @property
    def fetch(self) -> Fetch | None:
        return self._follower.fetch

    @property
    def worth_saving(self) -> bool:
        return self.mirror.last is not None and self.mirror.settled

    def receive(self, message: Message, now: float) -> None:
        if message.topic != self.topic:
            self._read_topic(message.topic)
        if self._found_by_probes:
            self._found_by_probes = 0
            self.mirror.flag(Diagnosis.REPLAY_ONLY, False)
        follower = self._follower
        if (stamp := read_stamp(message.payload)) is not None:
            self._receive_stamped(message, stamp, now)
            return
        if not isinstance(follower, EngineFollower):
            follower = self._follow_engine_afresh(now)
        follower.receive(message, now)

    def on_reply(self, message: Message, now: float) -> None:
        if message.topic and not self.topic:
            self._read_topic(message.topic)
        if (stamp := read_stamp(message.payload)) is not None:
            self._receive_stamped(message, stamp, now)
        elif isinstance(self._follower, EngineFollower):
            self._follower.on_reply(message, now)

    def on_end(self, now: float, complete: bool) -> None:
        probed = isinstance(self._follower, EngineFollower) and self._follower.probe_found_batches
        self._follower.on_end(now, complete)
        self._found_by_probes += probed
        self.mirror.flag(Diagnosis.REPLAY_ONLY, self._found_by_probes > 1)

    def tick(self, now: float, probe_interval: float) -> None:
        self._follower.tick(now, probe_interval)

    def connected(self, now: float) -> None:
        if isinstance(self._follower, EngineFollower):
            self._follower.connected(now)
        self.mirror.heard = True
        self.mirror.show(self.mirror.hidden)

    def disconnected(self, now: float) -> None:
        self.mirror.count(Incident.DISCONNECT)
        self._follower.disconnected(now)

    def suspect(self, now: float, started_at: float | None = None) -> None:
        """The pod failed a health check, or its process is one that started at `started_at`, on its own clock."""
        mirror = self.mirror
        # The new process's batches can arrive before its start time is polled. Then there is nothing to drop.
        already_seen = started_at is not None and mirror.interrupted and mirror.first_timestamp >= started_at
        mirror.interrupted = started_at is None
        if not already_seen:
            self._follower.suspect(now)

    def start_over(self, now: float) -> None:
        """The cache has dropped blocks that the engine may still hold."""
        if isinstance(self._follower, EngineFollower):
            self._follow_engine_afresh(now)
        else:
            self.mirror.drop()
            self._follower.suspect(now)

    def restore(self, checkpoint: Snapshot, now: float) -> bool:
        """Loads a checkpoint, hidden until the stream confirms it. False if nothing could, or the mirror has more."""
        mirror = self.mirror
        if checkpoint.last is None or isinstance(self._follower, SidecarFollower):
            return False
        if checkpoint.epoch is not None:
            if mirror.last is not None:
                return False
            mirror.load(checkpoint)
            self._follower = SidecarFollower(mirror, self._has_replay, now)
            return True
        if not self._has_replay or (mirror.last is not None and (mirror.exact or not checkpoint.exact)):
            return False
        mirror.load(checkpoint)
        self._follower.suspect(now)
        return True

    def hand_over(self) -> Snapshot | None:
        return self.mirror.snapshot() if self.worth_saving else None

    def take_over(self, topic: bytes, blocks: Snapshot | None, now: float) -> None:
        """Continues the stream of a publisher that was known only from its topic, and is now discovered."""
        if blocks is not None:
            self._read_topic(topic)
            self.mirror.load(blocks)
            self.mirror.show(hidden=False)
            follower = EngineFollower if blocks.epoch is None else SidecarFollower
            self._follower = follower(self.mirror, self._has_replay, now)

    def note_routed(self, prompt: Prompt, now: float) -> None:
        if self._routed is not None and self.mirror.cache.state is not PodState.EXACT and not prompt.estimated:
            self._routed.add(self, prompt, now)

    def _read_topic(self, topic: bytes) -> None:
        self.topic, cache = topic, self.mirror.cache
        if cache.names.served is None and (named := parse_topic(topic)):
            cache.model = named[1]

    def _receive_stamped(self, message: Message, stamp: Stamp, now: float) -> None:
        if not isinstance(self._follower, SidecarFollower):
            self._follower = SidecarFollower(self.mirror, self._has_replay, now)
        self._follower.receive(message, stamp, now)

    def _follow_engine_afresh(self, now: float) -> EngineFollower:
        self.mirror.drop()
        self.mirror.source_exact = True
        self.mirror.show(hidden=False)
        self._follower = follower = EngineFollower(self.mirror, self._has_replay, now)
        return follower

    def _find_prefix(self, tokens: TokenIds, block_size: int, adapter: str | None) -> tuple[Prompt, int] | None:
        assert self._routed is not None
        resolve = self.mirror.cache.names.resolve
        found = self._routed.find(self, tokens, block_size, lambda model: resolve(model) == (True, adapter))
        if found:
            self.mirror.count(Incident.ADOPTED)
        return found
