"""What the router knows of prefixes from its own routing, before or without the pods' events."""

from collections import OrderedDict, deque

from warmpod_indexer.engines.slots import SlotCache, SlotLayout
from warmpod_router.scheduling.state.prefix_tree import Keys, Node, PrefixTree
from warmpod_router.scheduling.state.target import Target

EVENT_GRACE_SECONDS = 1.0
"""How long after a prefill its events may still be on their way."""
_ASSUMED_CACHE_TOKENS = 1_000_000
_KEY_BYTES, _PROMPT_BYTES = 8, 1000


class PrefixMemory:
    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.max_estimated_bytes = 64 * 2**20
        self.estimated_bytes = 0
        self.in_flight: PrefixTree[Target] = PrefixTree()
        """The prompts of running requests, which their pods cannot evict."""
        self.unannounced: PrefixTree[Target] = PrefixTree()
        """The prompts whose events may not have arrived."""
        self.estimated: PrefixTree[Target] = PrefixTree()
        """A model of the caches whose events do not tell all."""
        self.slots: dict[Target, SlotCache] = {}
        """For the targets whose caches are made of slots. Their hits come from here alone."""
        self._fading: deque[tuple[float, Node[Target], Target]] = deque()
        self._recent: dict[Target, OrderedDict[Node[Target], bool]] = {}
        """The chains in `estimated`, oldest first, and whether each is unlisted."""

    def set_slots(self, target: Target, layout: SlotLayout | None) -> None:
        if layout is None:
            self.slots.pop(target, None)
        elif target not in self.slots or self.slots[target].layout != layout:
            self.slots[target] = SlotCache(layout)

    def fade(self, handle: Node[Target], target: Target, now: float) -> None:
        """Drops a chain from `unannounced` once its events have had time to arrive."""
        self._fading.append((now + EVENT_GRACE_SECONDS, handle, target))

    def expire(self, now: float) -> None:
        while self._fading and self._fading[0][0] <= now:
            _, handle, target = self._fading.popleft()
            self.unannounced.remove(handle, target)

    def estimate(self, keys: Keys, target: Target, unlisted: bool | None = None) -> None:
        """Takes a prompt to be cached until newer ones have filled the target's cache.

        `unlisted` tells whether the pod reported a longer hit than the index had, if it reported one.
        """
        if not keys:
            return
        is_new, recent = target not in self._recent, self._recent.setdefault(target, OrderedDict())
        before = self._bytes_of(target)
        handle = self.estimated.add(keys, target)
        if handle in recent:
            self.estimated.remove(handle, target)
            recent.move_to_end(handle)
        recent[handle] = bool(unlisted)
        earlier = handle.parent if unlisted is False else None
        while earlier is not None:  # The index has caught up with the turns before this one too.
            if earlier in recent:
                recent[earlier] = False
            earlier = earlier.parent
        self.estimated_bytes += self._bytes_of(target) - before
        for each in self._recent if is_new else (target,):  # A new target makes every share smaller.
            self._evict(each)

    def unlisted_blocks(self, path: list[tuple[int, Node[Target]]], target: Target) -> int:
        """How much of a path in `estimated` lies on an unlisted prompt, which events may never confirm or refute."""
        recent = self._recent.get(target)
        return next((depth for depth, node in reversed(path) if recent and recent.get(node)), 0)

    def forget(self, target: Target) -> None:
        self.set_slots(target, None)
        self.estimated_bytes -= self._bytes_of(target)
        for handle in self._recent.pop(target, ()):
            self.estimated.remove(handle, target)

    def _evict(self, target: Target) -> None:
        recent, before = self._recent[target], self._bytes_of(target)
        most_blocks = (target.cache_tokens or _ASSUMED_CACHE_TOKENS) // self.block_size
        most_bytes = self.max_estimated_bytes // len(self._recent)
        while self._bytes_of(target) > most_bytes or (len(recent) > 1 and self.estimated.blocks[target] > most_blocks):
            self.estimated.remove(recent.popitem(last=False)[0], target)
        self.estimated_bytes += self._bytes_of(target) - before

    def _bytes_of(self, target: Target) -> int:
        return _KEY_BYTES * self.estimated.blocks.get(target, 0) + _PROMPT_BYTES * len(self._recent.get(target, ()))
