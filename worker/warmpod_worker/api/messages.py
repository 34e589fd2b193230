"""Answers in the shapes of Anthropic's Messages API, whole or streamed."""

import uuid
from collections.abc import AsyncGenerator
from typing import Any

from warmpod_indexer.tokens.request import Api
from warmpod_proto.runtime.errors import ApiError
from warmpod_worker.api.streaming import named_event
from warmpod_worker.generation import Generation
from warmpod_worker.settings import WorkerSettings


class MessagesAnswer:
    def __init__(self, model: str, generation: Generation, settings: WorkerSettings, block_size: int) -> None:
        self._generation = generation
        self._settings = settings
        self._block_size = block_size
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}

    async def whole(self) -> dict[str, Any]:
        text = await self._generation.text()
        return self._head | {"content": [{"type": "text", "text": text}], **self._stop(), "usage": self._usage()}

    async def events(self) -> AsyncGenerator[bytes, None]:
        opening = True
        try:
            async for pieces, _ in self._generation.pieces():
                events, opening = self._opening() if opening else [], False
                for text in filter(None, pieces):
                    events.append(
                        named_event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})
                    )
                if events:
                    yield b"".join(events)
        except ApiError as error:
            yield named_event("error", error=error.body(Api.MESSAGES.value)["error"])
            return
        yield (
            named_event("content_block_stop", index=0)
            + named_event("message_delta", delta=self._stop(), usage=self._usage())
            + named_event("message_stop")
        )

    def _opening(self) -> list[bytes]:
        usage = {"input_tokens": self._generation.sequence.prompt_length, "output_tokens": 0}
        message: dict[str, Any] = self._head | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        return [
            named_event("message_start", message=message),
            named_event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        ]

    def _stop(self) -> dict[str, str | None]:
        if (stop := self._generation.stop_string) is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        is_cut = self._generation.sequence.finish_reason == "length"
        return {"stop_reason": "max_tokens" if is_cut else "end_turn", "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        """As in vLLM, `input_tokens` counts only what was neither read from the cache nor written to it."""
        sequence = self._generation.sequence
        usage = {"input_tokens": sequence.prompt_length, "output_tokens": sequence.output_length}
        if not self._settings.prompt_tokens_details:
            return usage
        read = sequence.cached_tokens or 0
        whole_blocks = sequence.prompt_length // self._block_size * self._block_size
        written = max(whole_blocks - read, 0) if self._settings.prefix_caching else 0
        usage["input_tokens"] -= read + written
        return usage | {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
