"""Compares the tokens that a group of pods was scored with to each pod's own, off the request's path."""

import logging
import random
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter
from xxhash import xxh3_64_intdigest

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.prompt import TokenIds
from warmpod_indexer.tokens.engine import EngineRenderer
from warmpod_indexer.tokens.groups import Deviation, PodGroup, PodGroups
from warmpod_indexer.tokens.local import LocalRenderer, is_large
from warmpod_indexer.tokens.request import Api, InferenceRequest
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.tasks import BackgroundTasks

log = logging.getLogger(__name__)

# Midnight falls on a quarter of an hour in every time zone, and changes what some templates print.
_PERIOD_SECONDS = 900
_MAX_UNANSWERED = 3
# Each variant costs every request a call to an engine.
_VARIANTS = (1, 2, 3)
_OPTIONS = ("tools", "documents", "chat_template_kwargs", "reasoning_effort", "continue_final_message")
_MESSAGE_KEYS = frozenset(("tool_calls", "tool_call_id", "reasoning", "reasoning_content", "name"))


@dataclass(slots=True)
class _PodChecks:
    features: set[str] = field(default_factory=set)
    unanswered: int = 0


class _Comparison(NamedTuple):
    digest: int
    """Of the pod's tokens."""
    differs_at: int | None


class TokenChecker:
    """Checks every pod on the first request with each feature in each period, and one pod on a share of the rest."""

    def __init__(
        self,
        rate: float,
        fleet: Fleet,
        groups: PodGroups,
        local: LocalRenderer,
        engines: EngineRenderer,
        metrics: CollectorRegistry,
    ) -> None:
        self.tasks = BackgroundTasks()
        self._rate = rate
        self._groups = groups
        self._local = local
        self._engines = engines
        self._pods: dict[str, _PodChecks] = defaultdict(_PodChecks)
        self._period = 0.0
        self._busy: set[str] = set()
        checks = Counter("warmpod_token_checks", "Prompts checked against an engine.", ["result"], registry=metrics)
        self._results = {result: checks.labels(result) for result in ("match", "mismatch", "unanswered")}
        fleet.subscribe(self._on_change)

    def sample(self, group: PodGroup, request: InferenceRequest, converted: InferenceRequest, tokens: TokenIds) -> None:
        """A check keeps its request in memory, so a model has one at a time, and a large request has none."""
        if not self._rate or not group.pods or group.model in self._busy or is_large(request):
            return
        if (period := time.time() // _PERIOD_SECONDS) != self._period:
            self._period = period
            self._pods.clear()
            self._groups.forget()
            group.checked.clear()
        features, due = _features(request.api, converted), []
        if not features <= group.checked:
            due = [pod for pod in group.pods if pod.healthy and not features <= self._pods[pod.id].features]
            if not due:
                group.checked |= features
        if due or random.random() < self._rate:
            self._busy.add(group.model)
            self.tasks.start(self._check(group, request, tokens, due or [random.choice(group.pods)], features))

    async def _check(
        self, group: PodGroup, request: InferenceRequest, tokens: TokenIds, pods: list[Pod], features: set[str]
    ) -> None:
        try:
            records = {pod: self._pods[pod.id] for pod in pods}
            answers = await self._compare(group, pods, request, tokens)
            if any(answer.differs_at is not None for answer in answers.values()):
                await self._regroup(group, request, tokens, answers)
            for pod, record in records.items():
                answer = answers.get(pod)
                result = "unanswered" if answer is None else "match" if answer.differs_at is None else "mismatch"
                self._results[result].inc()
                record.unanswered = 0 if answer else record.unanswered + 1
                if answer or record.unanswered >= _MAX_UNANSWERED:
                    record.features |= features
        finally:
            self._busy.discard(group.model)

    async def _compare(
        self, group: PodGroup, pods: Iterable[Pod], request: InferenceRequest, tokens: TokenIds
    ) -> dict[Pod, _Comparison]:
        answers = {}
        for pod in pods:
            try:
                rendered = await self._engines.render_on(pod, request, group.tokenizer, group.trusted_templates)
            except Exception as error:
                # A failed task ends the server, which no client's body may cause. The error's text could quote it.
                log.warning("cannot check a prompt on pod %s: %s", pod.id, type(error).__name__)
                break
            if rendered:
                differs_at = None if rendered.tokens == tokens else first_difference(tokens, rendered.tokens)
                answers[pod] = _Comparison(xxh3_64_intdigest(rendered.tokens), differs_at)
        return answers

    async def _regroup(
        self, group: PodGroup, request: InferenceRequest, tokens: TokenIds, answers: dict[Pod, _Comparison]
    ) -> None:
        """Moves each pod that differs to the pods that gave the same answer, or else to a new variant."""
        answers = answers | await self._compare(group, set(group.pods) - answers.keys(), request, tokens)
        known = await self._other_dates(group, request)
        siblings = [other for other in self._groups.of(request.model) if other.rules is group.rules]
        for other in siblings:
            if other.deviation.variant not in (0, group.deviation.variant):
                for answer in (await self._compare(other, other.pods[:1], request, tokens)).values():
                    known.setdefault(answer.digest, other.deviation)
        taken = {other.deviation.variant for other in siblings}
        unused = (variant for variant in _VARIANTS if variant not in taken)
        for pod, answer in answers.items():
            if answer.differs_at is None:
                continue
            if answer.digest not in known:
                known[answer.digest] = Deviation(next(unused, _VARIANTS[-1]))
            self._groups.move(pod, known[answer.digest])
            if known[answer.digest].variant:
                log.warning(
                    "pod %s tokenizes %s otherwise than expected, from token %d on. Its tokens are asked of the "
                    "engine from now on, which is slower. `warmpod doctor` tells more.",
                    *(pod.id, group.model, answer.differs_at),
                )

    async def _other_dates(self, group: PodGroup, request: InferenceRequest) -> dict[int, Deviation]:
        """The digest of the request's tokens on each date that a pod in another time zone may have."""
        digests = {}
        if (tokenizer := group.tokenizer) and tokenizer.templates.print_date and not group.deviation.variant:
            for days in (-1, 1, 0):
                try:
                    local = await self._local.tokenize(request, tokenizer, group.rules, group.max_model_len, days)
                except ApiError:
                    continue  # That date makes the prompt too long.
                if local:
                    digests[xxh3_64_intdigest(local.tokens)] = Deviation(days_ahead=days)
        return digests

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change in (Change.REMOVED, Change.HEALTHY, Change.RESTARTED):
            self._pods.pop(pod.id, None)


def _features(api: Api, converted: InferenceRequest) -> set[str]:
    """The parts of rendering that a request uses, of a fixed few. Engines can differ from us in each."""
    found = {"prompt", *filter(converted.fields.get, _OPTIONS)}
    if converted.api is Api.CHAT:
        messages = converted.fields["messages"]
        if set(map(type, messages)) != {dict}:
            messages = [message for message in messages if type(message) is dict]
        found |= _MESSAGE_KEYS & set().union(*messages)
        roles = list(map(dict.get, messages, repeat("role")))
        present = {
            "system": "system" in roles,
            "developer": "developer" in roles,
            "later system": "system" in roles[1:],
            "last assistant": roles[-1:] == ["assistant"],
            "parts": list in map(type, map(dict.get, messages, repeat("content"))),
        }
        found.update(filter(present.get, present))
    return set(map(f"{api.name} ".__add__, found))


def first_difference(ours: TokenIds, theirs: TokenIds) -> int:
    differing = (at for at, (one, other) in enumerate(zip(ours, theirs, strict=False)) if one != other)
    return next(differing, min(len(ours), len(theirs)))
