"""Answers to chats and completions, whole or streamed."""

import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from warmpod_proto.runtime.errors import ApiError
from warmpod_worker.api.options import StreamOptions
from warmpod_worker.api.streaming import data_event
from warmpod_worker.generation import Generation


class CompletionAnswer:
    """One choice for each generation."""

    def __init__(self, model: str, generations: list[Generation], *, chat: bool, report_cached: bool) -> None:
        self._generations = generations
        self._chat = chat
        self._report_cached = report_cached
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> dict[str, Any]:
        choices = []
        for index, generation in enumerate(self._generations):
            text = await generation.text()
            content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
            choices.append(_choice(index, content, generation.sequence.finish_reason))
        return {**self._head, "choices": choices, "usage": self._usage()}

    async def events(self, options: StreamOptions) -> AsyncGenerator[bytes, None]:
        if self._chat:
            self._head["object"] = "chat.completion.chunk"
        try:
            for index, generation in enumerate(self._generations):
                async for chunks in self._choice_events(index, generation, bool(options.continuous_usage_stats)):
                    yield chunks
            end = data_event({**self._head, "choices": [], "usage": self._usage()}) if options.include_usage else b""
        except ApiError as error:
            # As in vLLM, a chat that fails before its first token has already named its role.
            role = {**self._head, "choices": [_choice(0, {"delta": {"role": "assistant", "content": ""}}, None)]}
            is_unopened = self._chat and not self._generations[0].sequence.output_length
            end = data_event(role) * is_unopened + data_event(error.body())
        yield end + b"data: [DONE]\n\n"

    async def _choice_events(self, index: int, source: Generation, usage: bool) -> AsyncGenerator[bytes, None]:
        def chunk(content: dict[str, Any], finish_reason: str | None = None) -> bytes:
            body = {**self._head, "choices": [_choice(index, content, finish_reason)]}
            return data_event(body | {"usage": self._usage()} if usage else body)

        # Nothing is sent before the first token, since routers take the first byte for the end of the prefill.
        opening = self._chat
        async for pieces, done in source.pieces():
            chunks = [chunk({"delta": {"role": "assistant", "content": ""}})] if opening else []
            for position, text in enumerate(pieces, 1):
                reason = source.sequence.finish_reason if done and position == len(pieces) else None
                if text or reason:
                    chunks.append(chunk({"delta": {"content": text}} if self._chat else {"text": text}, reason))
            opening = False
            if chunks:
                yield b"".join(chunks)

    def _usage(self) -> dict[str, Any]:
        sequences = [generation.sequence for generation in self._generations]
        prompt = sum(sequence.prompt_length for sequence in sequences)
        output = sum(sequence.output_length for sequence in sequences)
        details = {"cached_tokens": sum(sequence.cached_tokens or 0 for sequence in sequences)}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": details if self._report_cached else None,
        }


def _choice(index: int, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
