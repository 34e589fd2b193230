"""Runs, stores, returns and cancels responses. They are kept in memory, and the oldest go first."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from aiohttp import web

from warmpod_indexer.tokens.request import InferenceRequest
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import json_response
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_worker.api.options import Options
from warmpod_worker.api.prompts import Prompts
from warmpod_worker.api.responses import ResponseRecord
from warmpod_worker.api.streaming import stream
from warmpod_worker.worker import Worker

_STORE_BYTES = 256 * 2**20


@dataclass(slots=True)
class _StoredResponse:
    record: ResponseRecord
    task: asyncio.Task[None]
    items: list[Any]
    """The conversation up to the response, without its system messages."""
    input_bytes: int
    """Of this request and the earlier ones whose items it shares."""


class ResponseRoutes:
    def __init__(self, worker: Worker, prompts: Prompts, report_cached: bool) -> None:
        self._worker = worker
        self._prompts = prompts
        self._report_cached = report_cached
        self._tasks = BackgroundTasks()
        self._stored: dict[str, _StoredResponse] = {}
        self._finished: dict[str, int] = {}
        """The size of each stored response that has ended, oldest first."""
        self._bytes = 0

    def add_to(self, app: web.Application) -> None:
        app.router.add_get("/v1/responses/{id}", self._retrieve)
        app.router.add_post("/v1/responses/{id}/cancel", self._cancel)
        app.cleanup_ctx.append(self._running_tasks)

    async def create(self, http: web.Request, request: InferenceRequest, options: Options) -> web.StreamResponse:
        if options.background and options.store is False:
            raise ApiError(400, "`background` needs `store`.", param="background")
        request, earlier_bytes = self._with_history(request, options.previous_response_id)
        tokenizer, (tokens,) = await self._prompts.tokenize(request)
        record = ResponseRecord(request, options, self._report_cached)
        if record.id in self._stored:
            raise ApiError(400, "A response with this `request_id` is already stored.", param="request_id")
        running = ExitStack()
        sequence = self._prompts.sequence(request, options, tokenizer, tokens)
        generation = running.enter_context(self._worker.generating(*sequence, options.kv_transfer_params))
        task = self._tasks.start(record.run(generation))
        task.add_done_callback(lambda _: self._finish(record, running))
        if options.store is not False:
            items = [item for item in _items(request) if item.get("role") != "system"]
            self._stored[record.id] = _StoredResponse(record, task, items, earlier_bytes + request.parsed_bytes)
        if options.background:
            record.announce()
            return await stream(http, record.events()) if options.stream else json_response(record.body())
        try:
            if options.stream:
                return await stream(http, record.events())
            await asyncio.wait([task])
        finally:
            task.cancel()  # The client may have left.
        if record.error:
            raise record.error
        return json_response(record.body() | self._worker.offer(http, generation.sequence))

    async def _retrieve(self, http: web.Request) -> web.StreamResponse:
        record = self._find(http.match_info["id"], "response_id").record
        if http.query.get("stream", "").lower() not in ("true", "1"):
            return json_response(record.body())
        after = http.query.get("starting_after")
        if after is not None and not (after.isdecimal() and len(after) < 20):
            raise ApiError(400, "`starting_after` must be an event's sequence number.", param="starting_after")
        return await stream(http, record.events(int(after) + 1 if after else 0))

    async def _cancel(self, http: web.Request) -> web.Response:
        stored = self._find(http.match_info["id"], "response_id")
        if not stored.record.is_running:
            raise ApiError(400, "The response has already ended.", param="response_id")
        stored.record.cancel()
        stored.task.cancel()
        return json_response(stored.record.body())

    async def _running_tasks(self, _: web.Application) -> AsyncIterator[None]:
        async with self._tasks:
            yield

    def _with_history(self, request: InferenceRequest, previous_id: str | None) -> tuple[InferenceRequest, int]:
        if previous_id is None:
            return request, 0
        previous = self._find(previous_id, "previous_response_id")
        items = [*previous.items, *previous.record.output(), *_items(request)]
        fields = request.fields | {"input": items, "previous_response_id": None}
        return replace(request, fields=fields), previous.input_bytes

    def _find(self, response_id: str, param: str) -> _StoredResponse:
        if (stored := self._stored.get(response_id)) is None:
            raise ApiError(404, f"No response with the id {response_id[:200]!r} is stored.", param=param)
        return stored

    def _finish(self, record: ResponseRecord, running: ExitStack) -> None:
        running.close()
        record.cancel()
        if (stored := self._stored.get(record.id)) and stored.record is record:
            self._finished[record.id] = stored.input_bytes + record.event_bytes
            self._bytes += self._finished[record.id]
        while self._bytes > _STORE_BYTES:
            oldest = next(iter(self._finished))
            self._bytes -= self._finished.pop(oldest)
            del self._stored[oldest]


def _items(request: InferenceRequest) -> list[Any]:
    given = request.fields.get("input")
    return given if isinstance(given, list) else [{"role": "user", "content": given}]
