"""The stages that tokenize a request's prompt and make its keys."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.tokens.request import InferenceRequest
from warmpod_indexer.tokens.tokenizers import GroupPrompts, Tokenizers
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_router.lifecycle.context import RequestContext
from warmpod_router.live.models import ModelDirectory, cache_names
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
class PromptReader:
    fleet: Fleet
    tokenizers: Tokenizers
    models: ModelDirectory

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

    async def key(self, context: RequestContext) -> None:
        request, prompts = context.request, context.prompts
        context.memory.add(sum([len(prompt.tokens) * prompt.tokens.itemsize for prompt, _ in prompts]))
        await next_stage()
        self.describe(request, prompts)
        context.memory.resize(len(context.body))  # The scheduler's side counts the token ids from here on.
        context.memory.add(request.kept_bytes)

    def describe(self, request: Submit, prompts: GroupPrompts) -> None:
        """Adds the adapter and the keys."""
        model = base_model = request.model or ""
        if served := self.fleet.catalog().get(model):
            base_model, request.adapter = cache_names(model, served)
        for prompt, pods in prompts:
            keyed = KeyedPrompt.of(prompt, base_model, request.adapter, BLOCK_SIZE)
            if self.models.has_slots(model):
                keyed.token_ids = prompt.tokens.tobytes()
            if request.prompt is None:
                request.prompt = keyed
            else:
                request.variants += ((keyed, frozenset(pods or ())),)
