"""The load on one target: one data-parallel rank of one pod."""

import math
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass

from warmpod_indexer.engines.handshake import TransferRules
from warmpod_indexer.pods import EngineLoad
from warmpod_router.scheduling.messages import SharedLoad
from warmpod_router.scheduling.state.speeds import STEP_TOKENS, Pool, Speeds
from warmpod_router.scheduling.state.stalls import Stalls, noticed
from warmpod_router.scheduling.state.transfers import Transfers
from warmpod_router.scheduling.state.unconfirmed import UnconfirmedPrefixes

_STALE_METRICS_SECONDS = 10.0
_REFRESH_SECONDS = 0.25
_RECENT_REQUESTS_EACH = 24
_ASSUMED_ADAPTER_SEATS = 64
_MOST_UNSERVED = 256
_GENERATED_SHARE = 0.6  # The part of a typical answer that a running request has produced, on average.


@dataclass(slots=True)
class OtherLoad:
    """Requests that another router, or an unknown client, has sent to a target."""

    in_flight: int = 0
    queued_tokens: int = 0
    free_at: float = 0.0
    context_tokens: float = 0
    distinct_tokens: float = 0

    def add(self, load: SharedLoad, reported_at: float) -> None:
        self.in_flight += load.in_flight
        self.queued_tokens += load.queued_tokens
        self.context_tokens += load.context_tokens
        self.distinct_tokens += load.distinct_tokens
        if load.backlog_seconds:
            self.free_at = max(self.free_at, reported_at + load.backlog_seconds)


@dataclass(slots=True, eq=False, kw_only=True)
class Booking:
    """One request on one target."""

    tokens: int
    new_tokens: int
    work: float
    """Its prefill in reference seconds."""
    stream: bool
    adapter: str | None
    sent_at: float
    seconds: float = 0.0
    """Its predicted share of the queue."""
    due: float = 0.0
    """When its prefill should end."""
    queued: bool = True


