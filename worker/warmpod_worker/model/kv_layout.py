"""What each layer keeps in the KV cache. Buffers, bytes per block and capacity all follow from it."""

from dataclasses import dataclass

import torch

from warmpod_worker.model.config import ModelConfig
from warmpod_worker.model.tensors import LoadError


@dataclass(frozen=True)
class LayerKV:
    name: str
    heads: int
    head_size: int
    window: int | None
    source: str
    """The layer whose keys and values this one reads: itself, unless it shares an earlier layer's."""

    @property
    def shares(self) -> bool:
        return self.source != self.name


@dataclass(frozen=True)
class KVLayout:
    layers: tuple[LayerKV, ...]
    dtype: torch.dtype

    @classmethod
    def describe(cls, config: ModelConfig, prefix: str, dtype: torch.dtype) -> "KVLayout":
        count = config.num_hidden_layers
        return cls(tuple(_describe(config, f"{prefix}layers.{index}") for index in range(count)), dtype)

    @property
    def owners(self) -> list[LayerKV]:
        """The layers that have a buffer."""
        return [layer for layer in self.layers if not layer.shares]

    def bytes_per_block(self, block_size: int) -> int:
        return sum(2 * layer.heads * layer.head_size for layer in self.owners) * self.dtype.itemsize * block_size

    def capacity(self, memory: int, block_size: int) -> int:
        """How many tokens fit in `memory` bytes, in whole blocks."""
        return memory // self.bytes_per_block(block_size) * block_size


def _describe(config: ModelConfig, name: str) -> LayerKV:
    """A sharing layer's source has the same name but for the number, so no prefix is assumed."""
    stem, _, number = name.rpartition(".")
    source = index = int(number)
    layer, owners = config.layer(index), config.num_hidden_layers - config.num_kv_shared_layers
    if index >= owners:
        alike = [earlier for earlier in range(owners) if config.layer(earlier).attention_type == layer.attention_type]
        if not alike:
            raise LoadError(f"{name} shares its KV cache, but no earlier {layer.attention_type} layer has one")
        source = alike[-1]
    heads = config.layer(source).kv_heads
    if layer.heads % heads:
        raise LoadError(f"{name} has {layer.heads} heads, no multiple of the {heads} KV heads of {stem}.{source}")
    return LayerKV(name, heads, config.head_size, layer.window, f"{stem}.{source}")
