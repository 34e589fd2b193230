"""Writes each served prompt's shape to `--capture`."""

import asyncio
import itertools
import secrets
import statistics
import time
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily

from warmpod_proto.runtime.line_file import LineFile
from warmpod_router.live.link import RequestEnded
from warmpod_router.live.models import ModelDirectory
from warmpod_router.live.records import RequestRecord
from warmpod_router.protocol.capture import CapturedRequest, MeasuredFleet
from warmpod_router.scheduling.messages import Submit
from warmpod_router.scheduling.state.ledger import Ledger
from warmpod_router.tenants.usage import UsedTokens

_FLEET_SECONDS = 1.0
_BATCH_SECONDS, _BATCH_TOKENS = 0.1, 200_000
_encode = msgspec.json.Encoder().encode


class _Served(NamedTuple):
    record: RequestRecord
    request: Submit
    used: UsedTokens
    conversation: int | None


class Capture:
    def __init__(self, file: LineFile, models: ModelDirectory, ledger: Ledger, registry: CollectorRegistry) -> None:
        self._file, self._models, self._ledger = file, models, ledger
        # AES on single blocks is a keyed function that takes a whole prompt in one call. The key is never stored.
        self._keyed = Cipher(algorithms.AES(secrets.token_bytes(16)), modes.ECB()).encryptor().update
        self._serials = itertools.count()
        self._batch: list[_Served] = []
        self._batch_tokens = 0
        self._measured_at = 0.0
        self._measured: set[str | None] = set()
        registry.register(self)

    def add(self, ended: RequestEnded, request: Submit | None) -> None:
        """Lines are made in batches, since one at a time finds its code gone from the CPU's caches."""
        if request is None or ended.used is None or not ended.has_prompt:
            return
        if not self._batch:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)
        self._batch.append(_Served(ended.past.record, request, ended.used, ended.conversation))
        self._batch_tokens += ended.past.record.prompt_tokens
        if self._batch_tokens > _BATCH_TOKENS:
            self.flush()

    def flush(self) -> None:
        batch, self._batch, self._batch_tokens = self._batch, [], 0
        if (now := time.monotonic()) - self._measured_at > _FLEET_SECONDS:
            self._measured_at, self._measured = now, set()
        for served in batch:
            self._file.write(_encode(self._line(*served)))

    def _line(
        self, record: RequestRecord, request: Submit, used: UsedTokens, conversation: int | None
    ) -> CapturedRequest:
        line = CapturedRequest(
            round(1000 * ((record.ended_at or 0) - record.seconds)),
            round(1000 * record.seconds),
            max(1, request.prompt.tokens if request.prompt else used.prompt.tokens),
            used.output.tokens,
            record.cached_tokens,
            model := self._models.base_of(request.adapter) if request.adapter else request.model,
            request.adapter,
            record.tenant,
            hash_tokens=self._ledger.memory.block_size,
        )
        if conversation is not None:
            line.conversation = int.from_bytes(self._keyed(conversation.to_bytes(16))[:6])
        if request.prompt and request.prompt.reads_cache:
            # The last block has no key, since it is partial or is computed anyway.
            line.hash_ids = self._ids(request.prompt.keys + next(self._serials).to_bytes(8))
        if model not in self._measured:
            self._measured.add(model)
            line.fleet = self._fleet(model)
        return line

    def collect(self) -> Iterator[Metric]:
        lines = CounterMetricFamily("warmpod_router_capture_lines", "Lines of --capture.", labels=["result"])
        for result, count in self._file.lines.items():
            lines.add_metric([result], count)
        yield lines

    def _ids(self, packed_keys: bytes) -> list[int]:
        """32 bits are enough, since a block's id is only compared with those that follow the same prefix."""
        blocks = array("Q", bytes(2 * len(packed_keys)))
        blocks[::2] = array("Q", packed_keys)
        return array("I", self._keyed(blocks.tobytes()))[::4].tolist()

    def _fleet(self, model: str | None) -> MeasuredFleet:
        pods = self._models.open_pods(model)
        if not (targets := [target for pod in pods for target in self._ledger.pods.get(pod.id, {}).values()]):
            return MeasuredFleet()

        def usual(values: list[int | None]) -> int | None:
            return statistics.median_low(known) if (known := list(filter(None, values))) else None

        fleet = MeasuredFleet(
            len(targets),
            usual([target.cache_tokens for target in targets]),
            usual([target.block_size for target in targets]),
            usual([target.max_running for target in targets]),
        )
        if (pool := targets[0].pool).decode.mean.count:
            fleet.step_ms = 1e3 * pool.decode_pace * pool.step_work(0)
            fleet.decode_context_ns = 1e9 * pool.decode_pace * pool.context_work(1)
        if pool.prefill.mean.count:
            fleet.prefill_token_us = 1e6 * pool.prefill_pace * pool.prefill_work(0, 1)
            fleet.prefill_context_ns = 1e9 * pool.prefill_pace * (pool.prefill_work(1, 2) - pool.prefill_work(0, 1))
        return fleet