class Target:
    def __init__(self, pod: str, rank: int, pool: Pool) -> None:
        self.pod = pod
        self.rank = rank
        self.pool = pool
        self.removed = False
        self.block_size: int | None = None
        self.speeds = Speeds(pool)
        self.prefills_only = pool.role == "prefill"
        self.transfer: TransferRules | None = None
        self.transfers, self.stalls = Transfers(pool), Stalls(pool)
        self.last_chosen = 0
        """The number of the last request that was sent here."""
        self.unconfirmed = UnconfirmedPrefixes()

        self.in_flight = 0
        """This router's requests, as are the figures that follow."""
        self.queue: list[Booking] = []
        self.queued_tokens = 0
        self.free_at = 0.0
        """When the queue should be prefilled."""
        self.unseen_prefill_work = 0.0
        """A running total. An answer that is not streamed is taken to be prefilled when that was due."""
        self.context_tokens = 0
        self.distinct_tokens = 0
        """With each shared prefix counted once."""
        self.unkeyed_tokens = 0
        """Those of them whose prompts could not be read."""
        self.adapters: Counter[str] = Counter()
        self.loaded_adapters: OrderedDict[str, None] = OrderedDict()

        self._unserved: deque[float] = deque(maxlen=_MOST_UNSERVED)
        """When each leg that was not served stops counting as load."""
        self.peers = OtherLoad()
        self.outside = OtherLoad()
        """What the engine's metrics show beyond the routers' requests."""
        self.engine: EngineLoad | None = None
        self.cache_tokens: int | None = None
        self.max_running: int | None = None
        """The engine's limit on its batch, once it has been seen to queue at it."""
        self.memory_scale: float | None = None
        """Cache used per token counted here. It differs from 1 with sliding windows, or with very long answers."""
        self._queued_seconds = 0.0
        self._queued_unstreamed = 0
        self._peak = 0
        self._stuck_at: int | None = None
        self._refreshed_at = -math.inf
        self._recent_work, self._placed = 0.0, 0

    @property
    def running(self) -> int:
        return self.in_flight + self.peers.in_flight + self.outside.in_flight + len(self._unserved)

    @property
    def total_context(self) -> float:
        unserved = len(self._unserved) * self.pool.prompt_tokens.value
        return self.context_tokens + self.peers.context_tokens + self.outside.context_tokens + unserved

    @property
    def step_seconds(self) -> float:
        return self.speeds.decode * self.pool.step_work(self.total_context)

    @property
    def empty_step_seconds(self) -> float:
        return self.speeds.decode * self.pool.step_work(0)

    def stall_share(self, work: float) -> float:
        """The share of its streams' readers who would notice a prefill of this much work."""
        return noticed(work * self.speeds.prefill, self.step_seconds, self.empty_step_seconds)

    @property
    def _chunk_seconds(self) -> float:
        """How long one full step of prefill takes."""
        return self.speeds.prefill * self.pool.prefill_work(0, STEP_TOKENS)

    @property
    def busy_until(self) -> float:
        # Each router books behind what it knows of the others' queues, so the latest end covers them all.
        return max(self.free_at, self.peers.free_at, self.outside.free_at)

    @property
    def pinned_tokens(self) -> float:
        return self.distinct_tokens + self.peers.distinct_tokens + self.outside.distinct_tokens

    @property
    def counted_tokens(self) -> float:
        """The cache that the requests here should take."""
        growth = self.pool.output_tokens.value * _GENERATED_SHARE + (self.block_size or 0)
        return self.pinned_tokens + self.running * growth

    def memory_share(self, tokens: float) -> float:
        """The part of the cache that `tokens` take. 0 if its size is not known."""
        return tokens * (self.memory_scale or 1.0) / self.cache_tokens if self.cache_tokens else 0.0

    def transfer_seconds(self, tokens: int, now: float) -> float:
        """For `tokens` of KV cache from this target to a decode pod."""
        return self.pool.transfer_work(tokens) * self.transfers.pace(self.speeds.prefill, now)

    def recent_work(self) -> float:
        """What it would take to compute again the prompts of about its last 24 requests, if pods get equal shares."""
        later_requests = self.pool.placed - self._placed
        return self._recent_work * math.exp(-later_requests / (_RECENT_REQUESTS_EACH * self.pool.targets))

    def overdue(self, now: float) -> float:
        """How long the oldest queued request has waited beyond all that explains its wait."""
        return max(0.0, now - self.queue[0].due - self._chunk_seconds) if self.queue else 0.0

    def settle(self, now: float) -> None:
        """Brings up to date what changes with time alone."""
        if self._queued_unstreamed and self.queue[0].due <= now:
            for booking in [each for each in self.queue if not each.stream and each.due <= now]:
                self.dequeue(booking, now)
        while self._unserved and self._unserved[0] <= now:
            self._unserved.popleft()
        if now >= self._refreshed_at + _REFRESH_SECONDS:
            self._refreshed_at = now
            self.speeds.refresh(now)
            self.drop_stale_metrics(now)

    def drop_stale_metrics(self, now: float) -> None:
        if self.engine and now - self.engine.measured_at > _STALE_METRICS_SECONDS:
            self.engine, self.outside, self.memory_scale, self.max_running = None, OtherLoad(), None, None

    def share(self, now: float) -> SharedLoad:
        self.settle(now)
        backlog = max(0.0, self.free_at - now) if self.queue else 0.0
        return SharedLoad(
            self.pod, self.rank, self.in_flight, self.queued_tokens, backlog, self.context_tokens, self.distinct_tokens
        )

    def book(self, booking: Booking, now: float) -> None:
        if self.memory_share(booking.tokens) <= 1:  # The engine refuses a longer prompt.
            self._recent_work = self.recent_work() + self.pool.prefill_work(0, booking.tokens)
            self._placed = self.pool.placed = self.pool.placed + 1
        self.in_flight += 1
        self.context_tokens += booking.tokens
        self._peak = max(self._peak, self.in_flight + self.peers.in_flight)
        if booking.adapter is not None:
            self.adapters[booking.adapter] += 1
            self._note_loaded(booking.adapter)
        if not booking.queued:
            return
        step = self.step_seconds
        booking.seconds = booking.work * self.speeds.prefill + step * booking.new_tokens / STEP_TOKENS
        self.free_at = booking.due = max(self.busy_until, now + step) + booking.seconds
        self.queue.append(booking)
        self.queued_tokens += booking.new_tokens
        self._queued_seconds += booking.seconds
        self._queued_unstreamed += not booking.stream

    def dequeue(self, booking: Booking, now: float, *, observed: bool = False) -> None:
        """`observed` says that the prefill has just ended, and so that the next one is under way."""
        if not booking.queued:
            return
        booking.queued = False
        self.queue.remove(booking)
        self.queued_tokens -= booking.new_tokens
        if not booking.stream:
            self._queued_unstreamed -= 1
            self.unseen_prefill_work += booking.work
        self._queued_seconds = rest = self._queued_seconds - booking.seconds if self.queue else 0.0
        self.free_at = min(self.free_at, max(now, self.peers.free_at) + rest)
        if observed:
            # The step that ended this prefill may also have done part of the rest.
            self.free_at = max(self.free_at, now + rest - self._chunk_seconds)

    def close(self, booking: Booking, now: float) -> None:
        self.dequeue(booking, now)
        self.in_flight -= 1
        self.note_if_idle()
        self.context_tokens -= booking.tokens
        if booking.adapter is not None:
            self.adapters[booking.adapter] -= 1
            if not self.adapters[booking.adapter]:
                del self.adapters[booking.adapter]

    def note_if_idle(self) -> None:
        if not (self.in_flight or self.removed or self.running):
            self.pool.idle[self.pod] = None

    def note_outcome(self, served: bool, now: float) -> None:
        """A pod that fails at once looks idle, and would draw traffic. So a failed leg counts for a typical life."""
        if served:
            self._unserved.clear()
        else:
            self._unserved.append(now + self.pool.prefill_seconds.value + self.pool.decode_seconds.value)

    def measured(self, load: EngineLoad) -> None:
        """Takes from the engine's metrics what the routers' own counts cannot tell."""
        if self.engine and load.measured_at <= self.engine.measured_at:
            return
        self.engine, self.cache_tokens = load, load.cache_tokens or self.cache_tokens
        for adapter in load.active_adapters:
            self._note_loaded(adapter)
        self._count_outside_load(load)
        self._find_batch_limit(load)
        self.note_if_idle()
        counted = self.counted_tokens
        if self.cache_tokens and load.kv_usage and not load.waiting and counted > 0.2 * self.cache_tokens:
            scale = load.kv_usage * self.cache_tokens / counted
            self.memory_scale = scale if self.memory_scale is None else 0.7 * self.memory_scale + 0.3 * scale

    def _count_outside_load(self, load: EngineLoad) -> None:
        # The metrics are a moment old, so our own requests count at their peak since the last reading.
        known = self.in_flight + self.peers.in_flight
        unknown, self._peak = max(0, load.running + load.waiting - max(self._peak, known)), known
        waiting = min(unknown, max(0, load.waiting - len(self.queue)))
        tokens = (unknown - waiting) * self.pool.prompt_tokens.value
        if unknown and self.cache_tokens:
            tokens = max(0, load.kv_usage * self.cache_tokens - self.distinct_tokens - self.peers.distinct_tokens)
        # Whoever sent them is likely to send more, so their queue is taken to last until the next metrics.
        free_at = load.measured_at + 1 + waiting * self.pool.prefill_seconds.value if waiting else 0.0
        self.outside = OtherLoad(unknown, 0, free_at, tokens, tokens)

    def _find_batch_limit(self, load: EngineLoad) -> None:
        """An engine is at its limit if it twice runs the same number and lets others wait, with memory to spare."""
        late = bool(self.queue) and load.measured_at > self.queue[0].due
        seats_taken = load.max_adapters is not None and len(self.adapters) > load.max_adapters
        stuck = load.waiting and load.running and load.kv_usage < 0.9 and late and not seats_taken
        if stuck and self._stuck_at == load.running:
            self.max_running = load.running
        elif self.max_running and load.running > self.max_running:
            self.max_running = None
        self._stuck_at = load.running if stuck else None

    def _note_loaded(self, adapter: str) -> None:
        self.loaded_adapters[adapter] = None
        self.loaded_adapters.move_to_end(adapter)
        while len(self.loaded_adapters) > ((self.engine and self.engine.max_adapters) or _ASSUMED_ADAPTER_SEATS):
            self.loaded_adapters.popitem(last=False)
