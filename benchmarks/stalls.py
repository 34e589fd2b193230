"""The longest CPU time for which one input from a pod holds the event loop. Run it with `make bench-stalls`."""

import asyncio
import time

import msgspec

from tests.support.events import ScriptedEngine, intake
from warmpod_indexer.index.slices import MAX_EVENT_BYTES

FRAME_BYTES = 60 << 20


def store(first, blocks, size, token=30_000, **more):
    hashes = list(range(first, first + blocks))
    fields = {"block_hashes": hashes, "parent_block_hash": None, "token_ids": [token] * blocks * size}
    return msgspec.msgpack.encode({"type": "BlockStored", **fields, "block_size": size, **more})


def batch(events, count=None):
    head = b"\x92" + msgspec.msgpack.encode(time.time()) + b"\xdd" + (count or len(events)).to_bytes(4)
    return head + b"".join(events)


def filled(make, size=FRAME_BYTES):
    return batch([make(number) for number in range(size // len(make(1)))])


def one_list(items):
    return b"\xdd" + items.to_bytes(4) + bytes(items)


INPUTS = {
    "60 MiB of usual stores": lambda: filled(lambda number: store(number << 40, 512, 16)),
    "8 MiB of one-block stores": lambda: filled(lambda number: store(number << 40, 1, 16, number), 8 << 20),
    "500,000 malformed events": lambda: batch([b"\x01\x02" * 250_000], 500_000),
    "one event of 60 MiB": lambda: batch([one_list(FRAME_BYTES)]),
    "the largest event, in blocks of 16": lambda: batch([store(1, MAX_EVENT_BYTES // 22, 16, 1)]),
    "the largest event, in blocks of 1": lambda: batch([store(1, MAX_EVENT_BYTES // 7, 1, 1)]),
    "16,000 pictures": lambda: batch([store(1, 16_000, 1, extra_keys=[[[str(n), 0]] for n in range(16_000)])]),
}


async def longest_stall(payload, replayed):
    async with ScriptedEngine(log=2) as engine:
        if replayed:
            engine.publish(payload, lose=True)
        async with intake(engine.spec()) as indexer:
            await engine.subscribed()
            if not replayed:
                await indexer.reaches("exact", None)
                engine.publish(payload)
            longest = 0.0
            while indexer.standing()[1] != 0:
                before = time.thread_time()
                await asyncio.sleep(0)
                longest = max(longest, time.thread_time() - before)
            return longest


async def main():
    print("| Input | Live, ms | Replayed, ms |\n|---|---|---|")
    for name, make in INPUTS.items():
        payload = make()
        live, replayed = [await longest_stall(payload, replayed) for replayed in (False, True)]
        print(f"| {name} | {1000 * live:.0f} | {1000 * replayed:.0f} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
