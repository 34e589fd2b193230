"""What the worker asks of the part that computes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from warmpod_proto.runtime.errors import UsageError
from warmpod_worker.engine.block_manager import BlockManager
from warmpod_worker.engine.cache import Cache
from warmpod_worker.engine.scheduler import Batch
from warmpod_worker.engine.sequence import Adapter
from warmpod_worker.engine.slot_manager import SlotManager
from warmpod_worker.settings import WorkerSettings

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


class AdapterError(ValueError):
    """An adapter was refused, and nothing has changed."""


@dataclass(frozen=True)
class AdapterBuffer:
    """A PEFT adapter in memory."""

    weights: bytes | bytearray | memoryview = field(repr=False)
    """The content of `adapter_model.safetensors`."""
    config: bytes | str | Mapping[str, Any]
    """The content of `adapter_config.json`."""
    label: str = "buffer"
    """What errors and `/v1/models` call it."""


AdapterSource = Path | AdapterBuffer


class Backend(Protocol):
    cache: Cache
    max_model_len: int
    vocab_size: int
    stop_tokens: frozenset[int]

    async def run(self, batch: Batch) -> list[int]:
        """Computes one step, and returns a token for each of `batch.sampled()`."""

    async def load_adapter(self, adapter: Adapter, source: AdapterSource | None) -> None:
        """May overlap with `run`. Raises `AdapterError`."""

    def unload_adapter(self, adapter: Adapter) -> None: ...

    def close(self) -> None: ...


def make_cache(settings: WorkerSettings, cache_tokens: int, context: int | None = None) -> tuple[Cache, int]:
    """The cache that the settings ask for, and the `max_model_len` that it and the model's context leave."""
    if context and settings.max_model_len and settings.max_model_len > context:
        raise UsageError(f"--max-model-len {settings.max_model_len} is beyond the model's context of {context} tokens")
    wanted = settings.max_model_len or context or cache_tokens
    size = settings.block_size
    slots = 1 if settings.kv_layout == "unified" else settings.sequence_limit
    blocks = cache_tokens // size // slots
    if blocks == 0:
        each = f" for each of {slots} slots (--max-sequences)" if slots > 1 else ""
        raise UsageError(f"a cache of {cache_tokens} tokens does not hold one block of {size}{each}")
    cache: Cache
    if settings.kv_layout == "unified":
        cache = BlockManager(blocks, size, settings.prefix_caching)
    else:
        cache = SlotManager(slots, min(blocks, -(-wanted // size)), size, settings.prefix_caching)
    return cache, min(wanted, cache.longest_sequence)
