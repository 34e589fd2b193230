"""Asks engines for a request's tokens: by their render route, which sees every input, or else by /tokenize."""

import asyncio
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import count
from typing import NamedTuple, TypeVar

import msgspec

from warmpod_indexer.fleet.calls import EngineError
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.keys import parse_token_ids
from warmpod_indexer.prompt import MediaSpan, TokenIds
from warmpod_indexer.tokens.conversation import has_media
from warmpod_indexer.tokens.local import is_large
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.request import Api, CannotRender, Fields, InferenceRequest, TooLargeToRender, switch
from warmpod_indexer.tokens.rules import RenderingRules
from warmpod_indexer.tokens.settings import RequestLimits
from warmpod_indexer.tokens.template import NO_TEMPLATES, ChatTemplates
from warmpod_indexer.tokens.truncation import truncation
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__)

_TOKENIZE = "/tokenize"
_TIMEOUT_SECONDS = 3.0
_NO_SUCH_ROUTE = (401, 403, 404, 405, 501)
# How long a pod's route is left alone after each failure in a row. One failure may be an accident.
_BACKOFF_SECONDS = (0, 1, 2, 4, 8, 15, 30)
_PODS_TRIED = 2
_INLINE_BYTES = 2**18
_MAX_FEATURES_BYTES = 2**20

T = TypeVar("T")


class Rendered(NamedTuple):
    tokens: TokenIds
    media: tuple[MediaSpan, ...] = ()


class _Backoff(NamedTuple):
    failures: int = 0
    until: float = 0.0


class _Placeholder(msgspec.Struct):
    offset: int
    length: int


class _RawFeatures(msgspec.Struct):
    mm_hashes: msgspec.Raw = msgspec.Raw(b"{}")
    mm_placeholders: msgspec.Raw = msgspec.Raw(b"{}")


class _RenderAnswer(msgspec.Struct):
    token_ids: msgspec.Raw
    features: _RawFeatures | None = None


class _TokenizeAnswer(msgspec.Struct):
    tokens: msgspec.Raw


class _TemplateAnswer(msgspec.Struct):
    prompt: str


