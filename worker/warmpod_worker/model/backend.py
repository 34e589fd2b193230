"""Loads a model, and runs the scheduler's batches through it."""

import asyncio
import contextlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from warmpod_proto.runtime.errors import UsageError
from warmpod_worker.backend import AdapterError, AdapterSource, make_cache
from warmpod_worker.engine.scheduler import Batch
from warmpod_worker.engine.sequence import Adapter
from warmpod_worker.model.checkpoint import Checkpoint
from warmpod_worker.model.config import ModelConfig
from warmpod_worker.model.gemma3n import Gemma3n
from warmpod_worker.model.hub import ModelFiles, cannot_load
from warmpod_worker.model.kv_layout import KVLayout
from warmpod_worker.model.kv_store import PagedStore, SequenceSlots, SlotStore
from warmpod_worker.model.llama import Llama
from warmpod_worker.model.lora import read_adapter
from warmpod_worker.model.sampler import sample
from warmpod_worker.model.step import AdapterWeights, Step
from warmpod_worker.model.tensors import LoadError, TensorFile
from warmpod_worker.settings import WorkerSettings

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class TorchBackend:
    def __init__(self, settings: WorkerSettings, files: ModelFiles) -> None:
        """Blocks while it loads the weights. Raises `UsageError`."""
        self._device, config = _device(settings.device), files.config
        if settings.threads:
            torch.set_num_threads(settings.threads)
        try:
            self._load(config, files.weights, self._dtype(settings.dtype, config))
        except (LoadError, torch.OutOfMemoryError) as error:
            raise cannot_load(settings.model, error) from None
        self.vocab_size, self.stop_tokens = config.vocab_size, config.eos_ids
        tokens = settings.cache_tokens or self.layout.capacity(settings.cache_mib << 20, settings.block_size)
        self.cache, self.max_model_len = make_cache(settings, tokens, config.max_position_embeddings)
        try:
            store = PagedStore if settings.kv_layout == "unified" else SlotStore
            self.store = store(self.layout, self.cache, self._device)
        except RuntimeError:
            mib = self.layout.bytes_per_block(settings.block_size) * self.cache.num_blocks >> 20
            raise UsageError(f"no memory for a KV cache of {mib} MiB. Lower --cache-tokens or --cache-mib.") from None
        self._adapters: dict[Adapter, AdapterWeights] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")

    async def run(self, batch: Batch) -> list[int]:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self.step, batch)

    def step(self, batch: Batch) -> list[int]:
        return sample(self.logits(batch), batch.sampled())

    @torch.inference_mode()
    def logits(self, batch: Batch) -> Tensor:
        """Computes the batch, and returns a row for each of `batch.sampled()`."""
        spans: list[SequenceSlots] = []
        tokens: list[int] = []
        positions: list[int] = []
        adapter_rows: defaultdict[Adapter, list[int]] = defaultdict(list)
        for sequence, count in [*((sequence, 1) for sequence in batch.decodes), *batch.prefills]:
            span = SequenceSlots(sequence, sequence.computed, sequence.computed + count, len(tokens))
            spans.append(span)
            tokens += sequence.tokens[span.start : span.end]
            positions += range(span.start, span.end)
            if sequence.adapter:
                adapter_rows[sequence.adapter] += range(span.row, len(tokens))
        wanted = [span.rows.stop - 1 for span in spans if span.end == len(span.sequence.tokens)]
        adapters = [(self._indices(rows), self._adapters[adapter]) for adapter, rows in adapter_rows.items()]
        self.store.begin(spans)
        step = Step(self._indices(positions), self.store, adapters)
        return self._model(self._indices(tokens), step, self._indices(wanted))

    async def load_adapter(self, adapter: Adapter, source: AdapterSource | None) -> None:
        if source is None:
            raise AdapterError("the torch back end needs its weights, from a folder or an upload")
        try:
            self._adapters[adapter] = await asyncio.to_thread(
                read_adapter, source, self._projections, self.layout.dtype, self._device
            )
        except (LoadError, torch.OutOfMemoryError) as error:
            raise AdapterError(str(error).splitlines()[0]) from None

    def unload_adapter(self, adapter: Adapter) -> None:
        del self._adapters[adapter]

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _load(self, config: ModelConfig, paths: list[Path], dtype: torch.dtype) -> None:
        with contextlib.ExitStack() as files:
            checkpoint = Checkpoint([files.enter_context(TensorFile.open(path)) for path in paths], dtype, self._device)
            self.layout = KVLayout.describe(config, checkpoint.prefix, dtype)
            self._model = (Gemma3n if config.is_gemma else Llama)(checkpoint, config, self.layout)
            checkpoint.check_all_read()
        self._projections = checkpoint.projections

    def _dtype(self, name: str, config: ModelConfig) -> torch.dtype:
        if name == "auto":
            name = "float32" if self._device.type == "cpu" else str(config.dtype)
        return _DTYPES.get(name, torch.float32)

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)


def _device(name: str) -> torch.device:
    kind, colon, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not (index.isascii() and index.isdecimal()))):
        raise UsageError(f"--device is cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= (found := torch.cuda.device_count()):
        raise UsageError(f"--device {name} is not available: torch {torch.__version__} finds {found} CUDA devices")
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device("cpu")
