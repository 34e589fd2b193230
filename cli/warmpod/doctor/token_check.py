"""Tells for each API whether the router's tokens will be the engine's, by comparing them on a few requests."""

import asyncio
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from warmpod.doctor.findings import Cause, Code, Finding, PodReport, failure, warning
from warmpod.doctor.split_legs import send_probe
from warmpod.options import suggestion
from warmpod_indexer.fleet.calls import EngineError
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.pods import ServedModels
from warmpod_indexer.prompt import TokenIds
from warmpod_indexer.tokens.checks import first_difference
from warmpod_indexer.tokens.engine import EngineRenderer
from warmpod_indexer.tokens.groups import PodGroup
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.registry import TokenizerRegistry
from warmpod_indexer.tokens.request import Api, CannotRender, InferenceRequest, parse_request
from warmpod_indexer.tokens.settings import TokenizerChoice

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
    ("a Messages request", Api.MESSAGES, {"system": "Be brief.", "messages": _TURNS}),
    ("a Responses request", Api.RESPONSES, {"instructions": "Be brief.", "input": _TURNS}),
]
_EXACT, _ESTIMATED, _WRONG, _NOT_SERVED = "exact", "estimated", "wrong", "not served"


class _PromptUsage(msgspec.Struct):
    """The fields that add up to the prompt's length, in any API."""

    prompt_tokens: int | None = None
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _CountedAnswer(msgspec.Struct):
    usage: _PromptUsage | None = None


class _SampleResult(NamedTuple):
    verdict: str
    difference: str = ""


class TokenCheck:
    def __init__(self, fleet: Fleet, choices: Iterable[TokenizerChoice]) -> None:
        self._fleet = fleet
        self._engines = EngineRenderer(fleet)
        self._tokenizers = TokenizerRegistry(choices)

    async def run(self, pod: Pod, served: ServedModels, report: PodReport) -> None:
        model, rules = served.names[0], pod.engine.rendering
        load = self._tokenizers.load(self._tokenizers.sources(model, served, rules), rules)
        group = PodGroup(model, rules, load)
        if load:
            await load.wait(_LOAD_SECONDS)
        for name, api, fields in _SAMPLES:
            limit = "max_output_tokens" if api is Api.RESPONSES else "max_tokens"
            request = parse_request(api.value, msgspec.json.encode({"model": model, limit: 1, **fields}))
            verdict, difference = await self._compare(pod, group, request)
            if verdict == _WRONG and _WRONG not in report.apis.values():
                report.add(failure(f"The engine tokenizes {name} otherwise: {difference}.", _mismatch(api, group)))
            # A model that takes no system prompt or no tools is judged by the chats that it does take.
            if api.value not in report.apis or verdict == _WRONG:
                report.apis[api.value] = verdict
        report.add(_inexact(group, [route for route, verdict in report.apis.items() if verdict == _ESTIMATED]))

    async def _compare(self, pod: Pod, group: PodGroup, request: InferenceRequest) -> _SampleResult:
        tokenizer = group.tokenizer
        rendered = await self._engines.render_on(pod, request, tokenizer, group.trusted_templates)
        # The router follows a pod whose date is not its own, so any of three dates will do.
        dated = await asyncio.to_thread(_on_each_date, tokenizer, group, request) if tokenizer else []
        if tokenizer and dated and rendered and rendered.tokens not in dated:
            return _SampleResult(_WRONG, _difference(tokenizer, request.api, dated[0], rendered.tokens))
        if rendered and request.api in (Api.CHAT, Api.COMPLETIONS):
            return _SampleResult(_EXACT)
        # Only an answer shows that the engine converts another API's body as we do.
        served, count = await self._count(pod, request)
        candidates = [rendered.tokens] if rendered else dated
        if not served or not candidates:
            return _SampleResult(_ESTIMATED if served else _NOT_SERVED)
        if count and count not in map(len, candidates):
            return _SampleResult(_WRONG, f"we count {len(candidates[0])} tokens and it counts {count}")
        return _SampleResult(_EXACT)

    async def _count(self, pod: Pod, request: InferenceRequest) -> tuple[bool, int | None]:
        """Whether the pod answers the request, and the prompt's length if it reports one."""
        try:
            reply = await send_probe(self._fleet, pod, request.api.value, msgspec.json.decode(request.body))
            if reply.status != 200:
                return False, None
            usage = msgspec.json.decode(reply.body, type=_CountedAnswer).usage or _PromptUsage()
        except (EngineError, ValueError, RecursionError):
            return False, None
        prompt, *parts = msgspec.structs.astuple(usage)
        return True, prompt or sum(filter(None, parts))


