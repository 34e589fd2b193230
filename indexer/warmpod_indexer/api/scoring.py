"""What the HTTP and gRPC APIs share: from a request to a prompt, and from a prompt to scores."""

import asyncio
import time
from array import array
from contextlib import nullcontext

import msgspec
from msgspec.structs import replace

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.keys import cut_token_ids
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import PodStatus, Scorer, ScorerUnavailable
from warmpod_indexer.scores import PodFilter, PodScore, PodState, Scores, best_pods
from warmpod_indexer.settings import IndexingSettings
from warmpod_indexer.tokens.request import InferenceRequest
from warmpod_indexer.tokens.tokenizers import GroupPrompts, Tokenizers
from warmpod_proto.runtime.errors import ApiError

_READY_DEADLINE_SECONDS = 10.0
_MAX_NAMED_PODS = 65_536
_LARGEST_PLAIN_BODY = 2**22
# A parsed body can take 25 times its size, so only a few large ones are parsed and tokenized at once.
_LARGE_BODY_BYTES, _LARGE_BODIES = 2**19, 4
# Listing the pods takes time for each, so a larger fleet is listed less often.
_LISTING_SECONDS_PER_POD = 0.001


class _PlainBody(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The commonest request, once its token ids are cut out."""

    model: str
    prompt: tuple[()]
    cache_salt: str | None = None
    pods: list[str] | None = None
    limit: int | None = None


_decode_plain = msgspec.json.Decoder(_PlainBody).decode


class Scoring:
    """Every method raises `ApiError`."""

    def __init__(self, settings: IndexingSettings, scorer: Scorer, tokenizers: Tokenizers, fleet: Fleet) -> None:
        self._settings = settings
        self._scorer = scorer
        self._tokenizers = tokenizers
        self._fleet = fleet
        self._ready_at = time.monotonic() + _READY_DEADLINE_SECONDS
        self._bases: dict[str, str] = {}
        self._bases_due = 0.0
        self._large_bodies = asyncio.Semaphore(_LARGE_BODIES)

    def ready(self) -> bool:
        """Stays true once it is. A deadline makes it true, so that one dead pod keeps no replica out of service."""
        if time.monotonic() < self._ready_at and self._fleet.ready() and self._scorer.ready():
            self._ready_at = 0.0
        return time.monotonic() >= self._ready_at

    async def read_prompts(self, body: bytes) -> tuple[GroupPrompts, PodFilter]:
        """At least one prompt, and the pod filter, of a `/v1/score` body. What cannot be tokenized is `estimated`."""
        if plain := self._read_plain(body):
            return [(plain[0], None)], plain[1]
        async with self._large_bodies if len(body) > _LARGE_BODY_BYTES else nullcontext():
            request = await self._tokenizers.parse("/v1/score", body)
            pods = request.fields.get("pods")
            if isinstance(pods, list):
                check_pod_count(len(pods))
            if pods is not None and not (isinstance(pods, list) and all(isinstance(pod, str) for pod in pods)):
                raise ApiError(400, '`pods` must be a list of pod ids, such as ["10.0.0.5:8000"].', param="pods")
            wanted = PodFilter(pods or None, _checked_limit(request.fields.get("limit")))
            if len(request.prompts) > 1:
                raise ApiError(400, "`prompt` must be one prompt, not a batch.", param="prompt")
            prompts = await self._tokenizers.prompts(request, await self._base_model(request))
        return prompts or [(Prompt(request.model, array("Q"), estimated=True), None)], wanted

    async def score(self, prompts: GroupPrompts, wanted: PodFilter) -> Scores:
        """Scores each pod with its group's prompt. A pod known only from its events gets the first prompt."""
        scores = await self._scores(prompts[0][0], wanted if len(prompts) == 1 else PodFilter(wanted.pods))
        exact = [prompt for prompt, _ in prompts if not prompt.estimated]
        if not exact and any(score.state is not PodState.ESTIMATED for score in scores):
            # An answer of no hits would be a silent wrong one.
            raise ApiError(
                422,
                f"This request cannot be turned into the tokens of {prompts[0][0].model[:200]!r}, here or by its pods. "
                "Send token ids, or name the model's tokenizer with --tokenizer MODEL=NAME_OR_DIR.",
                code="cannot_tokenize",
            )
        if len(prompts) > 1:
            for prompt, group in prompts[1:]:
                own = {score.pod for score in scores}.intersection(group or ())
                scores = [score for score in scores if score.pod not in own]
                scores += await self._scores(prompt, PodFilter(own)) if own else []
            guessed = {pod for prompt, group in prompts if prompt.estimated for pod in group or ()}
            scores = [replace(score, state=PodState.ESTIMATED) if score.pod in guessed else score for score in scores]
            scores.sort(key=lambda score: -score.cached_tokens)
        if wanted.limit and len(prompts) > 1:
            scores = best_pods(scores, wanted.limit, wanted.also)
        return Scores(len(exact[0].tokens) if exact else 0, scores)

    async def pods(self) -> list[PodStatus]:
        try:
            return await self._scorer.list_pods()
        except ScorerUnavailable as error:
            raise _unavailable(error) from None

    async def _scores(self, prompt: Prompt, wanted: PodFilter) -> list[PodScore]:
        try:
            return await self._scorer.score(prompt, *wanted)
        except ScorerUnavailable as error:
            raise _unavailable(error) from None

    def _read_plain(self, body: bytes) -> tuple[Prompt, PodFilter] | None:
        """None for any other body, and for a faulty one: the full reader takes those, and names the fault."""
        if len(body) > _LARGEST_PLAIN_BODY or (cut := cut_token_ids(body)) is None:
            return None
        tokens, rest = cut
        try:
            plain = _decode_plain(rest)
        except ValueError:
            return None
        may_name_an_adapter = ":" in plain.model
        if not plain.model or may_name_an_adapter or not 0 < len(tokens) <= self._settings.max_prompt_tokens:
            return None
        check_pod_count(len(plain.pods or ()))
        wanted = PodFilter(plain.pods or None, _checked_limit(plain.limit))
        return Prompt(plain.model, tokens, plain.cache_salt or None), wanted

    async def _base_model(self, request: InferenceRequest) -> str | None:
        """Whose tokenizer to use for an adapter that only events tell of."""
        if self._fleet.knows(request.model) or (request.prompts and isinstance(request.prompts[0], array)):
            return None
        if time.monotonic() >= self._bases_due:
            pods = await self.pods()
            self._bases = {name: pod.models[0] for pod in pods if pod.models for name in (*pod.adapters, *pod.models)}
            self._bases_due = time.monotonic() + _LISTING_SECONDS_PER_POD * len(pods)
        return self._bases.get(request.model)


def check_pod_count(count: int) -> None:
    if count > _MAX_NAMED_PODS:
        raise ApiError(400, f"`pods` names at most {_MAX_NAMED_PODS:,} pods. Leave it out for all.", param="pods")


def _checked_limit(limit: object) -> int | None:
    if limit is None:
        return None
    if type(limit) is not int or limit < 0:
        raise ApiError(400, "`limit` must be a whole number of pods. Leave it out for all.", param="limit")
    return min(limit, _MAX_NAMED_PODS)


def _unavailable(error: ScorerUnavailable) -> ApiError:
    return ApiError(503, f"No scores can be had: {error}", code="indexer_unavailable")
