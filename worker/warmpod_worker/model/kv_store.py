"""The memory behind the two cache layouts, and attention over it.

Queries are [tokens, heads, size]. New keys and values come stacked, as [tokens, 2, KV heads, size].
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from warmpod_worker.engine.cache import Cache
from warmpod_worker.engine.sequence import Sequence
from warmpod_worker.model.kv_layout import KVLayout, LayerKV

# On a CPU the copy should still be in the processor's cache when attention reads it. A GPU wants few, large calls.
_MOST_GATHERED_TOKENS = {"cpu": 2048, "cuda": 65536}


class SequenceSlots(NamedTuple):
    """The tokens of one sequence that a step computes: positions `start` to `end`, in the batch from `row` on."""

    sequence: Sequence
    start: int
    end: int
    row: int

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.end - self.start)

    def first_visible(self, window: int | None) -> int:
        return max(0, self.start - window + 1) if window else 0


class KVStore(ABC):
    @abstractmethod
    def begin(self, spans: list[SequenceSlots]) -> None:
        """Prepares for a step."""

    @abstractmethod
    def attend(self, layer: LayerKV, queries: Tensor, new: Tensor | None, scale: float) -> Tensor:
        """Stores `new`, which a sharing layer does not have, and returns attention in the shape of `queries`."""


class _Gather(NamedTuple):
    """Sequences with equally many queries, padded to one length, for one call of attention."""

    rows: Tensor
    slots: Tensor
    mask: Tensor | None


class PagedStore(KVStore):
    """One pool for all sequences. Attention gathers each sequence's blocks into a temporary copy."""

    def __init__(self, layout: KVLayout, cache: Cache, device: torch.device) -> None:
        tokens = cache.num_blocks * cache.block_size
        self.buffers = {
            layer.name: torch.empty(tokens, 2, layer.heads, layer.head_size, dtype=layout.dtype, device=device)
            for layer in layout.owners
        }
        self._windows = {layer.window for layer in layout.layers}
        self._block_size = cache.block_size
        self._scratch = torch.empty(0, dtype=layout.dtype, device=device)
        self._dtype, self._device = layout.dtype, device

    def begin(self, spans: list[SequenceSlots]) -> None:
        slots = {span: self._slots(span) for span in spans}
        self._written = torch.cat([slots[span][span.start :] for span in spans]).to(self._device)
        most = _MOST_GATHERED_TOKENS[self._device.type]
        self._gathers = {
            window: [self._gather(group, slots, window) for group in _groups(spans, window, most)]
            for window in self._windows
        }

    def attend(self, layer: LayerKV, queries: Tensor, new: Tensor | None, scale: float) -> Tensor:
        buffer, output = self.buffers[layer.source], torch.empty_like(queries)
        if new is not None:
            buffer.index_copy_(0, self._written, new)
        for rows, slots, mask in self._gathers[layer.window]:
            cached = self._read(buffer, slots).permute(2, 0, 3, 1, 4)
            output[rows] = _attention(queries[rows], cached[0], cached[1], mask, scale)
        return output

    def _read(self, buffer: Tensor, slots: Tensor) -> Tensor:
        """Reuses one piece of memory, since fresh pages cost more than the copy."""
        size = slots.numel() * buffer.stride(0)
        if size > len(self._scratch):
            self._scratch = self._scratch.new_empty(2 * size)
        copy = self._scratch[:size].view(-1, *buffer.shape[1:])
        return torch.index_select(buffer, 0, slots.view(-1), out=copy).view(*slots.shape, *buffer.shape[1:])

    def _slots(self, span: SequenceSlots) -> Tensor:
        starts = torch.tensor([block.id * self._block_size for block in span.sequence.blocks])
        return (starts[:, None] + torch.arange(self._block_size)).view(-1)[: span.end]

    def _gather(self, group: list[SequenceSlots], slots: dict[SequenceSlots, Tensor], window: int | None) -> _Gather:
        rows = torch.tensor([range(span.rows.start, span.rows.stop) for span in group], device=self._device)
        seen = [slots[span][span.first_visible(window) :] for span in group]
        if len(group) == 1:
            return _Gather(rows, seen[0][None].to(self._device), _mask(group[0], window, self._dtype, self._device))
        # Padding repeats a slot of the same sequence: unwritten memory may hold NaN, which no mask would hide.
        width = len(seen[0])
        padded = torch.stack([torch.cat((each, each[:1].expand(width - len(each)))) for each in seen])
        visible = torch.arange(width) < torch.tensor([len(each) for each in seen])[:, None]
        return _Gather(rows, padded.to(self._device), _additive(visible[:, None, None], self._dtype, self._device))


