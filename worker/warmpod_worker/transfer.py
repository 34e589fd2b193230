"""The worker's part in a split request, behind vLLM's `kv_transfer_params`. Time passes, and no KV cache moves.

The prefill worker pins a prompt's blocks under a lease. The decode worker opens one connection to it, and holds that
while the request waits and while the transfer takes its time. Closing the connection frees the blocks.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

import aiohttp
import msgspec
import xxhash
from aiohttp import web
from msgspec import Meta

from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_worker.engine.cost_model import CostModel
from warmpod_worker.engine.scheduler import Scheduler
from warmpod_worker.engine.sequence import Sequence
from warmpod_worker.metrics import Metrics
from warmpod_worker.settings import WorkerSettings

LEASE_SECONDS = 30.0  # vLLM's default.
_ANSWER_SECONDS = 5.0
_ROUTE = "/kv_transfer/{id}"


class TransferParams(msgspec.Struct):
    do_remote_decode: bool = False
    do_remote_prefill: bool = False
    remote_host: Annotated[str, Meta(pattern=r"^[\w.:-]{1,255}\Z")] | None = None
    remote_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    remote_request_id: Annotated[str, Meta(pattern=r"^[\w-]{1,128}\Z")] | None = None
    remote_prefill_cached_tokens: Annotated[int, Meta(ge=0)] | None = None


@dataclass(slots=True)
class _Lease:
    id: str
    expiry: asyncio.TimerHandle


class KvConnector:
    def __init__(
        self,
        settings: WorkerSettings,
        scheduler: Scheduler,
        metrics: Metrics,
        wake: Callable[[], None],
        fail: Callable[[Sequence, ApiError], None],
    ) -> None:
        self._scheduler, self._cost, self._wake, self._fail = scheduler, CostModel(settings), wake, fail
        self._leases: dict[Sequence, _Lease] = {}
        self._admitted: dict[Sequence, asyncio.Event] = {}
        self._tasks = BackgroundTasks()
        self._expired = metrics.counter("nixl_num_kv_expired_reqs", "Prefills whose blocks nobody fetched in time.")
        self._failed = metrics.counter("nixl_num_failed_transfers", "Transfers that this worker could not fetch.")

    def add_to(self, app: web.Application) -> None:
        app.router.add_post(_ROUTE, self._lend)
        app.cleanup_ctx.append(self._running)

    @contextlib.contextmanager
    def leg(self, sequence: Sequence, params: TransferParams) -> Iterator[None]:
        """For a sequence that has been queued, and has not run."""
        fetching = None
        if params.do_remote_prefill:
            if not (params.remote_host and params.remote_port and params.remote_request_id):
                message = "`kv_transfer_params` of a decode leg must be those that the prefill worker gave."
                raise ApiError(400, message, param="kv_transfer_params")
            reported = params.remote_prefill_cached_tokens
            sequence.is_remote = True
            sequence.cached_tokens = (
                sequence.prompt_length if reported is None else min(reported, sequence.prompt_length)
            )
            url = (
                f"http://{Address(params.remote_host, params.remote_port)}{_ROUTE.format(id=params.remote_request_id)}"
            )
            self._admitted[sequence] = asyncio.Event()
            fetching = self._tasks.start(self._fetch(sequence, url))
        sequence.keeps_blocks = params.do_remote_decode
        try:
            yield
        finally:
            sequence.keeps_blocks = False
            if fetching:
                fetching.cancel()
                del self._admitted[sequence]
            if sequence in self._scheduler.pinned:
                self._lease(sequence)

    def begin(self, admitted: Iterable[Sequence]) -> None:
        for sequence in admitted:
            self._admitted[sequence].set()

    def offer(self, http: web.Request, sequence: Sequence) -> TransferParams | None:
        """The parameters for the decode leg, if the sequence has ended as a prefill leg."""
        if sequence not in self._scheduler.pinned or http.transport is None:
            return None
        host, port, *_ = http.transport.get_extra_info("sockname")
        return TransferParams(False, True, host, port, self._lease(sequence).id, sequence.cached_tokens)

    def _lease(self, sequence: Sequence) -> _Lease:
        if sequence not in self._leases:
            expiry = asyncio.get_running_loop().call_later(LEASE_SECONDS, self._expire, sequence)
            self._leases[sequence] = _Lease(secrets.token_hex(16), expiry)
        return self._leases[sequence]

    def _expire(self, sequence: Sequence) -> None:
        del self._leases[sequence]
        self._expired.inc()
        self._unpin(sequence)

    def _unpin(self, sequence: Sequence) -> None:
        self._scheduler.unpin(sequence)
        self._wake()

    async def _lend(self, http: web.Request) -> web.StreamResponse:
        """Ends when the decode worker hangs up. A lease serves once."""
        digest, wanted = await http.read(), http.match_info["id"]
        sequence = next((each for each, lease in self._leases.items() if lease.id == wanted), None)
        if sequence is None:
            raise ApiError(410, "No blocks are pinned for this request.")
        self._leases.pop(sequence).expiry.cancel()
        try:
            if digest != _digest(sequence):
                raise ApiError(409, "The pinned blocks are those of another prompt.")
            await (response := web.StreamResponse()).prepare(http)
            await response.write(b"\n")
            await asyncio.Event().wait()
            return response
        finally:
            self._unpin(sequence)

    async def _fetch(self, sequence: Sequence, url: str) -> None:
        admitted = self._admitted[sequence]
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                response = await self._session.post(url, data=_digest(sequence), allow_redirects=False)
            with contextlib.closing(response):
                response.raise_for_status()
                await admitted.wait()
                await asyncio.sleep(self._cost.transfer_seconds(sequence))
                response.content.read_nowait()  # It raises if the prefill worker has died.
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            self._failed.inc()
            cause = error.status if isinstance(error, aiohttp.ClientResponseError) else type(error).__name__
            self._fail(sequence, ApiError(500, f"The KV cache did not come from the prefill worker ({cause})."))
        else:
            self._scheduler.received(sequence)
            self._wake()

    async def _running(self, _: web.Application) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with (
            aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as self._session,
            self._tasks,
        ):
            yield


def _digest(sequence: Sequence) -> bytes:
    owner = sequence.adapter and sequence.adapter.name, sequence.salt
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(owner) + sequence.tokens[: sequence.prompt_length].tobytes())
