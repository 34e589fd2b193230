"""The native module's plain twin: its specification, its test oracle, and the fallback where no compiler exists."""

import random
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count, pairwise
from typing import Any, NamedTuple, TypeAlias

import msgpack
import msgspec
from xxhash import xxh64_intdigest

Packed: TypeAlias = "bytes | bytearray | memoryview | array[int]"

MAX_EVENTS = 1 << 20
_WORD = 2**64 - 1
_SPACE = rb"[ \t\r\n]*+"
_ID = _SPACE + rb"(?:0|[1-9][0-9]{0,19}+)" + _SPACE
_ID_LIST = re.compile(rb"\[(?:%b(?:,%b)*+|%b)\]" % (_ID, _ID, _SPACE))
_JSON_PART = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_COLON = re.compile(_SPACE + b":" + _SPACE)
_PAST_ONE_BYTE, _PAST_TWO_BYTES = re.compile(r"[^\x00-\xff]"), re.compile(r"[^\x00-\uffff]")
_split_list = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_split_event = msgspec.msgpack.Decoder(list[msgspec.Raw] | dict[str, msgspec.Raw]).decode


def _words(packed: Packed) -> memoryview:
    view = memoryview(packed).cast("B")
    if len(view) % 8:
        raise ValueError("expected packed 64-bit words")
    return view.cast("Q")


def _pack(words: Iterable[int]) -> bytes:
    return array("Q", words).tobytes()


def chain(parent: int, tokens: Packed, size: int, lookahead: int) -> bytes:
    """A key for each whole block: XXH64 of its tokens and the `lookahead` after it, seeded with the key before."""
    if size < 1:
        raise ValueError("a block holds at least one token")
    ids, keys = _words(tokens), []
    for end in range(size + lookahead, len(ids) + 1, size):
        parent = xxh64_intdigest(ids[end - lookahead - size : end], parent)
        keys.append(parent)
    return _pack(keys)


def parse_ids(text: Packed) -> bytes | None:
    """The numbers in a JSON list, or None unless it is a flat list of unsigned 64-bit integers."""
    text = bytes(text).strip(b" \t\r\n")
    try:
        return _pack(msgspec.json.decode(text)) if _ID_LIST.fullmatch(text) else None
    except (OverflowError, TypeError):
        return None


def cut_ids(text: Packed, field: bytes) -> tuple[bytes, bytes] | None:
    """The ids under the first top-level `field` of a JSON object, and the object with `[]` in their place.

    None if that is no list for `parse_ids`. The rest of the text is not validated.
    """
    text, depth = bytes(text), 0
    for part in _JSON_PART.finditer(text):
        depth += (part[0] in b"[{") - (part[0] in b"]}")
        if depth == 1 and part[0] == b'"%b"' % field and (colon := _COLON.match(text, part.end())):
            found = _ID_LIST.match(text, colon.end())
            if not found or (ids := parse_ids(found[0])) is None:
                return None
            return ids, text[: found.start()] + b"[]" + text[found.end() :]
    return None


def count_values(value: object, max_depth: int) -> int | None:
    """How many values a decoded JSON value holds, at any depth. None if arrays and objects nest deeper than allowed."""
    level, values = [value], 0
    for _ in range(max_depth + 1):
        if not (containers := [item for item in level if type(item) is dict or type(item) is list]):
            return values
        level = []
        for container in containers:
            level += container.values() if type(container) is dict else container
        values += len(level)
    return None


def cut_text(text: str, marks: Sequence[str], shortest: int) -> list[tuple[int, int, bytes]]:
    """Cuts before the first mark that is `shortest` characters into a piece. Returns each piece's start, end and bytes.

    Those are in units of 1, 2 or 4 bytes, as the text's widest character needs, which is how Python holds them.
    """
    if shortest < 1 or not all(marks):
        raise ValueError("a piece and a mark hold at least one character")
    search, starts = re.compile("|".join(map(re.escape, marks)) or "(?!)").search, [0]
    while found := search(text, starts[-1] + shortest):
        starts.append(found.start())
    codec = "utf-32-le" if _PAST_TWO_BYTES.search(text) else "utf-16-le" if _PAST_ONE_BYTE.search(text) else "latin-1"
    return [
        (start, end, text[start:end].encode(codec, "surrogatepass")) for start, end in pairwise([*starts, len(text)])
    ]


