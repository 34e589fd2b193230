"""The decode leg of a split request. It is booked together with the prefill leg, and starts when that one ends."""

from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.messages import Usage
from warmpod_router.scheduling.state.account import SeenPrefixes, TokenAccount
from warmpod_router.scheduling.state.entry import LedgerEntry
from warmpod_router.scheduling.state.memory import PrefixMemory
from warmpod_router.scheduling.state.timing import SpeedMeter

STEPS_AROUND_TRANSFER = 1.5
"""The decode pod ends the step that is under way, and takes one more for the first token."""


class DecodeEntry(LedgerEntry):
    def __init__(
        self,
        match: PrefixMatch,
        chosen: Candidate,
        prefill: LedgerEntry,
        meter: SpeedMeter,
        memory: PrefixMemory,
        now: float,
    ) -> None:
        super().__init__(match, chosen, 0, meter, memory, now)
        self.predicted = prefill.predicted
        self._source = source = prefill.target
        self._transfer_seconds = source.transfer_seconds(self._booking.new_tokens, now)
        self._booking.due = prefill.due + self._transfer_seconds
        self._began_at: float | None = None

    def _start(self, now: float) -> None:
        """It queues no prefill, and its prefix is of no use to others before it has come."""
        self._booking.queued = False
        self._decode_start = self._meter.read(now)
        self.target.book(self._booking, now)
        self._unkeyed_tokens = self._booking.tokens

    def transfer_began(self, now: float, is_seen: bool) -> None:
        """`is_seen` says that the prefill has ended just now."""
        self._began_at, self._booking.due = now if is_seen else None, now + self._transfer_seconds
        self._decode_start = self._meter.read(now)
        self._pinned = self._memory.in_flight.add(self._keys, self.target)
        counted, self._unkeyed_tokens = self._unkeyed_tokens, 0 if self._scored else self._booking.tokens
        self._count_distinct(self._unkeyed_tokens - counted)

    def transfer_failed(self, now: float) -> None:
        self._source.transfers.failed(now)
        self.target.transfers.failed(now)

    def first_token(self, now: float) -> None:
        if self._booking.stream and not self._streaming:
            self._streaming, self._decode_start = True, self._meter.read(now)
            if self._began_at is not None:
                self._took(now - self._began_at - STEPS_AROUND_TRANSFER * self.target.step_seconds, now)
            self._arrived(now)

    def close(self, now: float, usage: Usage | None, served: bool) -> None:
        # A leg is also served if its client has left, which may have been before the transfer.
        served = served and (self._streaming or usage is not None or now > self._booking.due)
        if served and not self._streaming:
            self._arrived(now)
        super().close(now, usage and usage._replace(cached_tokens=None), served)  # The hit is the prefill pod's.

    def count_tokens(self, account: TokenAccount, seen_prefixes: SeenPrefixes, usage: Usage | None) -> None:
        """The prefill leg has counted them."""

    def _arrived(self, now: float) -> None:
        self._source.transfers.succeeded()
        self.target.transfers.succeeded()
        self._unannounced = self._memory.unannounced.add(self._keys, self.target)
        self._prefilled(now)

    def _learn_of_whole_answer(self, output: int, now: float) -> None:
        """One time covers the transfer and the decoding. The longer of the two takes the correction."""
        if self._began_at is None:
            return
        rest = now - self._began_at - (decoding := self._meter.decode_seconds(self._decode_start, output, now))
        if rest > decoding and self.target.pool.decode.mean.count:
            self._took(rest, now)
        else:
            self._meter.decoded(self._decode_start._replace(at=min(now, self._booking.due)), output, now)

    def _took(self, seconds: float, now: float) -> None:
        self._source.transfers.took(max(seconds, self._transfer_seconds / 4), self._booking.new_tokens, now)
