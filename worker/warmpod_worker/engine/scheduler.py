"""Continuous batching: which tokens of which sequences the next step computes."""

from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from warmpod_worker.engine.cache import Cache
from warmpod_worker.engine.sequence import Adapter, FinishReason, Sequence


@dataclass(slots=True)
class Batch:
    """One step's work. Each sequence's tokens start at its `computed`."""

    decodes: list[Sequence] = field(default_factory=list)
    """These compute one token each."""
    prefills: list[tuple[Sequence, int]] = field(default_factory=list)
    """These compute the given number of tokens, in the order in which they were admitted."""
    transfers: list[Sequence] = field(default_factory=list)
    """These have been given room for a prompt from another pod. They compute nothing until `Scheduler.received`."""
    decode_context: int = 0
    """The summed length of `decodes`."""
    adapter_loads: int = 0
    max_steps: int = 1
    """How often this step can repeat before a sequence ends or memory runs out, if no request arrives."""

    def __bool__(self) -> bool:
        return bool(self.decodes or self.prefills)

    def sampled(self) -> list[Sequence]:
        """The sequences that get a new token from this step."""
        return self.decodes + [
            sequence for sequence, count in self.prefills if sequence.computed + count == len(sequence.tokens)
        ]


class Scheduler:
    """First come, first served. When memory runs out, the newest sequence is preempted and later computed again.

    Calls alternate: `schedule`, then `complete` or `fast_forward`. Only `add`, `received` and `unpin` may come
    between them.
    """

    def __init__(
        self,
        cache: Cache,
        *,
        max_sequences: int = 256,
        prefill_tokens: int = 8192,
        max_adapters: int | None = None,
    ) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.receiving: list[Sequence] = []
        self.pinned: set[Sequence] = set()
        self.preemptions = 0
        self._max_sequences = max_sequences
        self._prefill_tokens = prefill_tokens
        self._max_adapters = max_adapters
        self._resident: OrderedDict[Adapter, None] = OrderedDict()
        self._running_adapters: Counter[Adapter | None] = Counter()

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence. Its output is cut where the cache could not hold it even alone."""
        if not 0 < len(sequence.tokens) <= self.cache.longest_sequence:
            raise ValueError(f"a prompt has 1 to {self.cache.longest_sequence} tokens, not {len(sequence.tokens)}")
        # The last token of the output is never computed, and takes no room.
        sequence.max_length = min(sequence.max_length, self.cache.longest_sequence + 1)
        self.waiting.append(sequence)

    def stop(self, sequence: Sequence, reason: FinishReason = "abort") -> None:
        """Ends a sequence early, wherever it is."""
        if sequence.finish_reason is None:
            sequence.finish_reason = reason
            if not sequence.blocks:
                self.waiting.remove(sequence)
            elif sequence.keeps_blocks and reason != "abort":
                self._unseat(sequence)
                self.pinned.add(sequence)
            else:
                self._vacate(sequence)

    def received(self, sequence: Sequence) -> None:
        """Its transfer has ended. It computes its last prompt token again, to get logits."""
        sequence.is_remote = False

    def unpin(self, sequence: Sequence) -> None:
        if sequence in self.pinned:
            self.pinned.remove(sequence)
            self.cache.release(sequence)

    def forget_adapter(self, adapter: Adapter) -> None:
        """Drops all that is kept for an adapter that no sequence uses any more."""
        self._resident.pop(adapter, None)
        del self._running_adapters[adapter]
        self.cache.evict_adapter(adapter)

    def schedule(self) -> Batch:
        batch, budget, preemptions = Batch(), self._prefill_tokens, self.preemptions
        block_size = self.cache.block_size
        for sequence in [each for each in self.receiving if not each.is_remote]:
            self.receiving.remove(sequence)
            self.running.append(sequence)
            sequence.computed = len(sequence.tokens) - 1
        # Preemption shortens the list from its end, which this loop has not reached yet.
        for sequence in self.running:
            length = len(sequence.tokens)
            if length > sequence.prompt_length and length - sequence.computed == 1:
                if length > len(sequence.blocks) * block_size and not self._make_room(sequence):
                    break
                batch.decodes.append(sequence)
                batch.decode_context += length
            elif budget:
                budget -= self._prefill(batch, sequence, budget)
        if self.preemptions == preemptions:
            self._admit(batch, budget)
            if batch.decodes and not batch.prefills:
                batch.max_steps = self._steady_steps(batch.decodes)
        return batch

    def complete(self, batch: Batch, tokens: Iterable[int]) -> list[Sequence]:
        """Records one step, given a token for each of `batch.sampled()`. Returns those sequences."""
        sampled = self._end_prefills(batch)
        for sequence, token in zip(sampled, tokens, strict=True):
            sequence.tokens.append(token)
            self._advance(sequence, token in sequence.stop_tokens)
        return sampled

    def fast_forward(self, batch: Batch, steps: int = 1) -> list[Sequence]:
        """Records 1 to `batch.max_steps` steps at once, with scripted output. Returns the sequences that got some."""
        if not 1 <= steps <= batch.max_steps:
            raise ValueError(f"this batch can run for 1 to {batch.max_steps} steps, not {steps}")
        sampled = self._end_prefills(batch)
        block_size = self.cache.block_size
        for sequence in sampled:
            tokens = sequence.tokens
            length = len(tokens)
            if length + steps - 1 > len(sequence.blocks) * block_size:
                self.cache.grow(sequence, length + steps - 1)
            if sequence.script is None:
                tokens.frombytes(bytes(tokens.itemsize * steps))
            else:
                done = length - sequence.prompt_length
                tokens += (sequence.script[done : done + steps] + array("Q", bytes(8 * steps)))[:steps]
        # Blocks are freed last. Freed earlier, they would prevent evictions that single steps would make.
        for sequence in sampled:
            self._advance(sequence, stopped=False)
        return sampled

    def _end_prefills(self, batch: Batch) -> list[Sequence]:
        sampled = batch.sampled()
        for sequence, count in batch.prefills:
            sequence.computed += count
            sequence.copy_from = None
        return sampled

    def _advance(self, sequence: Sequence, stopped: bool) -> None:
        sequence.computed = computed = len(sequence.tokens) - 1
        if computed // self.cache.block_size > sequence.sealed:
            self.cache.seal(sequence, computed)
        if stopped or computed + 1 >= sequence.max_length:
            self.stop(sequence, "stop" if stopped else "length")

    def _prefill(self, batch: Batch, sequence: Sequence, budget: int) -> int:
        count = min(len(sequence.tokens) - sequence.computed, budget)
        batch.prefills.append((sequence, count))
        # Sealed before they are computed, so that a burst with one prefix computes it once.
        self.cache.seal(sequence, sequence.computed + count)
        return count

    def _make_room(self, sequence: Sequence) -> bool:
        """Grows a sequence by preempting newer ones. False if it had to be preempted itself."""
        while not self.cache.can_grow(sequence, len(sequence.tokens)):
            victim = self.running[-1]
            self._vacate(victim)
            self.waiting.appendleft(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        self.cache.grow(sequence, len(sequence.tokens))
        return True

    def _vacate(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        self.cache.release(sequence)
        sequence.computed = sequence.sealed = 0

    def _unseat(self, sequence: Sequence) -> None:
        (self.receiving if sequence in self.receiving else self.running).remove(sequence)
        self._running_adapters[sequence.adapter] -= 1

    def _admit(self, batch: Batch, budget: int) -> None:
        passed_over = []
        while self.waiting and budget and len(self.running) + len(self.receiving) < self._max_sequences:
            sequence = self.waiting[0]
            if not self._has_seat(sequence.adapter):
                passed_over.append(self.waiting.popleft())
                continue
            if not self.cache.admit(sequence):
                break
            (self.receiving if sequence.is_remote else self.running).append(self.waiting.popleft())
            self._seat(batch, sequence.adapter)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
            if sequence.is_remote:
                batch.transfers.append(sequence)
            else:
                budget -= self._prefill(batch, sequence, budget)
        self.waiting.extendleft(reversed(passed_over))

    def _has_seat(self, adapter: Adapter | None) -> bool:
        if adapter is None or adapter in self._resident or len(self._resident) != self._max_adapters:
            return True
        return not all(self._running_adapters[resident] for resident in self._resident)

    def _seat(self, batch: Batch, adapter: Adapter | None) -> None:
        self._running_adapters[adapter] += 1
        if adapter is None:
            return
        if adapter not in self._resident:
            if len(self._resident) == self._max_adapters:
                del self._resident[next(old for old in self._resident if not self._running_adapters[old])]
            self._resident[adapter] = None
            batch.adapter_loads += 1
        self._resident.move_to_end(adapter)

    def _steady_steps(self, decodes: list[Sequence]) -> int:
        steps = min([sequence.max_length - len(sequence.tokens) for sequence in decodes])
        free, needed = self.cache.free_blocks, self.cache.blocks_needed
        if len(decodes) * (steps // self.cache.block_size + 1) > free:
            while steps > 1 and sum(needed(each, len(each.tokens) + steps - 1) for each in decodes) > free:
                steps //= 2
        return steps