class SplitEvent(NamedTuple):
    rest: bytes
    """The event, with nil in place of each field below that could be read."""
    hashes: bytes | None
    parent: int | None
    tokens: bytes | None
    after: int | None
    """Where the tokens came as pairs, `tokens` has their first members and this is the last pair's second."""
    merged: int


def split_batch(payload: Packed) -> tuple[bytes, list[SplitEvent]]:
    """A msgpack batch's first element, undecoded, and its events. Raises ValueError for anything else.

    Neighbours with the same `rest` are merged if neither has tokens or a parent, as a run of removals does, or if
    each adds one block to the one before.
    """
    try:
        timestamp, raw_events, *_ = _split_list(memoryview(payload))
        events = [_split(raw) for raw in _split_list(raw_events)]
    except RecursionError:
        raise ValueError("the batch is nested too deeply") from None
    runs: list[list[SplitEvent]] = []
    for event in events:
        if runs and _continues(runs[-1][-1], event):
            runs[-1].append(event)
        else:
            runs.append([event])
    if len(runs) > MAX_EVENTS:
        raise ValueError("the batch has too many events")
    return bytes(timestamp), [_merge(run) for run in runs]


def whole_values(data: Packed, most: int) -> tuple[int, int]:
    """How many whole msgpack values `data` starts with, up to `most`, and their length."""
    unpacker, found, length = msgpack.Unpacker(), 0, 0
    unpacker.feed(data)
    with suppress(ValueError, msgpack.UnpackException):
        while found < most:
            unpacker.skip()
            found, length = found + 1, unpacker.tell()
    return found, length


def _split(raw: msgspec.Raw) -> SplitEvent:
    try:
        fields: Any = _split_event(raw)
    except ValueError:
        return SplitEvent(bytes(raw), None, None, None, None, 1)

    def take(position: int, name: str, read: Any) -> Any:
        place = name if isinstance(fields, dict) else position
        try:
            value = read(msgspec.msgpack.decode(fields[place]))
        except (LookupError, TypeError, ValueError):
            return None
        fields[place] = None
        return value

    hashes = take(1, "block_hashes", lambda items: _pack(map(_hash, _list(items))))
    parent = take(2, "parent_block_hash", _hash)
    tokens, after = take(3, "token_ids", _tokens) or (None, None)
    return SplitEvent(msgspec.msgpack.encode(fields), hashes, parent, tokens, after, 1)


def _list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError
    return value


def _integer(value: object) -> int:
    if type(value) is not int:
        raise TypeError
    return value & _WORD


def _hash(value: object) -> int:
    return int.from_bytes(value[-8:]) if isinstance(value, bytes) else _integer(value)


def _tokens(value: object) -> tuple[bytes, int | None]:
    items = _list(value)
    if not items or not isinstance(items[0], list):
        return _pack(map(_integer, items)), None
    pairs = [(_integer(first), _integer(second)) for first, second in map(_list, items)]
    return _pack(first for first, _ in pairs), pairs[-1][1]


def _continues(last: SplitEvent, event: SplitEvent) -> bool:
    if last.rest != event.rest or last.hashes is None or event.hashes is None:
        return False
    if last.tokens is None or event.tokens is None:
        return last.tokens is event.tokens and last.parent is None and event.parent is None
    return (
        len(last.hashes) == len(event.hashes) == 8
        and event.parent == _words(last.hashes)[0]
        and len(last.tokens) == len(event.tokens)
        and (last.after is None) == (event.after is None)
    )


def _merge(run: list[SplitEvent]) -> SplitEvent:
    first = run[0]
    hashes = None if first.hashes is None else b"".join(event.hashes or b"" for event in run)
    tokens = None if first.tokens is None else b"".join(event.tokens or b"" for event in run)
    return SplitEvent(first.rest, hashes, first.parent, tokens, run[-1].after, len(run))


