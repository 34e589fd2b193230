"""The stages that turn a body into what the scheduler is asked: read, parse, tokenize and score."""

import asyncio
import contextlib
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import Scorer, ScorerUnavailable
from warmpod_indexer.tokens.request import InferenceRequest
from warmpod_indexer.tokens.tokenizers import Tokenizers
from warmpod_proto.runtime.errors import ApiError, model_not_found
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_router.lifecycle.context import RANK_HEADER, Exchange, RequestContext
from warmpod_router.lifecycle.metrics import RouterMetrics
from warmpod_router.lifecycle.watchdog import Watch
from warmpod_router.live.membership import Membership
from warmpod_router.protocol import bodies
from warmpod_router.protocol.errors import body_too_large, no_pod
from warmpod_router.protocol.routes import ROUTES, Route
from warmpod_router.scheduling.messages import KeyedPrompt, Submit

log = ThrottledLog(__name__)

BLOCK_SIZE = 16
"""The block size of the router's own keys, whatever the engines use."""
_INLINE_BYTES = 2**20
_BYTES_PER_TOKEN = 4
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
    max_body_bytes: int

    async def read(self, context: RequestContext, exchange: Exchange, watch: Watch) -> None:
        chunks, size, limit = [], 0, self.max_body_bytes
        if (_number(exchange.headers.get("content-length"), 20) or 0) > limit:
            raise body_too_large(limit)
        while chunk := await exchange.read():
            chunks.append(chunk)
            watch.quiet = 0.0
            if (size := size + len(chunk)) > limit:
                raise body_too_large(limit)
        context.body = b"".join(chunks)

    async def parse(self, context: RequestContext) -> InferenceRequest | None:
        """Finds the model, and makes the router's edits to the body. None for a route without a prompt."""
        model, parsed = None, None
        match ROUTES.get(context.route):
            case Route.FORM:
                model = bodies.form_model(context.body)
            case Route.JSON:
                model = await self.tokenizers.parse_model(context.body)
                await _edit(context)
            case Route.PROMPT:
                parsed = await self.tokenizers.parse(context.route, context.body)
                model, context.is_batch = parsed.model, len(parsed.prompts) > 1
                if context.caller.salt_key is not None or "vllm_xargs" in parsed.fields:
                    if salt := await _edit(context):
                        parsed.salt = parsed.fields["cache_salt"] = salt
                    parsed.body = context.body
        if not self.fleet.serving(model):
            await self._await_model(model)
        context.model = model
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
        await next_stage()

    async def score(
        self, context: RequestContext, parsed: InferenceRequest | None, headers: Mapping[str, str]
    ) -> Submit:
        request = await self.describe(context.model, context.prompt)
        request.size_hint, request.rank = len(context.body) // _BYTES_PER_TOKEN, _number(headers.get(RANK_HEADER), 5)
        if parsed is not None:
            request.stream, request.max_tokens = parsed.stream, parsed.max_tokens
            if context.prompt is None or context.prompt.estimated:
                self.metrics.unscored.labels("no_tokens").inc()
            elif request.scores is None:
                self.metrics.unscored.labels("indexer_unavailable").inc()
        return request

    async def describe(self, model: str | None, prompt: Prompt | None) -> Submit:
        request, base_model = Submit(leg=0, model=model), model or ""
        if model is not None and (served := self.fleet.catalog().get(model)):
            request.adapter = None if model in served.names else model
            # Aliases share a cache, and state their `root`. Ollama lists unrelated models, with none.
            base_model = served.names[0] if served.root or request.adapter else model
        if prompt is not None:
            request.prompt = KeyedPrompt.of(prompt, base_model, request.adapter, BLOCK_SIZE)
            if not prompt.estimated:
                with contextlib.suppress(ScorerUnavailable):
                    request.scores = await self.scorer.score(prompt)
                    await self.membership.catch_up(request.scores)
        return request

    async def _await_model(self, model: str | None) -> None:
        """Looks once more for a pod, as the router may just have started, or the adapter just have been loaded."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CHECKS_SECONDS):
                await self.fleet.settled()
        if model is not None and not self.fleet.knows(model) and self.fleet.serving(None):
            await self.fleet.refresh_models()
        # While no pod has listed its models, the name may well be right.
        if model is not None and not self.fleet.knows(model) and self.fleet.catalog():
            raise model_not_found(model)
        if not self.fleet.serving(model):
            raise no_pod(model)


async def _edit(context: RequestContext) -> str | None:
    """Returns the salt that was set, if any."""
    if len(context.body) <= _INLINE_BYTES:
        context.body, salt = bodies.edited(context.body, context.caller.salt_key)
    else:
        context.body, salt = await asyncio.to_thread(bodies.edited, context.body, context.caller.salt_key)
    return salt


def _number(header: str | None, most_digits: int) -> int | None:
    return int(header) if header and header.isascii() and header.isdecimal() and len(header) <= most_digits else None
