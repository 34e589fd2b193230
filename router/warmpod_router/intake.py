"""Turns a body into what the dispatcher is asked: its model, its tokens and their scores."""

import asyncio
import contextlib

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import Scorer, ScorerUnavailable
from warmpod_indexer.tokens.request import InferenceRequest as Parsed
from warmpod_indexer.tokens.tokenizers import Tokenizers
from warmpod_proto.runtime.errors import ApiError, model_not_found
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_router import bodies
from warmpod_router.decision.request import Request
from warmpod_router.flight import Flight, next_stage
from warmpod_router.metrics import RouterMetrics
from warmpod_router.routes import ROUTES, Route

log = ThrottledLog(__name__)

_INLINE_BYTES = 2**20
_BYTES_PER_TOKEN = 4
# The size of a sound or a picture says little about its cost.
_MAX_GUESSED_TOKENS = 32_768
_FIRST_CHECKS_SECONDS = 2.0


class Intake:
    def __init__(self, fleet: Fleet, tokenizers: Tokenizers, scorer: Scorer, metrics: RouterMetrics) -> None:
        self._fleet = fleet
        self._tokenizers = tokenizers
        self._scorer = scorer
        self._metrics = metrics

    async def read(self, flight: Flight, salt_key: str | None) -> Request:
        """Raises `ApiError`. The candidates are left empty, as they may change until the moment of choice."""
        model, parsed = await self._parse(flight, salt_key)
        if not self._fleet.serving(model):
            await self._await_model(model)
        flight.model = model
        if parsed is not None:
            flight.stream, flight.is_batch = parsed.stream, len(parsed.prompts) > 1
            await next_stage()
            flight.prompt = await self._tokenize(flight, parsed)
            await next_stage()
        request = await self.describe(model, flight.prompt)
        if parsed is not None:
            request.stream, request.max_tokens = parsed.stream, parsed.max_tokens
            if flight.prompt is None or flight.prompt.estimated:
                self._metrics.unscored.labels("no_tokens").inc()
            elif request.scores is None:
                self._metrics.unscored.labels("indexer_unavailable").inc()
        request.size_hint = min(len(flight.body) // _BYTES_PER_TOKEN, _MAX_GUESSED_TOKENS)
        return request

    async def describe(self, model: str | None, prompt: Prompt | None) -> Request:
        request = Request(prompt=prompt, scores=None, candidates=())
        if model is not None and (served := self._fleet.catalog().get(model)):
            request.adapter = None if model in served.names else model
            # Aliases share a cache, and state their `root`. Ollama lists unrelated models, with none.
            request.base_model = served.names[0] if served.root or request.adapter else model
        if prompt is not None and not prompt.estimated:
            with contextlib.suppress(ScorerUnavailable):
                request.scores = await self._scorer.score(prompt)
        return request

    async def _parse(self, flight: Flight, salt_key: str | None) -> tuple[str | None, Parsed | None]:
        route = ROUTES.get(flight.path)
        if route is None:
            return None, None
        if route is Route.FORM:
            return bodies.form_model(flight.body), None
        if route is Route.JSON:
            model = await self._tokenizers.parse_model(flight.body)
            await _edit(flight, salt_key)
            return model, None
        parsed = await self._tokenizers.parse(flight.path, flight.body)
        if salt_key is not None or "vllm_xargs" in parsed.fields:
            if salt := await _edit(flight, salt_key):
                parsed.salt = parsed.fields["cache_salt"] = salt
            parsed.body = flight.body
        return parsed.model, parsed

    async def _await_model(self, model: str | None) -> None:
        """The router may just have started, or the adapter just have been loaded."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CHECKS_SECONDS):
                await self._fleet.settled()
        if model is not None and not self._fleet.knows(model) and self._fleet.serving(None):
            await self._fleet.refresh_models()
        # With no pod heard from, nothing can be said of a name.
        if model is not None and not self._fleet.knows(model) and self._fleet.catalog():
            raise model_not_found(model)
        if not self._fleet.serving(model):
            raise no_pod(model)

    async def _tokenize(self, flight: Flight, parsed: Parsed) -> Prompt | None:
        try:
            return await self._tokenizers.prompt(parsed)
        except ApiError:
            raise
        except Exception as error:
            # A fault here must not cost the request. The error's own text could quote the prompt.
            log.warning("cannot tokenize a prompt: %s", type(error).__name__, request_id=flight.id)
            return None


async def _edit(flight: Flight, salt_key: str | None) -> str | None:
    """Returns the salt that was set, if any."""
    if len(flight.body) <= _INLINE_BYTES:
        flight.body, salt = bodies.edited(flight.body, salt_key)
    else:
        flight.body, salt = await asyncio.to_thread(bodies.edited, flight.body, salt_key)
    return salt


def no_pod(model: str | None) -> ApiError:
    wanted = f"serves {model[:200]!r}" if model else "is available"
    return ApiError(503, f"No healthy pod {wanted}.", code="no_pod", headers={"Retry-After": "1"})