class EngineRenderer:
    def __init__(self, fleet: Fleet, max_tokens: int = RequestLimits.max_prompt_tokens) -> None:
        self._fleet = fleet
        self._max_tokens = max(max_tokens, RequestLimits.max_prompt_tokens)
        self._turns = count()
        self._backoffs: dict[str, dict[str, _Backoff]] = {}
        # A call holds copies of its request and a longer answer, so large requests take turns.
        self._large_request = asyncio.Lock()
        fleet.subscribe(self._on_change)

    async def render(
        self,
        pods: Sequence[Pod],
        request: InferenceRequest,
        tokenizer: ModelTokenizer | None = None,
        templates: ChatTemplates = NO_TEMPLATES,
    ) -> Rendered | None:
        """The answer of one of `pods`, or None if none can tell in time."""
        turn, deadline = next(self._turns), time.monotonic() + _TIMEOUT_SECONDS
        async with self._large_request if is_large(request) else nullcontext():
            for attempt in range(min(_PODS_TRIED, len(pods))):
                pod = pods[(turn + attempt) % len(pods)]
                if not pod.healthy or time.monotonic() > deadline:
                    continue
                if rendered := await self.render_on(pod, request, tokenizer, templates):
                    return rendered
        return None

    async def render_on(
        self,
        pod: Pod,
        request: InferenceRequest,
        tokenizer: ModelTokenizer | None = None,
        templates: ChatTemplates = NO_TEMPLATES,
    ) -> Rendered | None:
        """`templates` are the pod's, if they are known. Converting another API's body for /tokenize can need them."""
        rules = pod.engine.rendering
        if request.continues_stored_response:
            return None
        try:
            converts_better = templates is not NO_TEMPLATES and rules.render_route_differs(request)
            if (
                rules.has_render_routes
                and not converts_better
                and (rendered := await self._by_render_route(pod, request))
            ):
                return rendered
            if tokenizer and tokenizer.kinds & rules.misread_by_tokenize.get(request.api, frozenset()):
                return None
            return await self._by_tokenize(pod, request, rules, templates)
        except CannotRender:
            return None
        except EngineError as error:
            log.warning("pod %s did not answer a request for tokens: %s", pod.id, error)
            return None

    async def _by_render_route(self, pod: Pod, request: InferenceRequest) -> Rendered | None:
        if not self._is_open(pod, route := f"{request.api.value}/render"):
            return None
        body = await _sized(len(request.body), _render_body, request)
        return await self._ask(pod, route, request, body, self._read_render)

    async def _by_tokenize(
        self, pod: Pod, request: InferenceRequest, rules: RenderingRules, templates: ChatTemplates
    ) -> Rendered | None:
        if not self._is_open(pod, _TOKENIZE):
            return None
        request, body = await _sized(request.parsed_bytes // 4, _tokenize_call, request, rules, templates)
        if request.api is Api.CHAT and rules.template_route:
            if (text := await self._ask(pod, rules.template_route, request, body, _read_template)) is None:
                return None
            body = _encoded(request, rules.tokenize_text_body(text, True))
        cut = truncation(request, pod.models.max_model_len if pod.models else None)
        tokens = await self._ask(pod, _TOKENIZE, request, body, self._read_tokenize)
        return Rendered(cut.apply(tokens)) if tokens else None

    async def _ask(
        self, pod: Pod, route: str, request: InferenceRequest, body: bytes, read: Callable[[bytes], T]
    ) -> T | None:
        if not self._is_open(pod, route):
            return None
        try:
            reply = await self._fleet.call(pod, "POST", route, body, _TIMEOUT_SECONDS)
            if reply.status == 200:
                answer = await _sized(len(reply.body), read, reply.body)
                self._backoffs.get(pod.id, {}).pop(route, None)
                return answer
            # A 404 that names the model is about an adapter that has just gone, not about the route.
            if reply.status in _NO_SUCH_ROUTE and f"`{request.model}`".encode() not in reply.body:
                self._back_off(pod, route)
        except (ValueError, RecursionError):
            self._back_off(pod, route)
        except EngineError:
            for failed in {route, _TOKENIZE}:
                self._back_off(pod, failed)
            raise
        return None

    def _is_open(self, pod: Pod, route: str) -> bool:
        return self._backoffs.get(pod.id, {}).get(route, _Backoff()).until <= time.monotonic()

    def _back_off(self, pod: Pod, route: str) -> None:
        """Calls that fail while the route is already left alone were under way together, and count as one."""
        if pod.id in self._fleet.pods and self._is_open(pod, route):
            routes = self._backoffs.setdefault(pod.id, {})
            failures = routes.get(route, _Backoff()).failures
            seconds = _BACKOFF_SECONDS[min(failures, len(_BACKOFF_SECONDS) - 1)]
            routes[route] = _Backoff(failures + 1, time.monotonic() + seconds)

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change in (Change.REMOVED, Change.HEALTHY, Change.RESTARTED):  # It may have come back with other flags.
            self._backoffs.pop(pod.id, None)

    def _read_tokenize(self, body: bytes) -> TokenIds:
        return self._token_ids(msgspec.json.decode(body, type=_TokenizeAnswer).tokens)

    def _read_render(self, body: bytes) -> Rendered:
        answer = msgspec.json.decode(body, type=_RenderAnswer | tuple[_RenderAnswer])
        (answer,) = answer if isinstance(answer, tuple) else (answer,)
        tokens = self._token_ids(answer.token_ids)
        features = answer.features or _RawFeatures()
        if len(features.mm_hashes) + len(features.mm_placeholders) > _MAX_FEATURES_BYTES:
            raise ValueError("too many placeholders")
        hashes = msgspec.json.decode(features.mm_hashes, type=dict[str, list[str]])
        placeholders = msgspec.json.decode(features.mm_placeholders, type=dict[str, list[_Placeholder]])
        media = [
            MediaSpan(identifier, place.offset, place.length)
            for modality, places in placeholders.items()
            for identifier, place in zip(hashes.get(modality, ()), places, strict=True)
        ]
        if not all(0 <= span.offset <= span.offset + span.length <= len(tokens) for span in media):
            raise ValueError("a placeholder lies outside the prompt")
        return Rendered(tokens, tuple(sorted(media, key=lambda span: span.offset)))

    def _token_ids(self, listed: msgspec.Raw) -> TokenIds:
        if len(listed) > 2 * self._max_tokens and bytes(listed).count(b",") >= self._max_tokens:
            raise TooLargeToRender
        return parse_token_ids(listed)


async def _sized(size: int, work: Callable[..., T], *arguments: object) -> T:
    """Works on more than a few bytes in a thread."""
    return work(*arguments) if size <= _INLINE_BYTES else await asyncio.to_thread(work, *arguments)


def _render_body(request: InferenceRequest) -> bytes:
    if request.api is Api.COMPLETIONS:
        prompt = request.prompts[0]
        return _encoded(request, request.fields | {"prompt": prompt.tolist() if isinstance(prompt, array) else prompt})
    # Without `mm_payload` the answer carries every image as a tensor. The last of two equal keys wins.
    more: Fields = {"model": request.model, "mm_payload": "none"}
    if request.api is Api.MESSAGES and "max_tokens" not in request.fields:
        more["max_tokens"] = 1
    return b",".join((memoryview(request.body)[: request.body.rindex(b"}")], msgspec.json.encode(more)[1:]))


def _tokenize_call(
    request: InferenceRequest, rules: RenderingRules, templates: ChatTemplates
) -> tuple[InferenceRequest, bytes]:
    """The request as a chat or a completion, and the body that asks for its tokens. Raises `CannotRender`."""
    request = rules.convert(request, templates)
    if request.api is Api.COMPLETIONS:
        if isinstance(text := request.prompts[0], array):
            raise CannotRender("The prompt is token ids already.")
        body = rules.tokenize_text_body(text, switch(request.fields, "add_special_tokens", True))
    elif has_media(request.fields["messages"]):
        raise CannotRender("/tokenize gives no media hashes, so no block from the first image on could match.")
    else:
        body = rules.tokenize_chat_body(request.fields, templates)
    return request, _encoded(request, body)


def _encoded(request: InferenceRequest, body: Fields) -> bytes:
    try:
        return msgspec.json.encode(body | {"model": request.model})
    except (ValueError, RecursionError):  # Parsed tool arguments can hold half an emoji, or nest without limit.
        raise CannotRender("The request cannot be encoded again.") from None


def _read_template(body: bytes) -> str:
    return msgspec.json.decode(body, type=_TemplateAnswer).prompt