def unused_choices(choices: Iterable[TokenizerChoice], served: Collection[str]) -> Iterator[Finding]:
    for choice in choices:
        if served and choice.model not in served:
            fix = f"Use the model's name in /v1/models.{suggestion(choice.model, served)}"
            evidence = f"--tokenizer {choice} is not used, since no pod lists that model."
            yield warning(evidence, Cause(Code.NO_TOKENIZER, fix))


def _on_each_date(tokenizer: ModelTokenizer, group: PodGroup, request: InferenceRequest) -> list[TokenIds]:
    """Our tokens today, and yesterday and tomorrow if the template prints the date. Empty if we have none."""
    dates = (0, -1, 1) if tokenizer.templates.print_date else (0,)
    try:
        return [tokenizer.tokenize(request, rules=group.rules, days_ahead=days) for days in dates]
    except CannotRender:
        return []


def _difference(tokenizer: ModelTokenizer, api: Api, ours: TokenIds, theirs: TokenIds) -> str:
    at = first_difference(ours, theirs)
    excerpts = [tokens[at : at + _EXCERPT_TOKENS] for tokens in (ours, theirs)]
    # If a plain text differs, the vocabularies may too, and ours cannot spell the engine's ids.
    shown = [ids.tolist() if api is Api.COMPLETIONS else tokenizer.decode(ids, False) for ids in excerpts]
    return f"from token {at} on, we have {shown[0]!r} and it has {shown[1]!r}"


def _inexact(group: PodGroup, estimated: list[str]) -> Finding | None:
    name_tokenizer = f"Give --tokenizer {group.model}=NAME_OR_DIR. For a gated model on the Hub, set HF_TOKEN."
    effect = (
        f"Hits on {', '.join(estimated)} are only estimated" if estimated else "Each prompt costs a call to the engine"
    )
    if group.load and not group.tokenizer:
        cause = group.load.problem or "the tokenizer is still loading"
        return warning(f"{effect}: {cause}.", Cause(Code.NO_TOKENIZER, name_tokenizer))
    causes = []
    if Api.COMPLETIONS.value in estimated:
        causes.append(Cause(Code.NO_TOKENIZER, name_tokenizer))
    if estimated and group.rules.render_flag:
        causes.append(Cause(Code.NO_RENDER_ROUTE, f"Start the engine with {group.rules.render_flag}."))
    return warning(f"{effect}: neither warmpod nor the engine can give their tokens.", *causes) if causes else None


def _mismatch(api: Api, group: PodGroup) -> Cause:
    model = group.model
    otherwise = f"Or let the engine tokenize: --tokenizer {model}=engine"
    if api in (Api.MESSAGES, Api.RESPONSES):
        flag = f", and start the engine with {group.rules.render_flag}" if group.rules.render_flag else ""
        fix = f"This release converts {api.value} in another way. Give --tokenizer {model}=engine{flag}."
        return Cause(Code.TEMPLATE_MISMATCH, fix)
    if api is Api.COMPLETIONS:
        return Cause(
            Code.TOKENIZER_MISMATCH, f"Name the engine's own with --tokenizer {model}=NAME_OR_DIR. {otherwise}"
        )
    fix = (
        "It has another template, perhaps from --chat-template or --default-chat-template-kwargs. Save that as "
        f"chat_template.jinja beside the tokenizer's files, and give --tokenizer {model}=DIR. {otherwise}"
    )
    return Cause(Code.TEMPLATE_MISMATCH, fix)
