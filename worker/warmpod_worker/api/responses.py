"""A response of OpenAI's Responses API: its object, and the events that tell how it grew."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from warmpod_indexer.tokens.request import InferenceRequest
from warmpod_proto.runtime.errors import ApiError
from warmpod_worker.api.options import Options
from warmpod_worker.api.streaming import named_event
from warmpod_worker.engine.sequence import Sequence
from warmpod_worker.generation import Generation

_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p")


class ResponseRecord:
    """Keeps every event, so that any number of clients can follow it from any point."""

    def __init__(self, request: InferenceRequest, options: Options, report_cached: bool) -> None:
        self.id = options.request_id or f"resp_{uuid.uuid4().hex}"
        self.status = "queued"
        self.error: ApiError | None = None
        self.event_bytes = 0
        self._report_cached = report_cached
        self._item_id = f"msg_{uuid.uuid4().hex}"
        self._pieces: list[str] = []
        self._usage: dict[str, Any] | None = None
        self._events: list[bytes] = []
        self._changed = asyncio.Event()
        self._head = {name: request.fields.get(name) for name in _ECHOED} | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model,
            "background": bool(options.background),
            "previous_response_id": options.previous_response_id,
            "parallel_tool_calls": True,
            "tool_choice": request.fields.get("tool_choice") or "auto",
            "tools": request.fields.get("tools") or [],
        }

    @property
    def is_running(self) -> bool:
        return self.status in ("queued", "in_progress")

    def output(self) -> list[dict[str, Any]]:
        return [self._item([self._part("".join(self._pieces))])] if self._pieces else []

    def body(self) -> dict[str, Any]:
        return self._head | {
            "status": self.status,
            "output": self.output(),
            "usage": self._usage,
            "error": self.error and {"code": "server_error", "message": self.error.message},
            "incomplete_details": {"reason": "max_output_tokens"} if self.status == "incomplete" else None,
        }

    def announce(self) -> None:
        if not self._events:
            self._add("response.created", response=self.body())

    async def run(self, generation: Generation) -> None:
        place = {"item_id": self._item_id, "output_index": 0, "content_index": 0}
        try:
            async for pieces, _ in generation.pieces():
                if not self.is_running:
                    return
                if self.status == "queued":
                    self.announce()
                    self.status = "in_progress"
                    self._add("response.in_progress", response=self.body())
                    self._add("response.output_item.added", output_index=0, item=self._item([]))
                    self._add("response.content_part.added", **place, part=self._part(""))
                self._pieces += pieces
                for text in filter(None, pieces):
                    self._add("response.output_text.delta", **place, delta=text, logprobs=[])
        except ApiError as error:
            self.status, self.error = "failed", error
            self._add("response.failed", response=self.body())
            return
        self.status = "incomplete" if generation.sequence.finish_reason == "length" else "completed"
        self._usage, text = self._usage_of(generation.sequence), "".join(self._pieces)
        self._add("response.output_text.done", **place, text=text, logprobs=[])
        self._add("response.content_part.done", **place, part=self._part(text))
        self._add("response.output_item.done", output_index=0, item=self.output()[0])
        self._add("response.completed", response=self.body())  # vLLM sends this for an incomplete response too.

    def cancel(self) -> None:
        if self.is_running:
            self.status = "cancelled"
            self._wake()

    async def events(self, start: int = 0) -> AsyncGenerator[bytes, None]:
        """Ends when the response does."""
        while start < len(self._events) or self.is_running:
            if unread := self._events[start:]:
                start += len(unread)
                yield b"".join(unread)
            else:
                await self._changed.wait()

    def _add(self, kind: str, **fields: Any) -> None:
        self._events.append(named_event(kind, sequence_number=len(self._events), **fields))
        self.event_bytes += len(self._events[-1])
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _item(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        status = "in_progress" if self.is_running else "completed"
        return {"id": self._item_id, "type": "message", "role": "assistant", "status": status, "content": content}

    def _part(self, text: str) -> dict[str, Any]:
        return {"type": "output_text", "text": text, "annotations": []}

    def _usage_of(self, sequence: Sequence) -> dict[str, Any]:
        return {
            "input_tokens": sequence.prompt_length,
            "input_tokens_details": {"cached_tokens": (sequence.cached_tokens or 0) if self._report_cached else 0},
            "output_tokens": sequence.output_length,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": sequence.prompt_length + sequence.output_length,
        }
