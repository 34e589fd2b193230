"""Turns requests into prompts: here if it can be exact, else by the engine, else as an estimate."""

import asyncio
import logging
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.prompt import MediaSpan, Prompt, TokenIds
from warmpod_indexer.tokens.cache import TokenCache
from warmpod_indexer.tokens.engine import EngineRenderer
from warmpod_indexer.tokens.estimate import estimated_tokens
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.request import Api, CannotRender, InferenceRequest, check_length, parse_model, parse_request
from warmpod_indexer.tokens.settings import TokenSettings
from warmpod_indexer.tokens.shelf import Load, Sources, sources_of
from warmpod_indexer.tokens.truncation import truncation

log = logging.getLogger(__name__)

T = TypeVar("T")

# Up to these sizes the work takes a millisecond or two. Past them it goes to a thread.
_INLINE_BODY_BYTES = 2**19
_INLINE_VALUES = 2048
_INLINE_NEW_CHARACTERS = 2**16
_THREADS = 2
# How long after a load began a request waits for it: before asking the engine, and once that has failed.
_PATIENCE_SECONDS, _LAST_PATIENCE_SECONDS = 1.0, 10.0


@dataclass(slots=True)
class _Model:
    """One base model, with its aliases and adapters."""

    name: str
    load: Load | None
    mismatched_on: str | None = None
    """The pod whose tokens differed from ours."""
    checking: bool = False
    checked: set[tuple[Api, bool]] = field(default_factory=set)
    """The shapes of request that have been checked at least once."""


