"""What the layers need to know about the batch that passes through them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from warmpod_worker.model.config import Rope
from warmpod_worker.model.kv_store import KVStore


class LowRank(NamedTuple):
    """One projection's share of an adapter. It adds `x @ down.T @ up.T`; the scaling is part of `up`."""

    down: Tensor
    up: Tensor


AdapterWeights = Mapping[str, LowRank]


class Step:
    """All sequences' tokens lie in one flat batch, a row each."""

    def __init__(self, positions: Tensor, store: KVStore, adapters: list[tuple[Tensor, AdapterWeights]]) -> None:
        self.store = store
        self.adapters = adapters
        """Each adapter of the batch, with its rows."""
        self._positions = positions
        self._rotations: dict[Rope, tuple[Tensor, Tensor]] = {}

    def rotate(self, heads: Tensor, rope: Rope) -> Tensor:
        """The rotary position embedding of [tokens, heads, size]."""
        size = heads.shape[-1]
        if rope not in self._rotations:
            angles = self._positions[:, None, None].float() * _frequencies(rope, size).to(heads.device)
            cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
            self._rotations[rope] = torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)
        cos, sin = self._rotations[rope]
        return torch.addcmul(heads * cos, heads.roll(size // 2, -1), sin)


def _frequencies(rope: Rope, size: int) -> Tensor:
    frequencies = torch.pow(rope.rope_theta, torch.arange(0, size, 2) / size).reciprocal()
    if rope.rope_type == "linear":
        return frequencies / rope.factor
    if rope.rope_type == "llama3":
        # Llama 3's RoPE scaling: high frequencies are kept, low ones are scaled down, and the rest are blended.
        turns = frequencies * (rope.original_max_position_embeddings / (2 * math.pi))
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        return torch.lerp(frequencies / rope.factor, frequencies, kept)
    return frequencies
