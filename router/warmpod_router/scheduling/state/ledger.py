"""The fleet's targets, by pod and pool, and the legs on them."""

from collections.abc import Iterable

from warmpod_indexer.pods import Role
from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.messages import PodChanged, SharedLoad, Usage
from warmpod_router.scheduling.state.account import SeenPrefixes, TokenAccount
from warmpod_router.scheduling.state.decode_entry import DecodeEntry
from warmpod_router.scheduling.state.entry import LedgerEntry
from warmpod_router.scheduling.state.memory import PrefixMemory
from warmpod_router.scheduling.state.speeds import Pool
from warmpod_router.scheduling.state.target import Booking, OtherLoad, Target
from warmpod_router.scheduling.state.timing import SpeedMeter


class Ledger:
    def __init__(self, block_size: int) -> None:
        self.pods: dict[str, dict[int, Target]] = {}
        self.entries: dict[int, LedgerEntry] = {}
        self.memory = PrefixMemory(block_size)
        self.account = TokenAccount()
        self._seen = SeenPrefixes(block_size)
        self.pools: dict[tuple[str, Role], Pool] = {}
        """By base model and role. Only those that have a pod."""
        self.has_roles = False
        self._meters: dict[Target, SpeedMeter] = {}
        self._with_peers: list[Target] = []
        self._choices = 0

    def targets(self) -> list[Target]:
        return list(self._meters)

    def target(self, pod: str, rank: int) -> Target | None:
        return ranks.get(rank) if (ranks := self.pods.get(pod)) else None

    def set_pod(self, change: PodChanged) -> list[Target]:
        """Returns the pod's targets, old and new. A pod that moves to another pool starts afresh."""
        name, before = (change.pool, change.role), self.pods.pop(change.pod, {})
        pool = self.pools.get(name) or self.pools.setdefault(name, Pool(*name))
        kept = {rank: target for rank, target in before.items() if rank in change.block_sizes and target.pool is pool}
        for rank, block_size in change.block_sizes.items():
            if (target := kept.get(rank)) is None:
                target = Target(change.pod, rank, pool)
                self._meters[target] = SpeedMeter(target)
                pool.targets += 1
                target.note_if_idle()
            target.block_size, target.transfer = block_size, change.transfer
            self.memory.set_slots(target, change.slots)
            self.pods.setdefault(change.pod, {})[rank] = target
        gone = [target for rank, target in before.items() if rank not in kept]
        for target in gone:
            target.removed = True
            target.pool.targets -= 1
            target.pool.idle.pop(target.pod, None)
            self.memory.forget(target)
            del self._meters[target]
        self.pools = {name: pool for name, pool in self.pools.items() if pool.targets}
        self.has_roles = any(role != "both" for _, role in self.pools)
        return [*gone, *self.pods.get(change.pod, {}).values()]

    def answering_pool(self, pool: Pool) -> Pool:
        """One pool for all requests to a model, whichever role their cheapest pod has."""
        return self.pools.get((pool.model, "decode")) or self.pools.get((pool.model, "both"), pool)

    def note_chosen(self, target: Target) -> None:
        self._choices = target.last_chosen = self._choices + 1

    def open(self, match: PrefixMatch, chosen: Candidate, best_hit: int, now: float) -> LedgerEntry:
        """For a split request, it opens both legs and returns the decode leg."""
        leg, first = match.request.leg, chosen.prefill or chosen
        if self.has_roles and not chosen.prefill:
            target = chosen.target
            target.stalls.note(target.stall_share(chosen.work), target.running, now)
        entry = LedgerEntry(match, first, best_hit, self._meters[first.target], self.memory, now)
        if chosen.prefill:
            self.entries[~leg] = entry
            entry = DecodeEntry(match, chosen, entry, self._meters[chosen.target], self.memory, now)
        self.entries[leg] = entry
        return entry

    def close(self, leg: int, now: float, usage: Usage | None, served: bool) -> Target:
        entry = self.entries.pop(leg)
        entry.close(now, usage, served)
        if served:  # A refused prompt was never cached, and must not later count as evicted.
            entry.count_tokens(self.account, self._seen, usage)
        return entry.target

    def close_prefill(self, leg: int, now: float, usage: Usage | None, served: bool) -> Target:
        """Only an answer with usage is known to have come just now."""
        if served and usage:
            self.entries[leg].first_token(now)
        if served and isinstance(decode := self.entries[~leg], DecodeEntry):
            decode.transfer_began(now, is_seen=usage is not None)
        return self.close(leg, now, usage, served)

    def open_warming(self, target: Target, booking: Booking, now: float) -> None:
        """A warming request is load, but it counts in no hit rate and teaches nothing of the traffic."""
        self._meters[target].sending(booking, now)
        target.book(booking, now)

    def close_warming(self, target: Target, booking: Booking, now: float) -> None:
        if meter := self._meters.get(target):
            meter.read(now)
        target.close(booking, now)

    def shared_load(self, now: float) -> list[SharedLoad]:
        """This router's requests, for the other routers."""
        return [target.share(now) for target in self._meters if target.in_flight]

    def set_peer_load(self, loads: Iterable[SharedLoad], reported_at: float) -> None:
        for target in self._with_peers:
            target.peers = OtherLoad()
        self._with_peers = []
        for load in loads:
            if found := self.target(load.pod, load.rank):
                found.peers.add(load, reported_at)
                self._with_peers.append(found)
