"""Turns requests into prompts: here if it can be exact, else by the engine, else as an estimate."""

import asyncio
from array import array
from contextlib import AsyncExitStack
from typing import Any, NamedTuple, Self

from prometheus_client import CollectorRegistry, Counter, Gauge

from warmpod_indexer.engines import listed_name
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.prompt import MediaSpan, Prompt, TokenIds
from warmpod_indexer.tokens.checks import TokenChecker
from warmpod_indexer.tokens.engine import EngineRenderer
from warmpod_indexer.tokens.estimate import estimated_tokens
from warmpod_indexer.tokens.groups import PodGroup, PodGroups
from warmpod_indexer.tokens.local import LocalRenderer
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.registry import TokenizerRegistry
from warmpod_indexer.tokens.request import Api, CannotRender, InferenceRequest, check_length, parse_model, parse_request
from warmpod_indexer.tokens.rules import DEFAULT_RULES
from warmpod_indexer.tokens.settings import TokenSettings
from warmpod_indexer.tokens.shared_pieces import SharedPieces
from warmpod_indexer.tokens.template import NO_TEMPLATES
from warmpod_indexer.tokens.truncation import truncation

GroupPrompts = list[tuple[Prompt, frozenset[str] | None]]
"""Each prompt with the ids of the pods that would see it. None stands for all pods."""

# How long after a load began a request waits for it: before asking the engine, and once that has failed.
_PATIENCE_SECONDS, _LAST_PATIENCE_SECONDS = 1.0, 10.0


class _Tokenized(NamedTuple):
    tokens: TokenIds
    way: str
    media: tuple[MediaSpan, ...] = ()


class Tokenizers:
    """An async context manager."""

    def __init__(
        self, settings: TokenSettings, fleet: Fleet, registry: CollectorRegistry, shared: SharedPieces | None = None
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._local = local = LocalRenderer(settings, shared)
        self._engines = EngineRenderer(fleet, settings.max_prompt_tokens)
        self._groups = PodGroups(fleet, TokenizerRegistry(settings.tokenizer), registry)
        self._checker = TokenChecker(settings.token_check_rate, fleet, self._groups, local, self._engines, registry)
        self._exits = AsyncExitStack()
        prompts = Counter("warmpod_prompts_tokenized", "Prompts, by how they were read.", ["way"], registry=registry)
        self._ways = {way: prompts.labels(way) for way in ("given", "local", "engine", "estimated")}
        size = Gauge("warmpod_token_cache_bytes", "Memory that the token cache holds.", registry=registry)
        size.set_function(lambda: local.cache.size)

    async def __aenter__(self) -> Self:
        self._exits.callback(self._local.close)
        await self._exits.enter_async_context(self._checker.tasks)
        for choice in self._settings.tokenizer:
            self._groups.of(choice.model)  # Starts to load it.
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._exits.__aexit__(*error)

    async def parse(self, path: str, body: bytes, default_model: str | None = None) -> InferenceRequest:
        """`parse_request` under the configured limits. Its `model` is the name that pods list."""
        request = await self._local.run(lambda: parse_request(path, body, self._settings, default_model), len(body))
        request.model = listed_name(request.model, request.fields, self._fleet.catalog())
        return request

    async def parse_model(self, body: bytes) -> str | None:
        return await self._local.run(lambda: parse_model(body, self._settings), len(body))

    async def prompt(self, request: InferenceRequest, base_model: str | None = None) -> Prompt | None:
        """The prompt that most pods would see."""
        prompts = await self.prompts(request, base_model)
        return prompts[0][0] if prompts else None

    async def prompts(self, request: InferenceRequest, base_model: str | None = None) -> GroupPrompts:
        """Largest group first, and empty if there is nothing to go by. Raises `ApiError` for a prompt over the limit.

        A batch is read as its first prompt. `base_model` is for an adapter that only events tell of.
        """
        groups = self._groups.of(request.model) or self._groups.of(base_model or "")
        if len(groups) <= 1:
            prompt = await self._prompt(request, groups[0] if groups else PodGroup(request.model, DEFAULT_RULES, None))
            return [(prompt, None)] if prompt else []
        prompts = await asyncio.gather(*(self._prompt(request, group) for group in groups))
        if all(prompt == prompts[0] for prompt in prompts):
            return [(prompts[0], None)] if prompts[0] else []
        return [(prompt, group.ids) for prompt, group in zip(prompts, groups, strict=True) if prompt]

    async def _prompt(self, request: InferenceRequest, group: PodGroup) -> Prompt | None:
        if request.api is Api.COMPLETIONS and (not request.prompts or isinstance(request.prompts[0], array)):
            found = _given(request, group)
        else:
            found = await self._tokenized(request, group)
        if found is None:
            return None
        check_length(len(found.tokens), self._settings)
        self._ways[found.way].inc()
        reads_cache = group.rules.reads_cache(request)
        return Prompt(request.model, found.tokens, request.salt, found.media, found.way == "estimated", reads_cache)

    async def _tokenized(self, request: InferenceRequest, group: PodGroup) -> _Tokenized | None:
        load = None if group.deviation.variant else group.load
        tokenizer = load and (load.tokenizer or await load.wait(_PATIENCE_SECONDS))
        if tokenizer and (found := await self._locally(request, group, tokenizer)):
            return found
        if rendered := await self._engines.render(group.pods, request, group.tokenizer, group.trusted_templates):
            if not tokenizer and len(group.pods) > 1:
                self._checker.sample(group, request, request, rendered.tokens)
            return _Tokenized(rendered.tokens, "engine", rendered.media)
        late = load and not tokenizer and await load.wait(_LAST_PATIENCE_SECONDS)
        if late and (found := await self._locally(request, group, late)):
            return found
        limit = self._settings.max_prompt_tokens
        tokens = await self._local.run(lambda: estimated_tokens(request, limit), len(request.body), request.values)
        return _Tokenized(tokens, "estimated") if tokens else None

    async def _locally(
        self, request: InferenceRequest, group: PodGroup, tokenizer: ModelTokenizer
    ) -> _Tokenized | None:
        local = await self._local.tokenize(
            request, tokenizer, group.rules, group.max_model_len, group.deviation.days_ahead
        )
        if local is None:
            return None
        self._checker.sample(group, request, local.converted, local.tokens)
        return _Tokenized(local.tokens, "local")


def _given(request: InferenceRequest, group: PodGroup) -> _Tokenized | None:
    if not request.prompts or not isinstance(ids := request.prompts[0], array):
        return None
    try:
        return _Tokenized(
            truncation(group.rules.convert(request, NO_TEMPLATES), group.max_model_len).apply(ids), "given"
        )
    except CannotRender:
        return None
