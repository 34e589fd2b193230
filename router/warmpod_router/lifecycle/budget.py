"""The memory that requests hold, against `--max-buffered-bytes`."""

import asyncio
from collections.abc import Callable

from warmpod_proto.runtime.errors import ApiError
from warmpod_router.protocol.errors import try_later

# Large requests and stalled clients get only a part of the budget, so that usual requests still find room.
_LARGE_BYTES = 2**20
_BULK_SHARE = 0.75


class SharedCount:
    """A sum over front ends, each of which changes only its own part."""

    __slots__ = ("own", "parts")

    def __init__(self, parts: "list[int] | memoryview | None" = None, own: int = 0) -> None:
        self.parts, self.own = [0] if parts is None else parts, own

    def add(self, amount: int) -> None:
        self.parts[self.own] += amount

    @property
    def total(self) -> int:
        return sum(self.parts)


class MemoryBudget:
    def __init__(self, limit: int, kept_bytes: Callable[[], int], reserved: SharedCount) -> None:
        """`kept_bytes` tells what the scheduler's side keeps, also of requests that have ended."""
        self.limit = limit
        self.reserved = reserved
        self.overdraft = asyncio.Lock()
        self.kept_bytes = kept_bytes

    @property
    def used(self) -> int:
        return sum(self.reserved.parts) + self.kept_bytes()

    @property
    def is_nearly_full(self) -> bool:
        return self.used > _BULK_SHARE * self.limit

    def exhausted(self) -> ApiError:
        message = f"Requests in progress fill the router's {self.limit} bytes (--max-buffered-bytes)."
        return try_later(429, "buffers_full", message)


class Reservation:
    """The part of the budget that one request or connection holds. It must be resized to 0 in the end."""

    __slots__ = ("budget", "is_overdrawn", "size")

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self.is_overdrawn = False
        self.size = 0

    def fits(self, size: int, *, bulk: bool = False) -> bool:
        limit = self.budget.limit * (_BULK_SHARE if bulk or size > _LARGE_BYTES else 1)
        # A legal request that is larger than the whole budget passes alone, rather than never.
        return self.budget.used - self.size + size <= limit or (self.budget.reserved.total == self.size and not bulk)

    def resize(self, size: int) -> None:
        reserved = self.budget.reserved
        reserved.parts[reserved.own] += size - self.size
        self.size = size

    def try_add(self, size: int) -> bool:
        budget = self.budget
        parts = budget.reserved.parts
        # Every request comes here several times, and mostly there is room for anyone.
        has_room = sum(parts) + budget.kept_bytes() + size <= budget.limit * _BULK_SHARE
        if fits := has_room or self.is_overdrawn or self.fits(self.size + size):
            parts[budget.reserved.own] += size
            self.size += size
        return fits

    def add(self, size: int) -> None:
        if size and not self.try_add(size):
            raise self.budget.exhausted()

    def scratch(self, size: int) -> "_Scratch":
        """Gives room for a short time. Requests that find none take turns to go over the budget, and so all pass."""
        return _Scratch(self, size)


class _Scratch:
    __slots__ = ("_before", "_memory", "_size")

    def __init__(self, memory: Reservation, size: int) -> None:
        self._memory, self._size, self._before = memory, size, memory.size

    async def __aenter__(self) -> None:
        if not (memory := self._memory).try_add(self._size):
            await memory.budget.overdraft.acquire()
            memory.is_overdrawn = True

    async def __aexit__(self, *_: object) -> None:
        if (memory := self._memory).is_overdrawn:
            memory.is_overdrawn = False
            memory.budget.overdraft.release()
        memory.resize(self._before)
