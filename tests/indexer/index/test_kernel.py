"""The native module against its twin."""

import itertools
import json
import random
import sys
from array import array

import msgspec
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from tests.indexer.index.fuzz import fuzz, split
from tests.support.processes import Process, free_address
from warmpod_indexer import _native as native
from warmpod_indexer import kernel
from warmpod_indexer.kernel import twin
from warmpod_indexer.keys import TWIN_NOTICE

both = pytest.mark.parametrize("module", [native, twin], ids=["native", "twin"])
words = st.integers(0, 2**64 - 1)


def pack(values):
    return array("Q", values).tobytes()


def test_the_native_module_is_the_one_in_use():
    assert kernel.NATIVE
    assert kernel.KeyTable is native.KeyTable


@given(words, st.lists(words, min_size=1, max_size=40))
def test_xxh64_equals_the_package(seed, tokens):
    assert native.chain(seed, pack(tokens), len(tokens), 0) == pack([xxhash.xxh64_intdigest(pack(tokens), seed)])


@given(words, st.lists(words, max_size=60), st.integers(1, 20), st.integers(0, 3))
def test_chains_agree(parent, tokens, size, lookahead):
    keys = native.chain(parent, pack(tokens), size, lookahead)
    assert keys == twin.chain(parent, pack(tokens), size, lookahead)
    assert len(keys) // 8 == max(0, len(tokens) - lookahead) // size


@both
@given(st.lists(st.integers(0, 200_000) | words, max_size=100), st.sampled_from([None, 0, 2]))
def test_json_ids_are_read(module, ids, indent):
    assert module.parse_ids(json.dumps(ids, indent=indent).encode()) == pack(ids)
    body = json.dumps({"a": {"prompt": [1]}, "b": "prompt", "prompt": ids, "c": 1}, indent=indent).encode()
    found, rest = module.cut_ids(body, b"prompt")
    assert (found, json.loads(rest)) == (pack(ids), json.loads(body) | {"prompt": []})


@both
@pytest.mark.parametrize("bad", ["-1", "1.0", "1e3", "01", "", "[1]", '"1"', "true", "1 2", str(2**64), "9" * 30])
def test_anything_but_an_id_is_refused(module, bad):
    for before, after in [(0, 1), (1, 0), (200, 200)]:
        assert module.parse_ids(f"[{'12, ' * before}{bad}{', 12' * after}]".encode()) is None


hashes = st.integers(-(2**63), 2**64 - 1) | st.integers(0, 3) | st.binary(max_size=33)
small = st.integers(0, 2)
tokens = st.lists(small | words, max_size=2) | st.lists(st.lists(small, min_size=1, max_size=3), max_size=2)
stores = st.tuples(st.just("BlockStored"), st.lists(small, min_size=1, max_size=2), st.none() | small, tokens)
removals = st.tuples(st.just("BlockRemoved"), st.lists(hashes, max_size=2), st.sampled_from(["GPU", "CPU"]))
maps = st.fixed_dictionaries(
    {"type": st.just("x")},
    optional={
        "block_hashes": st.lists(hashes | st.none(), max_size=2),
        "parent_block_hash": hashes,
        "token_ids": tokens,
    },
)


@given(st.lists(stores | removals | maps | st.none() | st.text(), max_size=12))
def test_batches_are_split_alike(events):
    payload = msgspec.msgpack.encode([1.5, events, 0, {"newer": [1]}])
    assert split(native, payload) == split(twin, payload)


@both
def test_runs_of_removals_and_of_chained_blocks_are_merged(module):
    removed = [["BlockRemoved", [number], "GPU"] for number in (1, 2**63, 3)] + [["BlockRemoved", [4], "CPU"]]
    stored = [["BlockStored", [number + 1], number or None, [number], 1] for number in (0, 1, 2, 7)]
    _, events = split(module, msgspec.msgpack.encode([0.0, removed + stored]))
    assert [event[1:] for event in events] == [
        (pack([1, 2**63, 3]), None, None, None, 3),
        (pack([4]), None, None, None, 1),
        (pack([1, 2, 3]), None, pack([0, 1, 2]), None, 3),
        (pack([8]), 7, pack([7]), None, 1),
    ]


