"""The per-sequence layout: each running sequence has a slot, a contiguous run of blocks of its own."""

from collections import OrderedDict

from warmpod_worker.engine.cache import Cache
from warmpod_worker.engine.sequence import Block, Sequence


class SlotManager(Cache):
    """A slot keeps its last sequence's blocks. A hit in another slot is copied, and announced as a copy of its own."""

    def __init__(self, slots: int, blocks_per_slot: int, block_size: int, prefix_caching: bool = True) -> None:
        super().__init__(slots * blocks_per_slot, block_size, prefix_caching)
        self._blocks_per_slot = blocks_per_slot
        self._slots = [
            [Block(slot * blocks_per_slot + position) for position in range(blocks_per_slot)] for slot in range(slots)
        ]
        self._idle: OrderedDict[int, None] = OrderedDict.fromkeys(range(slots))

    @property
    def longest_sequence(self) -> int:
        return self._blocks_per_slot * self.block_size

    @property
    def free_blocks(self) -> int:
        return len(self._idle) * self._blocks_per_slot

    def admit(self, sequence: Sequence) -> bool:
        if not self._idle:
            return False
        hits = self.find_prefix(sequence)
        slot = self._choose_slot(sequence, hits)
        del self._idle[slot]
        blocks = self._slots[slot]
        kept = 0
        while kept < len(hits) and blocks[kept].hash == hits[kept].hash and blocks[kept].content == hits[kept].content:
            kept += 1
        # A slot holds an unbroken chain, so the one with the hit's last block has all of it.
        sequence.copy_from = self._slots[self._slot_of(hits[-1])][0] if kept < len(hits) else None
        self._evict(blocks[kept:][::-1])
        sequence.blocks, sequence.sealed, sequence.computed = blocks, kept, len(hits) * self.block_size
        return True

    def grow(self, sequence: Sequence, length: int) -> None:
        """A sequence has had its whole slot since it was admitted."""

    def release(self, sequence: Sequence) -> None:
        slot = self._slot_of(sequence.blocks[0])
        self._idle[slot] = None
        self._idle.move_to_end(slot, last=sequence.sealed > 0)
        sequence.blocks = []

    def _choose_slot(self, sequence: Sequence, hits: list[Block]) -> int:
        """An idle slot that the sequence merely continues, as a chat's next turn does; else the least recently used."""
        for copy in self._copies[sequence.hashes[len(hits)]] if hits else ():
            slot = self._slot_of(copy)
            # A chat template often rewrites the end of the last turn, so one differing block may go.
            beyond = self._slots[slot][len(hits) + 1 : len(hits) + 2]
            if slot in self._idle and not any(block.hash is not None for block in beyond):
                return slot
        return next(iter(self._idle))

    def _slot_of(self, block: Block) -> int:
        return block.id // self._blocks_per_slot

    def _reuse_first(self, blocks: list[Block]) -> None:
        for slot in set(map(self._slot_of, blocks)):
            self._idle.move_to_end(slot, last=False)