class Tokenizers:
    """An async context manager."""

    def __init__(self, settings: TokenSettings, fleet: Fleet, registry: CollectorRegistry) -> None:
        self._settings = settings
        self._fleet = fleet
        self._engines = EngineRenderer(fleet)
        self._cache = cache = TokenCache(settings.token_cache_bytes)
        self._threads = ThreadPoolExecutor(_THREADS, "tokens")
        self._loads: dict[Sources, Load] = {}
        self._models: dict[tuple[str, Sources], _Model] = {}
        self._by_name: dict[str, _Model] = {}
        self._fleet_changed = False
        self._checks: set[asyncio.Task[None]] = set()
        prompts = Counter("warmpod_prompts_tokenized", "Prompts, by how they were read.", ["way"], registry=registry)
        self._ways = {way: prompts.labels(way) for way in ("given", "local", "engine", "estimated")}
        checks = Counter("warmpod_token_checks", "Prompts checked against an engine.", ["result"], registry=registry)
        self._results = {result: checks.labels(result) for result in ("match", "mismatch", "unanswered")}
        self._mismatch = Gauge(
            "warmpod_tokenizer_mismatch",
            "1 for a model whose engines tokenize otherwise.",
            ["model"],
            registry=registry,
        )
        size = Gauge("warmpod_token_cache_bytes", "Memory that the token cache holds.", registry=registry)
        size.set_function(lambda: cache.size)
        fleet.subscribe(self._on_change)

    async def __aenter__(self) -> Self:
        for choice in self._settings.tokenizer:
            self._model(choice.model)
        return self

    async def __aexit__(self, *_: object) -> None:
        for check in self._checks:
            check.cancel()
        await asyncio.gather(*self._checks, return_exceptions=True)
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def parse(self, path: str, body: bytes) -> InferenceRequest:
        """`parse_request` under the configured limits. Its `model` is the name that pods list."""
        request = await self._run(len(body) <= _INLINE_BODY_BYTES, lambda: parse_request(path, body, self._settings))
        request.model = self._sglang_adapter(request) or request.model
        return request

    async def parse_model(self, body: bytes) -> str | None:
        return await self._run(len(body) <= _INLINE_BODY_BYTES, lambda: parse_model(body, self._settings))

    async def prompt(self, request: InferenceRequest, base_model: str | None = None) -> Prompt | None:
        """None if there is nothing to go by. Raises `ApiError` for a prompt over the limit.

        A batch is read as its first prompt. `base_model` is for an adapter that only events tell of.
        """
        if request.api is Api.COMPLETIONS:
            if not request.prompts:
                return None
            if not isinstance(given := request.prompts[0], str):
                try:
                    return self._prompt(request, truncation(request, self._context(request)).apply(given), "given")
                except CannotRender:
                    return None
        model = self._model(request.model) or self._model(base_model or "")
        load = model.load if model and not model.mismatched_on and request.api in (Api.CHAT, Api.COMPLETIONS) else None
        tokenizer = (load.tokenizer or await load.wait(_PATIENCE_SECONDS)) if load else None
        if model and tokenizer and (tokens := await self._local(tokenizer, request)) is not None:
            prompt = self._prompt(request, tokens, "local")
            self._sample(model, request, tokens)
            return prompt
        built_in_code = request.api is Api.CHAT and tokenizer is not None and tokenizer.template_is_unused
        if rendered := await self._engines.render(request, may_tokenize=not built_in_code):
            return self._prompt(request, rendered.tokens, "engine", rendered.media)
        late = load and tokenizer is None and await load.wait(_LAST_PATIENCE_SECONDS)
        if late and (tokens := await self._local(late, request)) is not None:
            return self._prompt(request, tokens, "local")
        limit = self._settings.max_prompt_tokens
        tokens = await self._run(_is_small(request), lambda: estimated_tokens(request, limit))
        return self._prompt(request, tokens, "estimated") if tokens else None

    def _sglang_adapter(self, request: InferenceRequest) -> str | None:
        """SGLang lists an adapter by its name, but selects it by `lora_path`, or by the model `BASE:ADAPTER`."""
        base, adapter = request.model, request.fields.get("lora_path")
        if not self._fleet.knows(base):
            base, _, adapter = base.partition(":")
        served = self._fleet.catalog().get(adapter) if isinstance(adapter, str) else None
        return adapter if served and base in served.names and adapter in served.adapters else None

    def _prompt(
        self, request: InferenceRequest, tokens: TokenIds, way: str, media: tuple[MediaSpan, ...] = ()
    ) -> Prompt:
        check_length(len(tokens), self._settings)
        self._ways[way].inc()
        return Prompt(request.model, tokens, request.salt, media, way == "estimated", request.reads_cache)

    async def _run(self, inline: bool, work: Callable[[], T]) -> T:
        if inline:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def _local(self, tokenizer: ModelTokenizer, request: InferenceRequest) -> TokenIds | None:
        context = self._context(request)
        text = None if request.api is Api.CHAT else str(request.prompts[0])
        max_tokens = self._settings.max_prompt_tokens if request.fields.get("truncate_prompt_tokens") is None else None

        def tokenize(max_new_characters: int | None) -> TokenIds | None:
            nonlocal text
            text = tokenizer.render(request) if text is None else text
            pieces = self._cache.encode(tokenizer, text, request.salt, max_new_characters, max_tokens)
            return None if pieces is None else tokenizer.finish(request, pieces, context)

        try:
            if _is_small(request) and (tokens := tokenize(_INLINE_NEW_CHARACTERS)) is not None:
                return tokens
            return await asyncio.get_running_loop().run_in_executor(self._threads, tokenize, None)
        except CannotRender:
            return None

    def _context(self, request: InferenceRequest) -> int | None:
        served = self._fleet.catalog().get(request.model)
        return served.max_model_len if served else None

    def _model(self, name: str) -> _Model | None:
        """None for a name that neither a pod nor the configuration knows, so the tables here are bounded."""
        if self._fleet_changed:
            self._forget_departed()
        if model := self._by_name.get(name):
            return model
        base, sources = key = self._key(name)
        if not sources and not self._fleet.knows(name):
            return None
        if sources and sources not in self._loads:
            self._loads[sources] = Load(sources)
        model = self._by_name[name] = self._models.setdefault(key, _Model(base, self._loads.get(sources)))
        return model

    def _key(self, name: str) -> tuple[str, Sources]:
        served = self._fleet.catalog().get(name)
        return served.names[0] if served else name, sources_of(name, served, self._settings.tokenizer)

    def _on_change(self, pod: Pod, change: Change) -> None:
        self._fleet_changed |= change in (Change.MODELS, Change.REMOVED)
        if change in (Change.REMOVED, Change.HEALTHY):
            # It has been replaced or restarted, perhaps with its flags mended. The next request tells.
            for model in self._models.values():
                if model.mismatched_on == pod.id:
                    model.mismatched_on, model.checked = None, set()
                    self._mismatch.remove(model.name)

    def _forget_departed(self) -> None:
        self._fleet_changed = False
        self._by_name.clear()
        configured = (choice.model for choice in self._settings.tokenizer)
        wanted = set(map(self._key, (*self._fleet.catalog(), *configured)))
        for key in self._models.keys() - wanted:
            if (model := self._models.pop(key)).mismatched_on:
                self._mismatch.remove(model.name)
        for sources in self._loads.keys() - {sources for _, sources in wanted}:
            del self._loads[sources]

    def _sample(self, model: _Model, request: InferenceRequest, tokens: TokenIds) -> None:
        """Checks the first request of each shape, and a share of the rest, while the request goes its way."""
        rate, shape = self._settings.token_check_rate, (request.api, bool(request.fields.get("tools")))
        if (shape in model.checked and random.random() >= rate) or not rate or model.checking:
            return
        if _is_small(request) and self._fleet.serving(request.model):
            model.checking = True
            model.checked.add(shape)
            check = asyncio.create_task(self._check(model, request, tokens))
            self._checks.add(check)
            check.add_done_callback(self._checks.discard)

    async def _check(self, model: _Model, request: InferenceRequest, tokens: TokenIds) -> None:
        try:
            rendered = await self._engines.render(request)
        finally:
            model.checking = False
        self._results["unanswered" if not rendered else "match" if rendered.tokens == tokens else "mismatch"].inc()
        if rendered and rendered.tokens != tokens:
            model.mismatched_on = rendered.pod
            self._mismatch.labels(model.name).set(1)
            log.warning(
                "pod %s tokenizes %s otherwise than we do, from token %d on. Its engines are asked from now on, which "
                "is slower. `warmpod doctor` tells more.",
                *(rendered.pod, model.name, first_difference(tokens, rendered.tokens)),
            )


def _is_small(request: InferenceRequest) -> bool:
    return len(request.body) <= _INLINE_BODY_BYTES and request.values <= _INLINE_VALUES


def first_difference(ours: TokenIds, theirs: TokenIds) -> int:
    differing = (at for at, (one, other) in enumerate(zip(ours, theirs, strict=False)) if one != other)
    return next(differing, min(len(ours), len(theirs)))