@both
def test_only_whole_values_are_counted(module):
    values = [msgspec.msgpack.encode(value) for value in (7, ["a", [300, 2**40, -1]], {"k": b"xy"}, 1.5, None)]
    data, ends = b"".join(values), [0, *itertools.accumulate(map(len, values))]
    for size in range(len(data) + 1):
        count = sum(end <= size for end in ends) - 1
        assert module.whole_values(data[:size], 9) == (count, ends[count])
    assert module.whole_values(data, 2) == (2, ends[2])
    assert module.whole_values(data + b"\xc1" + data, 9) == (5, len(data))


@both
def test_malformed_bytes_raise(module):
    whole = msgspec.msgpack.encode([1.0, [["BlockRemoved", [2**60], "GPU"]] * 2])
    false_length = b"\x92\x00\x91\x92\xa1x\xdd\xff\xff\xff\xff"
    for payload in [*(whole[:end] for end in range(len(whole))), whole + b"\0", false_length, b"\x92\x00\x00", b"\xc1"]:
        with pytest.raises(ValueError):
            module.split_batch(payload)
    with pytest.raises(ValueError):
        module.BlockTable(module.KeyTable()).store(pack([1, 2]), pack([1]))
    with pytest.raises(ValueError):
        module.KeyTable().match(b"odd")


class Side:
    def __init__(self, module, count):
        self.module, self.key_table = module, module.KeyTable()
        self.tables = [module.BlockTable(self.key_table) for _ in range(count)]

    def act(self, action, number, hashes, keys):
        table = self.tables[number]
        if action == "store":
            return table.store(hashes, keys)
        if action == "remove":
            return table.remove(hashes)
        if action == "match":
            runs = self.key_table.match(keys)
            some = [other.id for other in self.tables[number::3]] * 2 + [2**31 + 1]
            assert self.key_table.match(keys, some) == {id: runs[id] for id in some if id in runs}
            furthest, next_end = self.key_table.furthest(keys, number, len(keys))
            ends = sorted((edges[-1] for edges in runs.values()), reverse=True)
            assert len(set(furthest)) == len(furthest)
            assert ([runs[id][-1] for id in furthest], next_end) == (ends[:number], [*ends[number:], 0][0])
            return [runs.get(other.id) for other in self.tables], self.module.keys_of([table], hashes)
        dump = table.dump()
        table.retire()
        self.tables[number] = self.module.BlockTable(self.key_table)
        if action == "reload":
            self.tables[number].store(*dump)
        self.key_table.tidy(30)
        return sorted(zip(*(array("Q", column) for column in dump), strict=True))


@pytest.mark.parametrize(("seed", "tables", "universe"), [(0, 2, 40), (1, 5, 300), (2, 150, 60), (3, 2, 20_000)])
def test_tables_agree_with_holes_copies_and_shared_keys(seed, tables, universe):
    rng = random.Random(seed)
    sides = [Side(native, tables), Side(twin, tables)]
    for _ in range(1500):
        action = rng.choices(["store", "remove", "match", "reload", "retire"], [30, 30, 15, 1, 1])[0]
        start = rng.randrange(universe)
        blocks = range(start, start + rng.randint(0, 400 if universe > 1000 else 30), rng.choice([1, 1, 3]))
        salt = rng.choice([0, 0, 2**63])
        arguments = rng.randrange(tables), pack(block + salt for block in blocks), pack(blocks)
        assert sides[0].act(action, *arguments) == sides[1].act(action, *arguments)
        assert sides[0].key_table.blocks == sides[1].key_table.blocks
    for side in sides:
        assert side.key_table.keys
        for table in side.tables:
            table.retire()
        while side.key_table.tidy(1000):
            pass
        assert (side.key_table.keys, side.key_table.blocks) == (0, 0)


def test_damaged_input_is_survived():
    fuzz(native, seed=1, rounds=600)


def test_without_the_native_module_the_indexer_starts_on_the_twin_and_says_so():
    without = "import sys; sys.modules['warmpod_indexer._native'] = None; from warmpod.cli import main; main()"
    http = free_address()
    with Process(sys.executable, "-c", without, "indexer", "--http", http, "--grpc", free_address()) as indexer:
        assert TWIN_NOTICE in indexer.wait_for(f"http://{http}/healthz").output()


json_values = st.recursive(
    st.none() | st.integers() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=4),
)


@given(json_values, st.integers(0, 4))
def test_counts_of_json_values_agree(value, max_depth):
    assert native.count_values(value, max_depth) == twin.count_values(value, max_depth)
