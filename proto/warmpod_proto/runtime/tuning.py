"""Settings of the allocator and the garbage collector, for a process that serves requests."""

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def return_large_blocks() -> None:
    """By default glibc keeps freed blocks of up to 32 MiB, which adds 40% to a router's peak under large bodies."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**20)
        mallopt(_M_TRIM_THRESHOLD, 8 * 2**20)  # Fixing the first leaves this at 128 KiB, which costs CPU.


def collect_garbage_seldom() -> None:
    """At its usual threshold, the collector takes a seventh of start-up, and keeps scanning requests in flight."""
    gc.set_threshold(20_000)


def settle_garbage_collector() -> None:
    """For the end of start-up. A full collection over all that was imported would stall requests for up to 60 ms."""
    gc.freeze()
