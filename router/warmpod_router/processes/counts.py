"""Counts in memory that all processes share, so that one limit holds for the router without any message."""

import mmap
import os

from warmpod_router.lifecycle.budget import SharedCount

_IS_READY, _KEPT_BYTES, _HEADER_WORDS = 0, 1, 2


class SharedCounts:
    """Each word has one writer: the scheduler for the header, and a front end for the two words of its slot."""

    def __init__(self, slots: int, descriptor: int | None = None) -> None:
        size = 8 * (_HEADER_WORDS + 2 * slots)
        if descriptor is None:
            os.ftruncate(descriptor := os.memfd_create("warmpod-counts"), size)
        self.descriptor = descriptor
        self._words = words = memoryview(mmap.mmap(descriptor, size)).cast("q")
        self._admitted, self._reserved = words[_HEADER_WORDS:-slots], words[-slots:]

    def admitted(self, slot: int) -> SharedCount:
        return SharedCount(self._admitted, slot)

    def reserved(self, slot: int) -> SharedCount:
        return SharedCount(self._reserved, slot)

    def clear(self, slot: int) -> None:
        """For a front end that has ended."""
        self._admitted[slot] = self._reserved[slot] = 0

    def is_ready(self) -> bool:
        return bool(self._words[_IS_READY])

    def set_ready(self, is_ready: bool) -> None:
        self._words[_IS_READY] = is_ready

    def kept_bytes(self) -> int:
        return self._words[_KEPT_BYTES]

    def set_kept_bytes(self, size: int) -> None:
        self._words[_KEPT_BYTES] = size
