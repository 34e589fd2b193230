"""Compares the router's tokens with an engine's, for a text and for chats."""

import asyncio
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import msgspec

from warmpod.doctor.findings import Cause, Code, Finding, failure, warning
from warmpod.doctor.probes import Prober, ProbeRefused
from warmpod.options import suggestion
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.pods import ServedModels
from warmpod_indexer.tokens.engine import EngineRenderer
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.request import Api, CannotRender, InferenceRequest, parse_request
from warmpod_indexer.tokens.settings import TokenizerChoice
from warmpod_indexer.tokens.shelf import Load, Sources, sources_of
from warmpod_indexer.tokens.tokenizers import first_difference

_LOAD_SECONDS = 120.0
_EXCERPT_TOKENS = 8
_TEXT = "High tide is at 06:10.\n\n12 boats  don't wait: Tórshavn, 潮, \U0001f30a."
_TURNS = [
    {"role": "user", "content": "When is high tide?"},
    {"role": "assistant", "content": "At six."},
    {"role": "user", "content": "And low tide?"},
]
_TOOL = {"name": "tide", "description": "Looks a tide up.", "parameters": {"type": "object", "properties": {}}}
_SAMPLES: list[tuple[str, Api, dict[str, Any]]] = [
    ("a text", Api.COMPLETIONS, {"prompt": _TEXT}),
    ("a chat", Api.CHAT, {"messages": _TURNS}),
    ("a chat with a system prompt", Api.CHAT, {"messages": [{"role": "system", "content": "Be brief."}, _TURNS[0]]}),
    ("a chat with tools", Api.CHAT, {"messages": _TURNS, "tools": [{"type": "function", "function": _TOOL}]}),
]


class TokenCheck:
    def __init__(self, fleet: Fleet, choices: Iterable[TokenizerChoice]) -> None:
        self._engines = EngineRenderer(fleet)
        self._choices = choices
        self._loads: dict[Sources, Load] = {}

    async def run(self, prober: Prober, served: ServedModels) -> Finding | None:
        model = served.names[0]
        load = self._load(sources_of(model, served, self._choices))
        tokenizer = await load.wait(_LOAD_SECONDS) if load else None
        for name, api, fields in _SAMPLES:
            request = parse_request(api.value, msgspec.json.encode({"model": model, **fields}))
            if tokenizer is None:
                return await self._without_tokenizer(prober, request, load)
            if difference := await self._difference(prober, request, tokenizer):
                return failure(f"The engine tokenizes {name} otherwise: {difference}.", _mismatch(api, served))
        return None

    def _load(self, sources: Sources) -> Load | None:
        if sources and sources not in self._loads:
            self._loads[sources] = Load(sources)
        return self._loads.get(sources)

    async def _difference(self, prober: Prober, request: InferenceRequest, tokenizer: ModelTokenizer) -> str | None:
        try:
            ours = await asyncio.to_thread(tokenizer.tokenize, request)
        except CannotRender:
            return None  # The router would ask the engine.
        if rendered := await self._engines.render_on(prober.pod, request):
            if rendered.tokens == ours:
                return None
            at = first_difference(ours, rendered.tokens)
            excerpts = [tokens[at : at + _EXCERPT_TOKENS] for tokens in (ours, rendered.tokens)]
            # Its ids mean nothing in our vocabulary, unless a text has been seen to agree.
            shown = [tokenizer.decode(ids, False) if request.api is Api.CHAT else ids.tolist() for ids in excerpts]
            return f"from token {at} on, we have {shown[0]!r} and it has {shown[1]!r}"
        try:
            count = (await prober.ask(request.api.value, msgspec.json.decode(request.body))).prompt_tokens
        except ProbeRefused:
            return None
        return None if count in (None, len(ours)) else f"we count {len(ours)} tokens and it counts {count}"

    async def _without_tokenizer(self, prober: Prober, request: InferenceRequest, load: Load | None) -> Finding | None:
        asked = await self._engines.render_on(prober.pod, request) is not None
        if asked and load is None:
            return None  # As configured.
        cause = (load.problem or "the tokenizer is still loading") if load else "the engine is to tokenize"
        effect = (
            "Each prompt costs a call to the engine" if asked else "The engine tells no tokens, so texts are guessed"
        )
        fix = f"Give --tokenizer {request.model}=NAME_OR_DIR. For a gated model on the Hub, set HF_TOKEN."
        return warning(f"{effect}: {cause}.", Cause(Code.NO_TOKENIZER, fix))


def unused_choices(choices: Iterable[TokenizerChoice], served: Collection[str]) -> Iterator[Finding]:
    for choice in choices:
        if served and choice.model not in served:
            fix = f"Use the model's name in /v1/models.{suggestion(choice.model, served)}"
            evidence = f"--tokenizer {choice} is not used, since no pod lists that model."
            yield warning(evidence, Cause(Code.NO_TOKENIZER, fix))


def _mismatch(api: Api, served: ServedModels) -> Cause:
    model = served.names[0]
    otherwise = f"Or let the engine tokenize: --tokenizer {model}=engine"
    if api is Api.COMPLETIONS:
        return Cause(
            Code.TOKENIZER_MISMATCH, f"Name the engine's own with --tokenizer {model}=NAME_OR_DIR. {otherwise}"
        )
    fix = (
        "It has another template, perhaps from --chat-template or --default-chat-template-kwargs. Save that as "
        f"chat_template.jinja beside the tokenizer's files, and give --tokenizer {model}=DIR. {otherwise}"
    )
    return Cause(Code.TEMPLATE_MISMATCH, fix)
