"""A simulated request has one number for each block, and no tokens: a long prompt then takes kilobytes, not megabytes.

The engine's scheduler counts in tokens. Its events and the index count in blocks, as if a block were one token.
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from warmpod.simulate.traffic import Arrival, Piece
from warmpod_indexer.keys import block_keys, root_key
from warmpod_indexer.prompt import TokenIds
from warmpod_proto.kv.events import BlockStored
from warmpod_worker.engine.block_manager import BlockManager
from warmpod_worker.engine.sequence import Adapter, Block, Sequence

MODEL = "model"


def block_ids(pieces: Iterable[Piece], tokens: int, block_size: int) -> TokenIds:
    """A block's id says which pieces start in it, and where. That suffices, as a key covers the whole prefix."""
    ids, position = [0] * (tokens // block_size + 1), 0
    for piece_id, length in pieces:
        if length:
            ids[position // block_size] ^= hash((piece_id, position))
            position += length
    return array("Q", array("q", ids).tobytes())


class BlockedRequest:
    """The blocks of a request's prompt and answer."""

    def __init__(self, arrival: Arrival, block_size: int) -> None:
        self.arrival, self.prompt_tokens = arrival, arrival.prompt_tokens
        pieces = (*(arrival.repeated_as or arrival.prompt), arrival.output)
        self.ids = block_ids(pieces, self.prompt_tokens + arrival.output.length, block_size)
        self.keys = array("Q", block_keys(root_key(MODEL, arrival.adapter), self.ids, (), 1))
        self.reusable_blocks = (self.prompt_tokens - 1) // block_size
        """An engine always computes the last token."""

    def sequence(self) -> "BlockedSequence":
        adapter = None if self.arrival.adapter is None else Adapter(self.arrival.adapter, 1)
        sequence = BlockedSequence(array("B", bytes(self.prompt_tokens)), self.arrival.output.length, adapter)
        sequence.ids, sequence.hashes = self.ids, [0, *self.keys]
        return sequence


@dataclass(slots=True, eq=False)
class BlockedSequence(Sequence):
    """Its tokens are zero bytes, and only their number matters."""

    ids: TokenIds = field(init=False, repr=False)


class SimulatedCache(BlockManager):
    """The worker's block manager, for sequences that come with their hashes."""

    def _verified(self, sequence: Sequence, hits: list[Block]) -> list[Block]:
        return hits

    def _content(self, sequence: Sequence, position: int) -> bytes:
        return b""

    def _stored(self, sequence: Sequence, first: int, end: int) -> BlockStored:
        assert isinstance(sequence, BlockedSequence)
        return self._store_event(sequence, first, sequence.ids[first:end], 1)
