"""Plays conversations through a router, as any OpenAI client would."""

import asyncio
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import aiohttp

from warmpod.demo.workload import Conversation, Shape
from warmpod_proto.runtime.errors import UsageError


class DemoReply(NamedTuple):
    text: str
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int
    predicted_tokens: int
    longest_gap_seconds: float
    is_split: bool


async def play(
    session: aiohttp.ClientSession,
    url: str,
    conversations: Sequence[Conversation],
    shape: Shape,
    on_answer: Callable[[], None],
) -> list[DemoReply]:
    answers: list[DemoReply] = []

    async def person(waiting: Iterator[Conversation]) -> None:
        for conversation in waiting:
            messages = [{"role": "system", "content": conversation.system}]
            for question, pause in zip(conversation.questions, conversation.pauses, strict=True):
                await asyncio.sleep(pause)
                messages.append({"role": "user", "content": question})
                answer = await ask(session, url, conversation.model, messages, shape.answer_tokens)
                messages.append({"role": "assistant", "content": answer.text})
                answers.append(answer)
                on_answer()

    waiting = iter(conversations)
    async with asyncio.TaskGroup() as people:
        for _ in range(shape.at_once):
            people.create_task(person(waiting))
    return answers


async def ask(
    session: aiohttp.ClientSession, url: str, model: str, messages: Sequence[dict[str, str]], max_tokens: int
) -> DemoReply:
    body = {"model": model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    pieces: list[str] = []
    usage: dict[str, Any] | None = None
    sent_at, token_times = time.monotonic(), []
    try:
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            if response.status != 200:
                raise UsageError(f"the router answered {response.status}: {await response.text()}")
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise UsageError(f"a request failed: {chunk['error']['message']}")
                usage = chunk.get("usage") or usage
                for choice in chunk["choices"]:
                    pieces.append(choice["delta"].get("content") or "")
                    if pieces[-1] or choice.get("finish_reason"):
                        token_times.append(time.monotonic())
    except aiohttp.ClientError as error:
        raise UsageError(f"a request to the router failed: {error}") from None
    if usage is None or not token_times:
        raise UsageError("an answer ended early")
    return DemoReply(
        "".join(pieces),
        token_times[0] - sent_at,
        usage["prompt_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
        int(response.headers["x-warmpod-cached-tokens"]),
        max([later - earlier for earlier, later in itertools.pairwise(token_times)], default=0.0),
        "x-warmpod-prefill-pod" in response.headers,
    )