class KeyTable:
    """Which block tables hold each key."""

    def __init__(self) -> None:
        self.blocks = 0
        """Hashes on the tables that are not retired."""
        self._holders: dict[int, Counter[int]] = {}
        self._ids = count()
        self._retired: list[tuple[int, dict[int, list[int]]]] = []

    @property
    def keys(self) -> int:
        return len(self._holders)

    def match(self, keys: Packed, tables: Sequence[int] | None = None) -> dict[int, list[int]]:
        """For each table that holds any of `keys`, its id and the runs that it holds: start, end, start, end...

        `tables` names the only ids to look at. Retired tables may be listed until they are purged. Their ids are not
        given out again before then.
        """
        edges: dict[int, list[int]] = {}
        before: set[int] = set()
        for position, key in enumerate([*_words(keys), 0]):
            holders = self._holders.get(key, Counter()).keys()
            if holders != before:
                for table in holders ^ before:
                    edges.setdefault(table, []).append(position)
                before = set(holders)
        return edges if tables is None else {table: edges[table] for table in tables if table in edges}

    def furthest(self, keys: Packed, count: int, seed: int) -> tuple[list[int], int]:
        """The `count` tables whose last runs end latest, and the latest end among the others, or 0.

        `seed` draws lots among ties, though not the same lots as in the native module.
        """
        draw = random.Random(seed).random
        ends = sorted(((runs[-1], draw(), table) for table, runs in self.match(keys).items()), reverse=True)
        return [table for _, _, table in ends[:count]], ends[count][0] if len(ends) > count else 0

    def tidy(self, budget: int) -> bool:
        """Purges about `budget` blocks of retired tables, and tells whether any are left."""
        while self._retired and budget > 0:
            table, entries = self._retired[-1]
            if entries:
                self._unlist(table, entries.popitem()[1][0])
                budget -= 20  # A block costs that many times what it does in the native module.
            else:
                self._retired.pop()
        return bool(self._retired)

    def _unlist(self, table: int, key: int) -> None:
        holders = self._holders[key]
        holders[table] -= 1
        if not holders[table]:
            del holders[table]
        if not holders:
            del self._holders[key]


class BlockTable:
    """A set of blocks: each engine hash, its key and its number of copies. Several hashes may share a key."""

    def __init__(self, key_table: KeyTable) -> None:
        self.id = next(key_table._ids)
        self._key_table = key_table
        self._entries: dict[int, list[int]] = {}
        self._retired = False

    def __len__(self) -> int:
        return len(self._entries)

    def store(self, hashes: Packed, keys: Packed, copies: "Packed | None" = None) -> None:
        """Adds a copy of each block, or as many as `copies` says. Key 0 is skipped. A known hash keeps its key."""
        new_hashes, new_keys = _words(hashes), _words(keys)
        counts = [1] * len(new_keys) if copies is None else _words(copies)
        if self._retired or not len(new_hashes) == len(new_keys) == len(counts):
            raise ValueError("the table is retired, or the lists differ in length")
        for engine_hash, key, added in zip(new_hashes, new_keys, counts, strict=True):
            if not key or not added:
                continue
            if engine_hash not in self._entries:
                self._entries[engine_hash] = [key, 0]
                self._key_table._holders.setdefault(key, Counter())[self.id] += 1
                self._key_table.blocks += 1
            self._entries[engine_hash][1] = min(self._entries[engine_hash][1] + added, 2**32)
        # Purging keeps pace with storing, so that memory is bounded even if nobody tidies.
        self._key_table.tidy(40 * len(new_keys))

    def remove(self, hashes: Packed) -> int:
        """Takes away one copy of each block, and tells how many were not there."""
        missing = 0
        for engine_hash in _words(hashes):
            if (entry := self._entries.get(engine_hash)) is None:
                missing += 1
            elif entry[1] > 1:
                entry[1] -= 1
            else:
                del self._entries[engine_hash]
                self._key_table._unlist(self.id, entry[0])
                self._key_table.blocks -= 1
        return missing

    def dump(self) -> tuple[bytes, bytes, bytes]:
        """The arguments of a `store` that would rebuild this table, in no set order."""
        entries = self._entries.values()
        return _pack(self._entries), _pack(key for key, _ in entries), _pack(copies for _, copies in entries)

    def retire(self) -> None:
        """Empties the table for good, at once. The key table purges its keys later."""
        if not self._retired:
            self._key_table.blocks -= len(self._entries)
            self._key_table._retired.append((self.id, self._entries))
            self._entries, self._retired = {}, True


def key_of(tables: Sequence[BlockTable], engine_hash: int) -> int:
    """The hash's key on the first table that has it, or 0."""
    return next((table._entries[engine_hash][0] for table in tables if engine_hash in table._entries), 0)


def keys_of(tables: Sequence[BlockTable], hashes: Packed) -> bytes:
    return _pack(key_of(tables, engine_hash) for engine_hash in _words(hashes))
