"""The stages that turn a body into what the scheduler is asked: read, parse, tokenize and score."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TypeVar

import xxhash

from warmpod_indexer.engines import STRIPPED_OPTIONS
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import Scorer, ScorerUnavailable
from warmpod_indexer.scores import PodState
from warmpod_indexer.tokens.request import InferenceRequest
from warmpod_indexer.tokens.tokenizers import Tokenizers
from warmpod_proto.runtime.content_encoding import body_too_large, decoded_body
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_router.lifecycle.context import RANK_HEADER, Exchange, Leg, RequestContext
from warmpod_router.lifecycle.metrics import RouterMetrics
from warmpod_router.lifecycle.watchdog import Watch
from warmpod_router.live.membership import Membership
from warmpod_router.live.models import ModelDirectory
from warmpod_router.protocol import bodies
from warmpod_router.protocol.routes import ROUTES, Route
from warmpod_router.scheduling.messages import KeyedPrompt, Submit
from warmpod_router.settings import RouterSettings

log = ThrottledLog(__name__)

_Edit = TypeVar("_Edit")
_Result = TypeVar("_Result")

BLOCK_SIZE = 16
"""The block size of the router's own keys, whatever the engines use."""
_INLINE_BYTES = 2**20
_BYTES_PER_TOKEN = 4
_PARSED_BYTES_PER_BYTE = 4
_FIRST_CHECKS_SECONDS = 2.0


def next_stage() -> Awaitable[None]:
    """Lets the requests that arrived together finish this stage first.

    Each stage pushes the others' code and tables out of the CPU's caches, so a stage at a time is cheaper than a
    request at a time, by up to a quarter.
    """
    return asyncio.sleep(0)


