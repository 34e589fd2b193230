"""What the scheduler asks of a KV cache, and the prefix caching that both layouts share."""

import itertools
from abc import ABC, abstractmethod
from operator import attrgetter

import msgspec
from xxhash import xxh3_64_intdigest

from warmpod_indexer.prompt import TokenIds
from warmpod_proto.kv.events import AllBlocksCleared, BlockRemoved, BlockStored, Event
from warmpod_worker.engine.sequence import Adapter, Block, Sequence

_MEDIUM = "GPU"  # vLLM's name for the main pool, on any device.
_users = attrgetter("users")


class Cache(ABC):
    """Decides where sequences' tokens lie, and reports every change to what is cached as an event.

    As in vLLM, equal blocks are not merged: each copy has its own store and its own removal.
    """

    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool = True) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.prefix_caching = prefix_caching
        self._copies: dict[int, list[Block]] = {}
        self._events: list[Event] = []

    @property
    @abstractmethod
    def longest_sequence(self) -> int:
        """The most tokens that one sequence can hold."""

    @property
    @abstractmethod
    def free_blocks(self) -> int:
        """Blocks that no running sequence holds, cached or not."""

    @abstractmethod
    def admit(self, sequence: Sequence) -> bool:
        """Gives the sequence its cached prefix and room for all its tokens. Without room, changes nothing."""

    @abstractmethod
    def grow(self, sequence: Sequence, length: int) -> None:
        """Makes room for `length` tokens. `can_grow` must hold."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """Takes the sequence's blocks back. They stay cached until their memory is reused."""

    @abstractmethod
    def _reuse_first(self, blocks: list[Block]) -> None:
        """These free blocks have just lost their content."""

    @property
    def usage(self) -> float:
        return 1 - self.free_blocks / self.num_blocks

    def blocks_needed(self, sequence: Sequence, length: int) -> int:
        """The one rule for growth: how many more blocks the sequence needs to hold `length` tokens."""
        return max(0, -(-length // self.block_size) - len(sequence.blocks))

    def can_grow(self, sequence: Sequence, length: int) -> bool:
        return self.blocks_needed(sequence, length) <= self.free_blocks

    def find_prefix(self, sequence: Sequence) -> list[Block]:
        """The cached blocks that the sequence starts with. Its last token is always computed, to get logits."""
        count = (len(sequence.tokens) - 1) // self.block_size
        found = itertools.takewhile(bool, map(self._copies.get, self._chain(sequence, count)[1 : count + 1]))
        # A copy that is in use costs no free block.
        hits = [copies[0] if len(copies) == 1 else max(copies, key=_users) for copies in found if copies]
        return self._verified(sequence, hits)

    def seal(self, sequence: Sequence, length: int) -> None:
        """Lets other sequences hit the full blocks among the first `length` tokens."""
        first, end = sequence.sealed, length // self.block_size
        if end <= first or not self.prefix_caching:
            return
        hashes = self._chain(sequence, end)
        for position in range(first, end):
            block = sequence.blocks[position]
            block.parent, block.hash = hashes[position], hashes[position + 1]
            block.content, block.adapter = self._content(sequence, position), sequence.adapter
            self._copies.setdefault(hashes[position + 1], []).append(block)
        sequence.sealed = end
        self._events.append(self._stored(sequence, first, end))

    def evict_adapter(self, adapter: Adapter) -> None:
        """Drops an adapter's blocks. None of its sequences may be running."""
        blocks = [block for copies in self._copies.values() for block in copies if block.adapter == adapter]
        self._evict(blocks[::-1])
        self._reuse_first(blocks)

    def clear(self) -> None:
        """Drops every cached block. No sequence may be running."""
        blocks = [block for copies in self._copies.values() for block in copies]
        self._evict(blocks)
        self._reuse_first(blocks)
        self._events = [AllBlocksCleared()]

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _evict(self, blocks: list[Block]) -> None:
        removed = []
        for block in blocks:
            if block.hash is not None:
                copies = self._copies[block.hash]
                copies.remove(block)
                if not copies:
                    del self._copies[block.hash]
                removed.append(block.hash)
                block.hash, block.content, block.adapter = None, b"", None
        if removed:
            self._events.append(BlockRemoved(removed, _MEDIUM, group_idx=0))

    def _verified(self, sequence: Sequence, hits: list[Block]) -> list[Block]:
        """The hits up to the first whose hash is equal by chance."""
        for position, block in enumerate(hits):
            if block.parent != sequence.hashes[position] or block.content != self._content(sequence, position):
                return hits[:position]
        return hits

    def _content(self, sequence: Sequence, position: int) -> bytes:
        return sequence.tokens[position * self.block_size : (position + 1) * self.block_size].tobytes()

    def _chain(self, sequence: Sequence, count: int) -> list[int]:
        hashes = sequence.hashes
        if not hashes:
            hashes.append(xxh3_64_intdigest(msgspec.msgpack.encode((sequence.adapter, sequence.salt))))
        for position in range(len(hashes) - 1, count):
            hashes.append(xxh3_64_intdigest(self._content(sequence, position), hashes[-1]))
        return hashes

    def _stored(self, sequence: Sequence, first: int, end: int) -> BlockStored:
        size = self.block_size
        return self._store_event(sequence, first, sequence.tokens[first * size : end * size], size)

    @staticmethod
    def _store_event(sequence: Sequence, first: int, tokens: TokenIds, block_size: int) -> BlockStored:
        adapter, count = sequence.adapter, len(tokens) // block_size
        keys = [adapter.name] if adapter else []
        extra_keys = [keys or None] * count
        if first == 0 and sequence.salt:
            extra_keys[0] = [*keys, sequence.salt]
        return BlockStored(
            block_hashes=sequence.hashes[first + 1 : first + count + 1],
            parent_block_hash=sequence.hashes[first] if first else None,
            token_ids=tokens.tolist(),
            block_size=block_size,
            lora_id=adapter.id if adapter else None,
            medium=_MEDIUM,
            lora_name=adapter.name if adapter else None,
            extra_keys=extra_keys,
            group_idx=0,
            kv_cache_spec_kind="full_attention",
        )
