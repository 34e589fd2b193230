"""The prefixes that requests have lately asked for: when, who holds them, and how likely they are to come again."""

import sys
from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from warmpod_indexer.prompt import Prompt, TokenIds
from warmpod_router.scheduling.state.prefix_tree import Keys, common_length
from warmpod_router.scheduling.state.target import Target

HORIZON_SECONDS = 900.0
"""A prefix that has not been used for this long is forgotten."""
_SAMPLE_TOKENS = 128
_MOST_RUNS, _MOST_KEYS = 2**16, 2**22
_TAIL_TOKENS = 1024  # The end of a prompt that its next turn may write differently.
_AGES = (2.0, 4.0, 8.0, 15.0, 30.0, 60.0, 120.0, 240.0, 480.0)
_REMEMBERED_REQUESTS = 4096
_SHARED_SECONDS = 10.0
TOKEN_BYTES = 4


class ReturnOdds:
    """How often a prefix that has been idle for a time was used again."""

    def __init__(self) -> None:
        self._left = 1.0
        self._returns = [0.0] * (len(_AGES) + 1)

    def left(self) -> None:
        self._left += 1
        if self._left > _REMEMBERED_REQUESTS:
            self._left, self._returns = self._left / 2, [count / 2 for count in self._returns]

    def returned(self, idle_seconds: float) -> None:
        self._returns[bisect_right(_AGES, idle_seconds)] += 1

    def chance(self, idle_seconds: float) -> float:
        age = bisect_right(_AGES, idle_seconds)
        later = sum(self._returns[age:]) + 0.5 ** (age + 1)  # Without evidence, the newer is the likelier.
        return later / max(later, self._left - sum(self._returns[:age]))


@dataclass(slots=True, eq=False)
class Turn:
    """One request."""

    leg: int
    at: float
    odds: ReturnOdds
    is_first: bool
    """Whether it continues no earlier request."""
    holders: dict[Target, int]
    """The few targets that hold the most of its prompt, each with that many tokens."""
    may_split: bool = False
    served_by: tuple[Target, ...] = ()
    prompt: Prompt | None = None
    """Its model and salt, if its token ids are kept."""


@dataclass(slots=True, eq=False)
class Run:
    """The tokens from `start` to `end` of some prompts. A run without children is a conversation."""

    keys: Keys
    start: int
    end: int
    parent: "Run | None"
    turn: Turn
    """The latest request that had it."""
    children: "dict[int, Run]" = field(default_factory=dict)
    uses: int = 1
    repeats: int = 0
    """The prompts that have ended with it, since it last grew."""
    token_ids: bytes = field(default=b"", repr=False)

    def chance(self, now: float) -> float:
        """That it is used again."""
        idle = now - self.turn.at
        if self.is_shared:  # New conversations will use it, whatever becomes of the last one.
            return self.uses / (self.uses + 1 + idle / _SHARED_SECONDS)
        return self.turn.odds.chance(idle)

    @property
    def is_shared(self) -> bool:
        """Two branches may be one conversation that rewrote its end."""
        return len(self.children) + self.repeats > 2

    @property
    def has_ids(self) -> bool:
        """Whether the token ids of its whole prefix are kept."""
        return all(len(each.token_ids) == TOKEN_BYTES * (each.end - each.start) for each in self._from_root())

    def prefix_ids(self) -> TokenIds:
        ids = array("Q", bytes(8 * self.end))
        _low_words(ids)[:] = memoryview(b"".join([each.token_ids for each in self._from_root()])).cast("I")
        return ids

    def _from_root(self) -> list["Run"]:
        runs = [self]
        while (parent := runs[-1].parent) is not None:
            runs.append(parent)
        return runs[::-1]