class SlotStore(KVStore):
    """A contiguous buffer for each slot. Attention reads it in place, one sequence at a time."""

    def __init__(self, layout: KVLayout, cache: Cache, device: torch.device) -> None:
        self._blocks_per_slot = cache.longest_sequence // cache.block_size
        slots, length = cache.num_blocks // self._blocks_per_slot, cache.longest_sequence
        self.buffers = {
            layer.name: torch.empty(slots, 2, layer.heads, length, layer.head_size, dtype=layout.dtype, device=device)
            for layer in layout.owners
        }
        self._windows = {layer.window for layer in layout.layers}
        self._dtype, self._device = layout.dtype, device

    def begin(self, spans: list[SequenceSlots]) -> None:
        self._spans = spans
        self._masks = {
            window: [_mask(span, window, self._dtype, self._device) for span in spans] for window in self._windows
        }

    def attend(self, layer: LayerKV, queries: Tensor, new: Tensor | None, scale: float) -> Tensor:
        buffer, outputs = self.buffers[layer.source], []
        # In the order of admission, since a later sequence may copy from this slot, or take over the source.
        for span, mask in zip(self._spans, self._masks[layer.window], strict=True):
            slot, source = buffer[span.sequence.blocks[0].id // self._blocks_per_slot], span.sequence.copy_from
            if new is not None:
                if source is not None:
                    slot[:, :, : span.start] = buffer[source.id // self._blocks_per_slot, :, :, : span.start]
                slot[:, :, span.start : span.end] = new[span.rows].permute(1, 2, 0, 3)
            keys, values = slot[:, None, :, span.first_visible(layer.window) : span.end].unbind()
            outputs.append(_attention(queries[None, span.rows], keys, values, mask, scale))
        return torch.cat(outputs, dim=1)[0]


def _groups(spans: list[SequenceSlots], window: int | None, most_tokens: int) -> Iterator[list[SequenceSlots]]:
    """Each prefill alone, and decodes of similar length together, longest first, so that little is padding."""

    def length(span: SequenceSlots) -> int:
        return span.end - span.first_visible(window)

    yield from ([span] for span in spans if span.end - span.start > 1)
    group: list[SequenceSlots] = []
    for span in sorted((span for span in spans if span.end - span.start == 1), key=length, reverse=True):
        if group and (2 * length(span) < length(group[0]) or (len(group) + 1) * length(group[0]) > most_tokens):
            yield group
            group = []
        group.append(span)
    if group:
        yield group


def _mask(span: SequenceSlots, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    if span.end - span.start == 1:
        return None
    distance = torch.arange(span.start, span.end)[:, None] - torch.arange(span.first_visible(window), span.end)
    return _additive((distance >= 0) & (distance < (window or span.end)), dtype, device)


def _additive(visible: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An additive mask, built once. Attention would convert a boolean mask again in every layer."""
    return torch.where(visible, 0.0, -torch.inf).to(device, dtype)


def _attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Queries are [sequences, tokens, heads, size]; keys and values are [sequences, KV heads, length, size]."""
    if queries.shape[1] == 1:
        # The heads that share a KV head act as its several queries, so that its keys are read once.
        grouped = queries.view(len(queries), keys.shape[1], -1, queries.shape[-1])
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(queries.shape)
    heads_first = queries.transpose(1, 2)
    return scaled_dot_product_attention(heads_first, keys, values, mask, scale=scale, enable_gqa=True).transpose(1, 2)
