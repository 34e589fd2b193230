"""The engines' rules for a cache hit, applied to the runs of a prompt's blocks that a publisher holds."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from warmpod_indexer.index.events import GPU, Place
from warmpod_indexer.index.layout import Group, Layout
from warmpod_indexer.index.tables import CacheTables

Runs = Sequence[int]
"""Block positions: start, end, start, end..."""
Matches = Callable[[int], Mapping[int, Runs]]
"""For a stride, the runs on each table."""

_TIERS = {"cpu_pinned": "cpu", "fs": "storage", "obj": "storage", "disk": "storage", "external": "storage"}
_NEAREST_FIRST = {"cpu": 0, "storage": 1}
_LLM_D_WEIGHTS = {"cpu": 0.8}


class GroupRule(NamedTuple):
    """What one group needs from one table."""

    table: int | None
    stride: int
    block_size: int
    blocks_needed: int | None

    def runs(self, matches: Matches) -> Runs:
        return () if self.table is None else matches(self.stride).get(self.table, ())

    def longest_hit(self, runs: Runs, start: int, limit: int, alignment: int) -> int:
        """The most tokens up to `limit` that this group can serve, if those before `start` are cached."""
        size = self.block_size
        if self.blocks_needed is None:
            tokens = min(_end_of_run(runs, start // size) * size, limit)
            return tokens - tokens % alignment
        for number in range(len(runs) - 2, -1, -2):
            tokens = min(runs[number + 1] * size, limit)
            tokens -= tokens % alignment
            if runs[number] == 0 or tokens // size - runs[number] >= self.blocks_needed:
                return tokens
        return 0


class Tier(NamedTuple):
    name: str
    rules: list[GroupRule]
    chunk: int
    """A hit ends on a multiple of this, and a tier is used only if it adds that many tokens."""
    recomputes_last_token: bool

    def longest_hit(self, matches: Matches, start: int, prompt_tokens: int) -> int:
        """The longest hit that all groups accept. A window may refuse a shorter hit, so this repeats until stable."""
        asked = [(rule, rule.runs(matches)) for rule in self.rules]
        hit = prompt_tokens - self.recomputes_last_token
        while hit > start:
            before = hit
            for rule, runs in asked:
                hit = rule.longest_hit(runs, start - start % self.chunk, hit, self.chunk)
            if hit == before or len(asked) == 1:
                break
        return max(hit, start)


class HitRules:
    """One publisher's rules. They hold for as long as its tables' version does."""

    def __init__(self, layout: Layout, tables: CacheTables) -> None:
        self.version = tables.version
        self._layout = layout
        self._tables = tables
        self.only_table: int | None = None
        """Set where the hit is simply this table's run from block 0."""
        if len(tables.by_place) == len(layout.groups) == 1:
            ((number, group),) = layout.groups.items()
            sized = tables.by_place.get(Place(GPU, "", number))
            if sized is not None and sized.stride == 1 and group.needs_all:
                self.only_table = sized.blocks.id

    @cached_property
    def _gpu(self) -> Tier:
        return _tier(GPU, "", self._layout, self._tables)

    @cached_property
    def _offloads(self) -> list[Tier]:
        offloads = {place[:2] for place in self._tables.by_place if place.medium != GPU}
        tiers = [_tier(medium, owner, self._layout, self._tables) for medium, owner in sorted(offloads)]
        return sorted(tiers, key=lambda tier: _NEAREST_FIRST.get(tier.name, 2))

    def hit(self, matches: Matches, prompt_tokens: int, exact: bool) -> dict[str, int]:
        """The tokens that each tier adds to the hit."""
        if not self._tables.by_place:
            return {}
        total = self._gpu.longest_hit(matches, 0, prompt_tokens)
        tiers = {GPU: total} if total else {}
        gained = True
        while gained:
            gained = False
            for tier in self._offloads:
                reach = tier.longest_hit(matches, total, prompt_tokens)
                if reach - total < tier.chunk:
                    continue
                if not exact:
                    # The GPU may hold more than is listed, and leave the last chunk too little to gain.
                    reach -= max(0, tier.chunk - self._gpu.chunk)
                tiers[tier.name] = tiers.get(tier.name, 0) + reach - total
                total, gained = reach, len(self._offloads) > 1
        return tiers

    def weighted_tokens(self, matches: Matches) -> float:
        """llm-d's walk: from block 0 to the first that is nowhere, each with its best tier's weight."""
        held = [
            (_LLM_D_WEIGHTS.get(tier.name, 1.0), [edge * rule.block_size for edge in rule.runs(matches)])
            for tier in (self._gpu, *self._offloads)
            for rule in tier.rules
        ]
        position, total = 0, 0.0
        for edge in sorted({edge for _, runs in held for edge in runs} - {0}):
            weights = [weight for weight, runs in held if _end_of_run(runs, position) > position]
            if not weights:
                break
            total += max(weights) * (edge - position)
            position = edge
        return total


def _tier(medium: str, owner: str, layout: Layout, tables: CacheTables) -> Tier:
    rules, unit = [], layout.unit or 1
    for number, group in (layout.groups or {0: Group(unit)}).items():
        sized = tables.by_place.get(Place(medium, owner, number))
        if sized is None:
            rules.append(GroupRule(None, 1, unit, None))
        else:
            rules.append(
                GroupRule(sized.blocks.id, sized.stride, sized.block_size, group.blocks_needed(sized.block_size))
            )
    rules.sort(key=lambda rule: rule.blocks_needed is not None)
    chunk = math.lcm(layout.alignment, tables.chunks.get((medium, owner)) or 1, *(rule.block_size for rule in rules))
    return Tier(_TIERS.get(medium, medium), rules, chunk, medium == GPU or tables.engine.is_tree_tier(medium))


def _end_of_run(runs: Runs, position: int) -> int:
    """Where the run that holds `position` ends, or `position` itself if none does."""
    number = bisect_right(runs, position)
    return runs[number] if number % 2 else position