@dataclass
class Intake:
    fleet: Fleet
    tokenizers: Tokenizers
    scorer: Scorer
    membership: Membership
    metrics: RouterMetrics
    models: ModelDirectory
    settings: RouterSettings

    async def read(self, context: RequestContext, exchange: Exchange, watch: Watch) -> None:
        limit, encoding = self.settings.max_body_bytes, exchange.headers.get("content-encoding", "")
        if (_number(exchange.headers.get("content-length"), 20) or 0) > limit:
            raise body_too_large(limit)

        def on_part(size: int) -> None:
            context.memory.add(size)
            watch.quiet = 0.0

        watch.limit = self.settings.client_timeout
        context.body = await decoded_body(exchange.read, encoding, limit, on_part)
        watch.limit = math.inf

    def room_to_parse(self, context: RequestContext) -> AbstractAsyncContextManager[None]:
        return context.memory.scratch(_PARSED_BYTES_PER_BYTE * len(context.body))

    async def parse(self, context: RequestContext) -> InferenceRequest | None:
        """Finds the model, and makes the router's edits to the body. None for a route without a prompt."""
        parsed = None
        match ROUTES.get(context.route):
            case Route.FORM:
                context.model = bodies.form_model(context.body)
            case Route.JSON:
                context.model = context.own_model = await self.tokenizers.parse_model(context.body)
                await _edit(context)
            case Route.PROMPT:
                parsed = await self.tokenizers.parse(context.route, context.body)
                context.memory.add(parsed.parsed_bytes - _PARSED_BYTES_PER_BYTE * len(context.body))
                context.model, context.has_prompt, context.is_batch = parsed.model, True, len(parsed.prompts) > 1
                context.stream, context.max_tokens = parsed.stream, parsed.max_tokens
                own_model, choices = parsed.fields.get("model"), parsed.fields.get("n")
                context.own_model = own_model if isinstance(own_model, str) else parsed.model
                context.is_salted, context.has_choices = bool(parsed.salt), type(choices) is int and choices > 1
                if context.caller.salt_key is not None or not STRIPPED_OPTIONS.keys().isdisjoint(parsed.fields):
                    if salt := await _edit(context):
                        parsed.salt = parsed.fields["cache_salt"] = salt
                    parsed.body = context.body
        context.body_hash = xxhash.xxh3_64_intdigest(context.body)
        if not self.fleet.serving(context.model):
            await self._await_model(context.model)
        return parsed

    async def tokenize(self, context: RequestContext, parsed: InferenceRequest | None) -> None:
        if parsed is None:
            return
        await next_stage()
        try:
            context.prompt = await self.tokenizers.prompt(parsed)
        except ApiError:
            raise
        except Exception as error:
            # A fault here must not cost the request. The error's own text could quote the prompt.
            log.warning("cannot tokenize a prompt: %s", type(error).__name__, request_id=context.id)

    async def score(self, context: RequestContext, exchange: Exchange) -> Submit:
        prompt = context.prompt
        context.memory.add(len(prompt.tokens) * prompt.tokens.itemsize if prompt else 0)
        await next_stage()
        request = await self.describe(context.model, prompt)
        request.stream, request.max_tokens, request.fallbacks = context.stream, context.max_tokens, exchange.fallbacks
        request.must_isolate = context.caller.salt_key is not None
        request.salted_route = context.route if request.must_isolate or context.is_salted else None
        request.size_hint = len(context.body) // _BYTES_PER_TOKEN
        request.rank = _number(exchange.headers.get(RANK_HEADER), 5)
        if context.has_prompt and request.scores is None:
            self.metrics.unscored.labels(
                "indexer_unavailable" if prompt and not prompt.estimated else "no_tokens"
            ).inc()
        # The ids serve only to heal a pod that is not exact, and to see the prefill of a whole answer end.
        if request.stream and all(score.state is PodState.EXACT for score in request.scores or ()):
            context.prompt = None
            context.memory.resize(len(context.body))
        context.memory.add(request.kept_bytes)
        return request

    async def describe(self, model: str | None, prompt: Prompt | None) -> Submit:
        request, base_model = Submit(leg=0, model=model), model or ""
        if model is not None and (served := self.fleet.catalog().get(model)):
            request.adapter = None if model in served.names else model
            # Aliases share a cache, and state their `root`. Ollama lists unrelated models, with none.
            base_model = served.names[0] if served.root or request.adapter else model
        if prompt is not None:
            request.prompt = KeyedPrompt.of(prompt, base_model, request.adapter, BLOCK_SIZE)
            if self.membership.has_slots(model):
                request.prompt.token_ids = prompt.tokens.tobytes()
            if not prompt.estimated:
                with contextlib.suppress(ScorerUnavailable):
                    request.scores = await self.scorer.score(prompt)
                    await self.membership.catch_up(request.scores)
        return request

    async def name_adapter(self, context: RequestContext, leg: Leg) -> None:
        """Writes the leg's adapter into the body by the name that the pod's engine selects it by."""
        if (adapter := leg.request.adapter) is None or context.own_model is None or not context.body:
            return

        def name_on(pod: Pod | None) -> str | None:
            name = pod and pod.models and pod.engine.adapter_model(pod.models.names[0], adapter)
            return name or context.own_model

        name, fallbacks = name_on(leg.pod), leg.assignment.fallbacks
        # A gateway sends a fallback the same body.
        fallbacks[:] = [pod for pod in fallbacks if name_on(self.fleet.pods.get(pod)) == name]
        if name and name != (context.sent_model or context.own_model):
            context.body, context.sent_model = await _in_thread_if_large(bodies.with_model, context.body, name), name

    async def _await_model(self, model: str | None) -> None:
        """Looks once more for a pod, as the router may just have started, or the adapter just have been loaded."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CHECKS_SECONDS):
                await self.fleet.settled()
        if model is not None and not self.fleet.knows(model) and self.fleet.serving(None):
            await self.fleet.refresh_models()
        if not self.fleet.serving(model):
            raise self.models.unavailable(model)


async def _edit(context: RequestContext) -> str | None:
    """Returns the salt that was set, if any."""
    context.body, salt = await _in_thread_if_large(bodies.edited, context.body, context.caller.salt_key)
    return salt


async def _in_thread_if_large(edit: Callable[[bytes, _Edit], _Result], body: bytes, change: _Edit) -> _Result:
    return edit(body, change) if len(body) <= _INLINE_BYTES else await asyncio.to_thread(edit, body, change)


def _number(header: str | None, most_digits: int) -> int | None:
    return int(header) if header and header.isascii() and header.isdecimal() and len(header) <= most_digits else None
