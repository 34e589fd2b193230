"""The stages that tokenize a request's prompt and score it."""

import asyncio
import contextlib
from collections.abc import Awaitable
from dataclasses import dataclass

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.scorer import Scorer, ScorerUnavailable
from warmpod_indexer.scores import PodState
from warmpod_indexer.tokens.request import InferenceRequest
from warmpod_indexer.tokens.tokenizers import GroupPrompts, Tokenizers
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_router.lifecycle.context import RequestContext
from warmpod_router.lifecycle.metrics import RouterMetrics
from warmpod_router.live.membership import Membership
from warmpod_router.protocol.routes import BodyKind
from warmpod_router.scheduling.messages import KeyedPrompt, Submit

log = ThrottledLog(__name__)

BLOCK_SIZE = 16
"""The block size of the router's own keys, whatever the engines use."""


def next_stage() -> Awaitable[None]:
    """Lets the requests that arrived together finish this stage first.

    Each stage pushes the others' code and tables out of the CPU's caches, so a stage at a time is cheaper than a
    request at a time, by up to a quarter.
    """
    return asyncio.sleep(0)


@dataclass
class PromptScorer:
    fleet: Fleet
    tokenizers: Tokenizers
    scorer: Scorer
    membership: Membership
    metrics: RouterMetrics

    async def tokenize(self, context: RequestContext, parsed: InferenceRequest | None) -> None:
        if parsed is None:
            return
        await next_stage()
        try:
            context.prompts = await self.tokenizers.prompts(parsed)
        except ApiError:
            raise
        except Exception as error:
            # A fault here must not cost the request. The error's own text could quote the prompt.
            log.warning("cannot tokenize a prompt: %s", type(error).__name__, request_id=context.id)

    async def score(self, context: RequestContext) -> None:
        request, prompts = context.request, context.prompts
        context.memory.add(sum([len(prompt.tokens) * prompt.tokens.itemsize for prompt, _ in prompts]))
        await next_stage()
        await self.describe(request, prompts)
        if context.route.body is BodyKind.PROMPT and request.scores is None:
            has_tokens = any(not prompt.estimated for prompt, _ in prompts)
            self.metrics.unscored.labels("indexer_unavailable" if has_tokens else "no_tokens").inc()
        # The ids serve only to heal a pod that is not exact, and to see the prefill of a whole answer end.
        if request.stream and all(score.state is PodState.EXACT for score in request.scores or ()):
            context.prompts = []
            context.memory.resize(len(context.body))
        context.memory.add(request.kept_bytes)

    async def describe(self, request: Submit, prompts: GroupPrompts) -> None:
        """Adds the adapter, the keys and the scores. Each pod is scored with the tokens that it would see."""
        model = base_model = request.model or ""
        if served := self.fleet.catalog().get(model):
            request.adapter = None if model in served.names else model
            # Aliases share a cache, and state their `root`. Ollama lists unrelated models, with none.
            base_model = served.names[0] if served.root or request.adapter else model
        for prompt, pods in prompts:
            keyed = KeyedPrompt.of(prompt, base_model, request.adapter, BLOCK_SIZE)
            if self.membership.has_slots(model):
                keyed.token_ids = prompt.tokens.tobytes()
            if request.prompt is None:
                request.prompt = keyed
            else:
                request.variants += ((keyed, frozenset(pods or ())),)
        with contextlib.suppress(ScorerUnavailable):
            by_group = [await self.scorer.score(prompt, pods) for prompt, pods in prompts if not prompt.estimated]
            if len(by_group) > 1:
                by_group = [sorted((s for group in by_group for s in group), key=lambda score: -score.cached_tokens)]
            if by_group:
                request.scores = by_group[0]
                await self.membership.catch_up(request.scores)
