"""Feeds damaged batches, JSON, text and dumps to the native module, and compares its answers with the twin's.

`make fuzz` runs it on a build with AddressSanitizer and UndefinedBehaviorSanitizer.
"""

import argparse
import contextlib
import importlib.util
import json
import logging
import random
import sys
from array import array

import msgspec

from tests.support import recordings

_TAGS = bytes.fromhex("00 7f 80 81 90 91 92 9f a0 c0 c1 c2 c4 c6 c7 ca cb cc cd ce cf d0 d3 d4 d9 db dc dd de df e0 ff")
_JSON_BYTES = b'0123456789,,, \n[]{}"\\:-.e\xff\x00'
_ODD_VALUES = [None, True, -1, 0, 1, 16, 2**31, 2**64 - 1, -(2**63), 1.5, "", "CPU", "mamba", b"", b"x" * 32, [], {}]
_ODD_VALUES += [[None], [[1, 2]], [[1]], [["a", 0]], [[["a", -1]]], [1, "x"], {"cache_salt": "s"}]


def damage(rng, data, alphabet):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        at = rng.randint(0, rng.choice([len(data), min(len(data), 120)]))
        source = rng.randint(0, len(data))
        patch = rng.choice([b"", rng.randbytes(1), bytes([rng.choice(alphabet)]), data[source : source + 20]])
        data[at : at + rng.choice([0, 1, 1, 1, 1, 8, len(data)])] = patch
    return bytes(data)


def reshape(rng, payload):
    """A batch that is still msgpack, with some fields replaced by odd values."""
    batch = msgspec.msgpack.decode(payload)
    for event in rng.choices(batch[1], k=rng.randint(1, 2)):
        place = rng.choice([*event, "lookahead_token_ids"] if isinstance(event, dict) else range(len(event)))
        if isinstance(event, dict):
            event.setdefault(place, None)
        if isinstance(event[place], list) and event[place] and rng.random() < 0.5:
            event[place] = [*event[place][:-1], rng.choice(_ODD_VALUES)]
        else:
            event[place] = rng.choice(_ODD_VALUES)
    return msgspec.msgpack.encode(batch)


def unterminated(data):
    """`bytes` end in a hidden zero, and would forgive a read of one byte too many."""
    return array("B", list(data))


def split(kernel, payload):
    timestamp, events = kernel.split_batch(payload)
    return timestamp, [(msgspec.msgpack.decode(rest), *fields) for rest, *fields in events]


def fuzz_json(rng, native, twin):
    digits = rng.choice([1, 5, 6, 8, 9, 20])
    ids = [rng.randrange(10 ** rng.randint(1, digits)) for _ in range(rng.choice([0, 1, 30, 400]))]
    separators = rng.choice([(",", ":"), (", ", ": "), (" ,\n", " : ")])
    text = damage(rng, json.dumps(ids, separators=separators).encode(), _JSON_BYTES)
    assert native.parse_ids(unterminated(text)) == twin.parse_ids(text), text
    body = {"model": rng.choice(["prompt", '\\"prompt": [1]']), "x": {"prompt": [2]}, "prompt": ids}
    text = damage(rng, json.dumps(body, separators=separators).encode(), _JSON_BYTES)
    assert native.cut_ids(unterminated(text), b"prompt") == twin.cut_ids(text, b"prompt"), text


def fuzz_text(rng, native, twin):
    alphabet = rng.choice(["<>a", "<>\xe9", "<>\u013c\ud83d\ude00", "<>\u013c\U0001f63c"])
    text, *marks = ("".join(rng.choices(alphabet, k=size)) for size in (rng.randint(0, 60), 2, 3))
    marks, shortest = rng.sample([*marks, "<\U0001f63c"], rng.randint(0, 3)), rng.randint(1, 12)
    assert native.cut_text(text, marks, shortest) == twin.cut_text(text, marks, shortest), ascii((text, marks))


def fuzz(native, seed, rounds):
    from warmpod_indexer.index import DumpError, Index
    from warmpod_indexer.kernel import twin
    from warmpod_indexer.scores import PodState

    rng = random.Random(seed)
    while rounds > 0:
        meta, steps = recordings.read(rng.choice(recordings.NAMES))
        index = Index()
        cache, copy = index.add("a", 0, meta["model"]), index.add("b", 0, meta["model"])
        cache.state = PodState.EXACT
        routed = next(step.prompt for step in steps if isinstance(step, recordings.Probe))
        for step in steps[:60]:
            rounds -= 1
            fuzz_json(rng, native, twin)
            fuzz_text(rng, native, twin)
            if isinstance(step, recordings.Probe):
                assert all(0 <= score.cached_tokens <= len(step.prompt.tokens) for score in index.score(step.prompt))
                index.llm_d_scores(step.prompt)
                best, whole = index.score(step.prompt, limit=1), index.score(step.prompt)
                assert [score.cached_tokens for score in best] == [score.cached_tokens for score in whole[:1]]
                continue
            reshaped, damaged = reshape(rng, step.payload), damage(rng, step.payload, _TAGS)
            assert split(native, unterminated(reshaped)) == split(twin, reshaped), reshaped
            values = (reshaped * 2 + damaged)[: rng.randrange(4 * len(reshaped))]
            assert native.whole_values(unterminated(values), 2) == twin.whole_values(values, 2), values
            native.whole_values(unterminated(damaged), 9)
            with contextlib.suppress(ValueError):
                native.split_batch(unterminated(damaged))
            cache.apply(rng.choice([step.payload, reshaped, damaged]), lambda *_, routed=routed: (routed, 32))
            copy.load(cache.dump())
            with contextlib.suppress(DumpError):
                copy.load(damage(rng, cache.dump(), _TAGS))
            copy.apply(step.payload)
            index.tidy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", help="the build of the native module to load")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=5000)
    options = parser.parse_args()
    spec = importlib.util.spec_from_file_location("warmpod_indexer._native", options.module)
    native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    from warmpod_indexer import kernel

    assert kernel.BlockTable is native.BlockTable
    logging.disable()
    fuzz(native, options.seed, options.rounds)
    print(f"{options.rounds} rounds from seed {options.seed}: no finding")


if __name__ == "__main__":
    main()