class RecentPrefixes:
    """A radix tree over one key in every 128 tokens. Its cost grows with the forks along a prompt."""

    def __init__(self, block_size: int, max_token_bytes: int = 0) -> None:
        self._stride = max(1, _SAMPLE_TOKENS // block_size)
        self._unit = self._stride * block_size
        self._roots: dict[int, Run] = {}
        self._runs: OrderedDict[Run, None] = OrderedDict()
        """Least recently used first, so a run comes after its children."""
        self._with_ids: OrderedDict[Run, None] = OrderedDict()
        self._keys = self.token_bytes = 0
        self._max_token_bytes = max_token_bytes

    def __len__(self) -> int:
        return len(self._runs)

    def __contains__(self, run: Run) -> bool:
        return run in self._runs

    def newest_first(self) -> Iterator[Run]:
        return reversed(self._runs)

    def find(self, keys: Keys) -> "RecentMatch":
        sampled, path = keys[self._stride - 1 :: self._stride], list[tuple[Run, int]]()
        children, depth = self._roots, 0
        while depth < len(sampled) and (run := children.get(sampled[depth])):
            depth += common_length(run.keys, sampled, depth)
            path.append((run, depth * self._unit))
            children = run.children if depth * self._unit == run.end else {}
        return RecentMatch(sampled, path)

    def add(self, found: "RecentMatch", turn: Turn, prompt: Prompt | None) -> None:
        """`prompt` is given if its token ids are to be kept."""
        runs, known, end = [run for run, _ in found.path], found.tokens, len(found.sampled) * self._unit
        if runs and known < (last := runs[-1]).end:
            if last.children or end <= last.end or last.end - known > min(_TAIL_TOKENS, known // 16):
                runs[-1] = self._split(last, known)
            else:
                self._cut(last, known)
        if known < end:
            rest = found.sampled[known // self._unit :]
            self._keys += len(rest)
            if runs and not (last := runs[-1]).children:
                last.keys, last.end, last.repeats = last.keys + rest, end, 0
            else:
                parent = runs[-1] if runs else None
                runs.append(Run(rest, known, end, parent, turn, uses=0))
                self._siblings(runs[-1])[rest[0]] = runs[-1]
        elif runs:
            runs[-1].repeats += 1
        for run in reversed(runs):
            run.turn, run.uses = turn, run.uses + 1
            self._runs[run] = None
            self._runs.move_to_end(run)
            if prompt is not None:
                self._keep_ids(run, prompt)
        if prompt is not None:
            turn.prompt = Prompt(prompt.model, array("Q"), prompt.salt)
        self.expire(turn.at)

    def expire(self, now: float) -> None:
        while self._runs:
            run = next(iter(self._runs))
            if now - run.turn.at < HORIZON_SECONDS and len(self._runs) <= _MOST_RUNS and self._keys <= _MOST_KEYS:
                break
            self._remove(run)
        while self.token_bytes > self._max_token_bytes:
            self._set_ids(next(iter(self._with_ids)), b"")

    def _siblings(self, run: Run) -> dict[int, Run]:
        return run.parent.children if run.parent else self._roots

    def _split(self, run: Run, at: int) -> Run:
        """Returns the new first part. The second keeps its place among the least recently used."""
        count, ids = (at - run.start) // self._unit, run.token_ids
        head = Run(run.keys[:count], run.start, at, run.parent, run.turn, {run.keys[count]: run}, run.uses)
        self._siblings(run)[head.keys[0]] = head
        self._set_ids(head, ids[: TOKEN_BYTES * (at - run.start)])
        self._set_ids(run, ids[TOKEN_BYTES * (at - run.start) :])
        run.keys, run.start, run.parent = run.keys[count:], at, head
        return head

    def _cut(self, run: Run, at: int) -> None:
        self._keys -= (run.end - at) // self._unit
        run.keys, run.end = run.keys[: (at - run.start) // self._unit], at
        self._set_ids(run, run.token_ids[: TOKEN_BYTES * (at - run.start)])

    def _remove(self, run: Run) -> None:
        for each in [run, *_descendants(run)]:
            self._keys -= len(each.keys)
            self._set_ids(each, b"")
            del self._runs[each]
        del self._siblings(run)[run.keys[0]]
        if (parent := run.parent) and len(parent.children) == 1:
            (child,) = parent.children.values()
            if child.turn is parent.turn:
                self._join(parent, child)

    def _join(self, parent: Run, child: Run) -> None:
        """Without this, a conversation that often rewrites its end would become a long chain."""
        whole = len(parent.token_ids) == TOKEN_BYTES * (parent.end - parent.start)
        self._set_ids(child, parent.token_ids + child.token_ids * whole)
        self._set_ids(parent, b"")
        self._siblings(parent)[parent.keys[0]] = child
        child.keys, child.start, child.parent = parent.keys + child.keys, parent.start, parent.parent
        del self._runs[parent]

    def _keep_ids(self, run: Run, prompt: Prompt) -> None:
        if (kept := run.start + len(run.token_ids) // TOKEN_BYTES) < run.end:
            self._set_ids(run, run.token_ids + _low_words(prompt.tokens)[kept : run.end].tobytes())
        self._with_ids.move_to_end(run)

    def _set_ids(self, run: Run, ids: bytes) -> None:
        self.token_bytes += len(ids) - len(run.token_ids)
        run.token_ids = ids
        if ids:
            self._with_ids[run] = None
        else:
            self._with_ids.pop(run, None)


@dataclass(slots=True)
class RecentMatch:
    sampled: Keys
    path: list[tuple[Run, int]]
    """The runs that a prompt enters, each with the tokens that match up to there."""

    @property
    def tokens(self) -> int:
        return self.path[-1][1] if self.path else 0

    @property
    def continued(self) -> Turn | None:
        """The request that the prompt mostly repeats."""
        if not self.path:
            return None
        run, tokens = self.path[-1]
        return run.turn if not run.children and 2 * tokens > run.start + run.end else None


def _descendants(run: Run) -> Iterator[Run]:
    waiting = list(run.children.values())
    while waiting:
        yield (each := waiting.pop())
        waiting += each.children.values()


def _low_words(tokens: TokenIds) -> memoryview:
    """The ids of text fit in 32 bits."""
    return memoryview(tokens).cast("B").cast("I")[sys.byteorder == "big" :: 2]
