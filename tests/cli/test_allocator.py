"""A freed body's memory goes back to the system, or the router's budget would not bound its size."""

import subprocess
import sys

# A block on the heap lies below the program break, and a block that is mapped by itself above it.
PROGRAM = """
import ctypes
from warmpod_proto.runtime.tuning import return_large_blocks
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
return_large_blocks()
libc.free(ctypes.c_void_p(libc.malloc(20 * 2**20)))
print(libc.malloc(16 * 2**20) > libc.sbrk(ctypes.c_long(0)))
"""


def test_large_blocks_stay_off_the_heap_after_one_was_freed():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "True\n"
