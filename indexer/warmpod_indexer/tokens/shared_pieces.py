"""The token cache's pieces in memory that several processes share, so that any of them can take the next turn.

Pieces lie in a ring, and a hash table says where. Nothing is locked, since a process may die at any moment. A reader
checks its copy against a checksum, so a write that is torn, or that races with another, costs only a miss.
"""

import mmap
import os
import secrets
import struct
from collections.abc import Sequence
from typing import Self

from xxhash import xxh3_64_intdigest

_HEADER = struct.Struct("QQ")
"""The secret of the keys, and how many bytes have ever been written."""
_ENTRY = struct.Struct("8sQQQ")
"""Half of a key, the count of bytes written before its piece, the piece's length, and its checksum."""
_WAYS = 4
_BUCKET_BYTES = _WAYS * _ENTRY.size
# A piece takes some 8 KiB, so the table stays a quarter full at most.
_RING_BYTES_PER_BUCKET = 8192


class SharedPieces:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, 0)
        self._header = memoryview(self._memory)[: _HEADER.size].cast("Q")
        self.secret = self._header[0]
        self._buckets = max(1, len(self._memory) // _RING_BYTES_PER_BUCKET)
        self._ring = _HEADER.size + self._buckets * _BUCKET_BYTES
        self._capacity = len(self._memory) - self._ring

    @classmethod
    def create(cls, size: int) -> Self:
        """A page takes memory only once it is written."""
        descriptor = os.memfd_create("warmpod-token-cache")
        os.write(descriptor, _HEADER.pack(secrets.randbits(64), 0))
        os.ftruncate(descriptor, max(size, mmap.PAGESIZE))
        return cls(descriptor)

    @property
    def size(self) -> int:
        return min(self._header[1], self._capacity)

    def find(self, keys: Sequence[bytes]) -> list[bytes | None]:
        memory, ring, capacity, buckets = self._memory, self._ring, self._capacity, self._buckets
        # A piece that is in use is written again before the ring comes round to it.
        oldest_left = self._header[1] - capacity * 3 // 4
        found: list[bytes | None] = []
        for key in keys:
            seed, piece = int.from_bytes(key[8:]), None
            bucket = _HEADER.size + seed % buckets * _BUCKET_BYTES
            if (at := memory.find(key[:8], bucket, bucket + _BUCKET_BYTES)) >= 0:
                _, position, length, checksum = _ENTRY.unpack_from(memory, at)
                start = ring + position % capacity
                if xxh3_64_intdigest(piece := memory[start : start + length], seed) != checksum:
                    piece = None
                elif position < oldest_left:
                    self.add(key, piece)
            found.append(piece)
        return found

    def add(self, key: bytes, piece: bytes) -> None:
        memory, capacity, seed = self._memory, self._capacity, int.from_bytes(key[8:])
        if len(piece) > capacity // 4:
            return
        bucket, checksum = _HEADER.size + seed % self._buckets * _BUCKET_BYTES, xxh3_64_intdigest(piece, seed)
        position = self._header[1]
        if position % capacity + len(piece) > capacity:
            position += capacity - position % capacity
        self._header[1] = position + len(piece)
        start = self._ring + position % capacity
        memory[start : start + len(piece)] = piece
        ways = [(_ENTRY.unpack_from(memory, at), at) for at in range(bucket, bucket + _BUCKET_BYTES, _ENTRY.size)]
        # The key's own entry, or else an empty one, or else the oldest.
        _, at = min(ways, key=lambda way: (way[0][0] != key[:8], way[0][1] + way[0][2]))
        _ENTRY.pack_into(memory, at, key[:8], position, len(piece), checksum)
