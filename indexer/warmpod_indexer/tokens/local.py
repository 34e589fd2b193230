"""Renders and tokenizes in this process, in such a way that no request holds up the event loop or a smaller request."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import NamedTuple, TypeVar

from warmpod_indexer.prompt import TokenIds
from warmpod_indexer.tokens.cache import TokenCache
from warmpod_indexer.tokens.estimate import prompt_texts
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.request import Api, CannotRender, InferenceRequest, TooLargeToRender, check_length
from warmpod_indexer.tokens.rules import RenderingRules
from warmpod_indexer.tokens.sandbox import OutOfTime
from warmpod_indexer.tokens.settings import TokenSettings
from warmpod_indexer.tokens.shared_pieces import SharedPieces
from warmpod_indexer.tokens.template import MAX_CHARACTERS
from warmpod_indexer.tokens.truncation import truncation

T = TypeVar("T")

_LARGE_BODY_BYTES = 2**21
_LARGE_BODY_VALUES = 50_000
# Up to these sizes the work takes a millisecond or two.
_SMALL_BODY_BYTES, _SMALL_BODY_VALUES, _SMALL_NEW_CHARACTERS = 2**19, 2048, 2**16
# A template's `tojson` holds the interpreter from start to end. This many values take it some 50 ms.
_MAX_RENDERED_VALUES = 200_000
_MAX_TOKENS_BEFORE_TRUNCATION = 2**22
_LONGEST_RENDER_SECONDS = 5.0


class _Queue(NamedTuple):
    """Where requests of one size are worked on."""

    threads: ThreadPoolExecutor | None
    """None for the event loop itself."""
    render_seconds: float
    new_characters: int | None = None

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        if self.threads is None:
            return work(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self.threads, work, *arguments)


class LocalTokens(NamedTuple):
    tokens: TokenIds
    converted: InferenceRequest
    """The chat or the completion that was tokenized."""


class LocalRenderer:
    """A request starts in the queue for its size, and moves to the next if it takes more than that queue allows."""

    def __init__(self, settings: TokenSettings, shared: SharedPieces | None = None) -> None:
        self.cache = TokenCache(settings.token_cache_bytes, shared=shared)
        self._settings = settings
        self._queues = (
            _Queue(None, 0.03, _SMALL_NEW_CHARACTERS),
            _Queue(ThreadPoolExecutor(2, "tokens"), 0.25),
            # Large requests take turns in one thread, which bounds the memory that their copies take.
            _Queue(ThreadPoolExecutor(1, "large-tokens"), _LONGEST_RENDER_SECONDS),
        )

    def close(self) -> None:
        for queue in self._queues:
            if queue.threads:
                queue.threads.shutdown(wait=False, cancel_futures=True)

    async def run(self, work: Callable[[], T], body_bytes: int, values: int = 0) -> T:
        """Does other work on a body in the queue for its size."""
        return await self._queues[_size_class(body_bytes, values)].run(work)

    async def tokenize(
        self,
        request: InferenceRequest,
        tokenizer: ModelTokenizer,
        rules: RenderingRules,
        max_model_len: int | None,
        days_ahead: int = 0,
    ) -> LocalTokens | None:
        """None if it cannot be done here. Raises `ApiError` for a prompt over the limit."""
        converted, text = request, None

        def attempt(queue: _Queue) -> LocalTokens | None:
            nonlocal converted, text
            if request.api is not Api.COMPLETIONS and tokenizer.chat_encoder(rules):
                # A maker's library is slow, keeps no cache and knows no deadline, so it gets only the middle queue.
                if queue is not self._queues[1]:
                    return None
                converted = rules.convert(request, tokenizer.templates)
                return LocalTokens(tokenizer.tokenize(converted, max_model_len, rules=rules), converted)
            if text is None:
                _check_size(request)
                converted = rules.convert(request, tokenizer.templates)
                if converted.api is Api.CHAT:
                    text = tokenizer.render(converted, rules, time.monotonic() + queue.render_seconds, days_ahead)
                elif isinstance(prompt := request.prompts[0], str):
                    text = prompt
                else:
                    raise TooLargeToRender
            cut = truncation(converted, max_model_len)
            limit = self._settings.max_prompt_tokens if cut.length is None else _MAX_TOKENS_BEFORE_TRUNCATION
            pieces = self.cache.encode(tokenizer, text, request.salt, queue.new_characters, limit)
            return None if pieces is None else LocalTokens(tokenizer.finish(converted, pieces, cut), converted)

        for queue in self._queues[_size_class(len(request.body), request.values) :]:
            try:
                if tokens := await queue.run(attempt, queue):
                    return tokens
            except OutOfTime:
                continue
            except TooLargeToRender:
                break
            except CannotRender:
                return None
        text = None
        if not request.may_be_truncated:
            await self._queues[-1].run(self._refuse_if_too_long, request, tokenizer)
        return None

    def _refuse_if_too_long(self, request: InferenceRequest, tokenizer: ModelTokenizer) -> None:
        """Counts the tokens of the request's texts a slice at a time, which takes next to no memory."""
        tokens = 0
        for text in prompt_texts(request):
            for start in range(0, len(text), _SMALL_NEW_CHARACTERS):
                tokens += tokenizer.count(text[start : start + _SMALL_NEW_CHARACTERS])
                check_length(tokens, self._settings)


def is_large(request: InferenceRequest) -> bool:
    return len(request.body) > _LARGE_BODY_BYTES or request.values > _LARGE_BODY_VALUES


def _size_class(body_bytes: int, values: int) -> int:
    if body_bytes <= _SMALL_BODY_BYTES and values <= _SMALL_BODY_VALUES:
        return 0
    return 1 if body_bytes <= _LARGE_BODY_BYTES and values <= _LARGE_BODY_VALUES else 2


def _check_size(request: InferenceRequest) -> None:
    body = request.body
    # Tool arguments are JSON within a string, so only their brackets tell how many values they will become.
    brackets = body.count(b"[") + body.count(b"{") if len(body) > 2 * _SMALL_BODY_BYTES else 0
    if max(request.values, brackets) > _MAX_RENDERED_VALUES:
        raise TooLargeToRender
    if len(body) > MAX_CHARACTERS and any(
        size > MAX_CHARACTERS for size in accumulate(len(text.encode()) for text in prompt_texts(request))
    ):
        raise TooLargeToRender
