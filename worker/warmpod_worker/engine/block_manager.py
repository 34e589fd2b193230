"""The unified layout: one pool of blocks, shared by all sequences."""

from collections import OrderedDict

from warmpod_worker.engine.cache import Cache
from warmpod_worker.engine.sequence import Block, Sequence


class BlockManager(Cache):
    """A free block is reused in this order: empty ones, those never used, then cached ones by least recent use."""

    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool = True) -> None:
        super().__init__(num_blocks, block_size, prefix_caching)
        self._empty: list[Block] = []
        self._created = 0
        self._evictable: OrderedDict[Block, None] = OrderedDict()

    @property
    def longest_sequence(self) -> int:
        return self.num_blocks * self.block_size

    @property
    def free_blocks(self) -> int:
        return len(self._empty) + self.num_blocks - self._created + len(self._evictable)

    def admit(self, sequence: Sequence) -> bool:
        hits = self.find_prefix(sequence)
        shared = len([block for block in hits if block.users])
        if self.blocks_needed(sequence, len(sequence.tokens)) - shared > self.free_blocks:
            return False
        for block in hits:
            if not block.users:
                del self._evictable[block]
            block.users += 1
        sequence.blocks, sequence.sealed, sequence.computed = hits, len(hits), len(hits) * self.block_size
        self.grow(sequence, len(sequence.tokens))
        return True

    def grow(self, sequence: Sequence, length: int) -> None:
        blocks = [self._take() for _ in range(self.blocks_needed(sequence, length))]
        self._evict(blocks)
        sequence.blocks += blocks

    def release(self, sequence: Sequence) -> None:
        # Tail first: a block is of no use without those before it, so it must be evicted before them.
        for block in reversed(sequence.blocks):
            block.users -= 1
            if block.users:
                continue
            if block.hash is None:
                self._empty.append(block)
            else:
                self._evictable[block] = None
        sequence.blocks = []

    def _take(self) -> Block:
        if self._empty:
            block = self._empty.pop()
        elif self._created < self.num_blocks:
            block = Block(self._created)
            self._created += 1
        else:
            block, _ = self._evictable.popitem(last=False)
        block.users = 1
        return block

    def _reuse_first(self, blocks: list[Block]) -> None:
        for block in blocks:
            del self._evictable[block]
        self._empty += blocks
