"""Asks engines for a request's tokens: by their render route, which sees every input, or else by /tokenize."""

import time
from array import array
from itertools import count
from typing import Any, NamedTuple

import msgspec

from warmpod_indexer.fleet.calls import EngineError, Reply
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.keys import parse_token_ids
from warmpod_indexer.prompt import MediaSpan, TokenIds
from warmpod_indexer.tokens.conversation import has_media, reasoning_of, template_arguments
from warmpod_indexer.tokens.request import Api, CannotRender, InferenceRequest
from warmpod_indexer.tokens.truncation import truncation
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__)

_TOKENIZE = "/tokenize"
_TIMEOUT_SECONDS = 3.0
_NO_SUCH_ROUTE = (401, 403, 404, 405, 501)
# How long a route of a pod is left alone.
_ABSENT_SECONDS, _FAILED_SECONDS = 300.0, 5.0
_PODS_TRIED = 2


class Rendered(NamedTuple):
    tokens: TokenIds
    media: tuple[MediaSpan, ...]
    pod: str
    route: str


class _Placeholder(msgspec.Struct):
    offset: int
    length: int


class _Features(msgspec.Struct):
    mm_hashes: dict[str, list[str]] = {}
    mm_placeholders: dict[str, list[_Placeholder]] = {}


class _RenderAnswer(msgspec.Struct):
    token_ids: msgspec.Raw
    features: _Features | None = None


class _TokenizeAnswer(msgspec.Struct):
    # llama.cpp has a /tokenize of another kind. It answers ours with no tokens and no count.
    tokens: msgspec.Raw
    count: int


class EngineRenderer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._turns = count()
        self._resting: dict[str, dict[str, float]] = {}
        fleet.subscribe(self._on_change)

    async def render(self, request: InferenceRequest, *, may_tokenize: bool = True) -> Rendered | None:
        """The answer of a pod that serves the model, or None if none can tell."""
        pods, turn = self._fleet.serving(request.model), next(self._turns)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        for attempt in range(min(_PODS_TRIED, len(pods))):
            rendered = await self.render_on(pods[(turn + attempt) % len(pods)], request, may_tokenize=may_tokenize)
            if rendered or time.monotonic() > deadline:
                return rendered
        return None

    async def render_on(self, pod: Pod, request: InferenceRequest, *, may_tokenize: bool = True) -> Rendered | None:
        route = f"{request.api.value}/render"
        try:
            if self._is_open(pod, route) and (reply := await self._ask(pod, route, request, _render_body(request))):
                return _read_render(reply, pod.id, route)
            route = _TOKENIZE
            if not may_tokenize or not self._is_open(pod, route) or (body := _tokenize_body(request)) is None:
                return None
            cut = truncation(request, pod.models.max_model_len if pod.models else None)
            if reply := await self._ask(pod, route, request, body):
                tokens = parse_token_ids(bytes(msgspec.json.decode(reply.body, type=_TokenizeAnswer).tokens))
                return Rendered(cut.apply(tokens), (), pod.id, route)
        except CannotRender:
            pass
        except (ValueError, RecursionError):
            self._rest(pod, route, _ABSENT_SECONDS)
        except EngineError as error:
            log.warning("pod %s did not answer %s: %s", pod.id, route, error)
            for failed in (route, _TOKENIZE):
                self._rest(pod, failed, _FAILED_SECONDS)
        return None

    async def _ask(self, pod: Pod, route: str, request: InferenceRequest, body: bytes) -> Reply | None:
        reply = await self._fleet.call(pod, "POST", route, body, _TIMEOUT_SECONDS)
        if reply.status == 200:
            return reply
        # A 404 that names the model is about an adapter that has just gone, not about the route.
        if reply.status in _NO_SUCH_ROUTE and f"`{request.model}`".encode() not in reply.body:
            self._rest(pod, route, _ABSENT_SECONDS)
        return None

    def _is_open(self, pod: Pod, route: str) -> bool:
        return self._resting.get(pod.id, {}).get(route, 0.0) <= time.monotonic()

    def _rest(self, pod: Pod, route: str, seconds: float) -> None:
        if pod.id in self._fleet.pods:
            routes = self._resting.setdefault(pod.id, {})
            routes[route] = max(routes.get(route, 0.0), time.monotonic() + seconds)

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change in (Change.REMOVED, Change.HEALTHY):  # It may have come back with other flags.
            self._resting.pop(pod.id, None)


def _render_body(request: InferenceRequest) -> bytes:
    if request.api is Api.COMPLETIONS:
        return msgspec.json.encode(request.fields | {"prompt": _plain(request.prompts[0])})
    # Without it the answer carries every image as a tensor. The last of two equal keys wins.
    return request.body[: request.body.rindex(b"}")] + b',"mm_payload":"none"}'


def _plain(prompt: str | TokenIds) -> str | list[int]:
    return prompt.tolist() if isinstance(prompt, array) else prompt


def _tokenize_body(request: InferenceRequest) -> bytes | None:
    """The request in the fewer fields that /tokenize has, or None if those cannot express it."""
    fields = request.fields
    body: dict[str, Any] = {
        "model": request.model,
        "add_special_tokens": request.switch("add_special_tokens", request.api is not Api.CHAT),
    }
    if request.api is Api.COMPLETIONS and isinstance(request.prompts[0], str):
        return msgspec.json.encode(body | {"prompt": request.prompts[0]})
    # It tells no media hashes, so no block from the first image on could match.
    if request.api is not Api.CHAT or has_media(fields["messages"]):
        return None
    arguments = template_arguments(request)
    del arguments["tools"]
    body |= {name: arguments.pop(name) for name in ("add_generation_prompt", "continue_final_message")}
    body["chat_template_kwargs"] = {name: value for name, value in arguments.items() if value is not None}
    body["messages"] = list(map(_with_reasoning, fields["messages"]))
    return msgspec.json.encode(body if fields.get("tools") is None else body | {"tools": fields["tools"]})


def _with_reasoning(message: Any) -> Any:
    """The chat route reads `reasoning_content` as `reasoning`, and /tokenize does not."""
    if isinstance(message, dict) and (reasoning := reasoning_of(message)) is not None:
        return message | {"reasoning": reasoning}
    return message


def _read_render(reply: Reply, pod: str, route: str) -> Rendered:
    answer = msgspec.json.decode(reply.body, type=_RenderAnswer | tuple[_RenderAnswer])
    (answer,) = answer if isinstance(answer, tuple) else (answer,)
    tokens, features = parse_token_ids(bytes(answer.token_ids)), answer.features or _Features()
    media = [
        MediaSpan(identifier, place.offset, place.length)
        for modality, places in features.mm_placeholders.items()
        for identifier, place in zip(features.mm_hashes.get(modality, ()), places, strict=True)
    ]
    if not all(0 <= span.offset <= span.offset + span.length <= len(tokens) for span in media):
        raise ValueError("a placeholder lies outside the prompt")
    return Rendered(tokens, tuple(sorted(media, key=lambda span: span.offset)), pod, route)
