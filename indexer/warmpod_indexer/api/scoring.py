"""What the HTTP and gRPC APIs share: from a request to a prompt, and from a prompt to scores."""

import time
from array import array
from collections.abc import Collection

from warmpod_indexer.api.bodies import read_plain_ids
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import PodStatus, Scorer, ScorerUnavailable
from warmpod_indexer.scores import PodState, Scores
from warmpod_indexer.settings import IndexingSettings
from warmpod_indexer.tokens.request import parse_request
from warmpod_indexer.tokens.tokenizers import Tokenizers
from warmpod_proto.errors import ApiError

_READY_DEADLINE_SECONDS = 10.0


class Scoring:
    """Every method raises `ApiError`."""

    def __init__(self, settings: IndexingSettings, scorer: Scorer, tokenizers: Tokenizers, fleet: Fleet) -> None:
        self._settings = settings
        self._scorer = scorer
        self._tokenizers = tokenizers
        self._fleet = fleet
        self._ready_at = time.monotonic() + _READY_DEADLINE_SECONDS

    def ready(self) -> bool:
        """True for good once caught up, or past a deadline: one dead pod must not keep a replica out of service."""
        if time.monotonic() < self._ready_at and self._fleet.ready() and self._scorer.ready():
            self._ready_at = 0.0
        return time.monotonic() >= self._ready_at

    async def read(self, body: bytes) -> tuple[Prompt, list[str] | None]:
        """The prompt and the pod filter of a `/v1/score` body. A prompt that cannot be tokenized is `estimated`."""
        if plain := read_plain_ids(body, self._settings.max_prompt_tokens):
            return plain
        request = parse_request("/v1/score", body, self._settings)
        pods = request.fields.get("pods")
        if pods is not None and not (isinstance(pods, list) and all(isinstance(pod, str) for pod in pods)):
            raise ApiError(400, '`pods` must be a list of pod ids, such as ["10.0.0.5:8000"].', param="pods")
        if len(request.prompts) > 1:
            raise ApiError(400, "`prompt` must be one prompt, not a batch.", param="prompt")
        prompt = await self._tokenizers.prompt(request)
        return prompt or Prompt(request.model, array("Q"), estimated=True), pods or None

    async def score(self, prompt: Prompt, pods: Collection[str] | None) -> Scores:
        try:
            scores = await self._scorer.score(prompt, pods)
        except ScorerUnavailable as error:
            raise _unavailable(error) from None
        if not prompt.estimated:
            return Scores(len(prompt.tokens), scores)
        if any(score.state is not PodState.ESTIMATED for score in scores):
            # An answer of no hits would be a silent wrong one.
            raise ApiError(
                422,
                f"This request cannot be turned into the tokens of {prompt.model[:200]!r}, here or by its pods. "
                "Send token ids, or name the model's tokenizer with --tokenizer MODEL=NAME_OR_DIR.",
                code="cannot_tokenize",
            )
        return Scores(0, scores)

    async def pods(self) -> list[PodStatus]:
        try:
            return await self._scorer.list_pods()
        except ScorerUnavailable as error:
            raise _unavailable(error) from None


def _unavailable(error: ScorerUnavailable) -> ApiError:
    return ApiError(503, f"No scores can be had: {error}", code="indexer_unavailable")
