"""Groups a model's pods by how they render, so that a request is tokenized once for each group."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Gauge

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.registry import Sources, TokenizerLoad, TokenizerRegistry
from warmpod_indexer.tokens.rules import DEFAULT_RULES, RenderingRules
from warmpod_indexer.tokens.template import NO_TEMPLATES, ChatTemplates

# Pods that each load a folder of their own would otherwise cost a tokenizer each.
_MAX_TOKENIZERS = 4


class Deviation(NamedTuple):
    """How a check found a pod to differ from what its engine and its model's files say."""

    variant: int = 0
    """Above 0, the pod's tokens are not ours. Pods with the same number agree with each other."""
    days_ahead: int = 0
    """The pod's date less ours, for a template that prints the date."""


@dataclass(eq=False, slots=True)
class PodGroup:
    model: str
    """The base model's name."""
    rules: RenderingRules
    load: TokenizerLoad | None
    deviation: Deviation = Deviation()  # noqa: RUF009
    pods: tuple[Pod, ...] = ()
    max_model_len: int | None = None
    ids: frozenset[str] = frozenset()
    checked: set[str] = field(default_factory=set)
    """The features of a request that all of its pods have been checked for."""

    @property
    def tokenizer(self) -> ModelTokenizer | None:
        return self.load.tokenizer if self.load else None

    @property
    def trusted_templates(self) -> ChatTemplates:
        """The model's templates, unless the pods are known not to use them."""
        tokenizer = self.tokenizer
        if not tokenizer or self.deviation.variant or tokenizer.kinds & self.rules.rendered_in_code:
            return NO_TEMPLATES
        return tokenizer.templates


class PodGroups:
    def __init__(self, fleet: Fleet, tokenizers: TokenizerRegistry, metrics: CollectorRegistry) -> None:
        self._fleet = fleet
        self._tokenizers = tokenizers
        self._by_model: dict[str, tuple[PodGroup, ...]] = {}
        self._deviations: dict[Pod, Deviation] = {}
        self._models_changed = False
        self._mismatch = Gauge(
            "warmpod_tokenizer_mismatch", "1 for a model whose engines tokenize otherwise.", ["model"], registry=metrics
        )
        fleet.subscribe(self._on_change)

    def of(self, model: str) -> tuple[PodGroup, ...]:
        """Largest first. Empty for a name that neither a pod nor the configuration knows, which bounds the tables."""
        if groups := self._by_model.get(model):
            return groups
        if self._models_changed:
            self._models_changed = False
            listed = ((name, pod) for pod in self._fleet.pods.values() if pod.models for name in pod.models.names)
            self._tokenizers.keep_only({self._sources(name, pod) for name, pod in listed})
        if self._fleet.knows(model):
            groups = self._by_model[model] = self._grouped(model)
        elif load := self._tokenizers.load(self._tokenizers.sources(model, None, DEFAULT_RULES), DEFAULT_RULES):
            groups = self._by_model[model] = (PodGroup(model, DEFAULT_RULES, load),)
        return groups or ()

    def move(self, pod: Pod, deviation: Deviation) -> None:
        """Puts the pod among those that deviate in the same way."""
        if deviation != Deviation() and self._fleet.pods.get(pod.id) is pod:
            self._deviations[pod] = deviation
        elif not self._deviations.pop(pod, None):
            return
        self.forget()
        self._mismatch.clear()
        for other, (variant, _) in self._deviations.items():
            if variant and other.models:
                self._mismatch.labels(other.models.names[0]).set(1)

    def forget(self) -> None:
        """Has the groups made anew when they are next needed."""
        self._by_model.clear()

    def _grouped(self, model: str) -> tuple[PodGroup, ...]:
        pods = self._fleet.serving(model) or [
            pod for pod in self._fleet.pods.values() if pod.models and pod.models.serves(model)
        ]
        sources = {pod: self._sources(model, pod) for pod in pods}
        common = [each for each, _ in Counter(sources.values()).most_common(_MAX_TOKENIZERS)]
        members = defaultdict(list)
        for pod, own in sources.items():
            deviation = self._deviations.get(pod, Deviation())
            members[pod.engine.rendering, own if own in common else common[0], deviation].append(pod)
        groups = []
        for (rules, shared, deviation), same in members.items():
            served = same[0].models or self._fleet.catalog()[model]
            load, ids = self._tokenizers.load(shared, rules), frozenset(pod.id for pod in same)
            groups.append(PodGroup(served.names[0], rules, load, deviation, tuple(same), served.max_model_len, ids))
        return tuple(sorted(groups, key=lambda group: -len(group.pods)))

    def _sources(self, model: str, pod: Pod) -> Sources:
        return self._tokenizers.sources(model, pod.models, pod.engine.rendering)

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change is Change.LOAD:
            return
        self.forget()
        self._models_changed |= change in (Change.MODELS, Change.ENGINE, Change.REMOVED)
        if change in (Change.REMOVED, Change.HEALTHY, Change.RESTARTED):
            self.move(pod, Deviation())  # It may be back with other flags. The next check tells.
