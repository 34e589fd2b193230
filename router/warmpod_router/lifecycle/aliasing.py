"""The stage that turns an alias into one of its models, and the metrics that tell those apart."""

from collections.abc import Iterator, Mapping

import xxhash
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily

from warmpod_indexer.tokens.request import Fields, InferenceRequest
from warmpod_proto.runtime.reloader import Reloader
from warmpod_router.lifecycle.context import RequestContext
from warmpod_router.lifecycle.metrics import LATENCY_BUCKETS
from warmpod_router.live.models import ModelDirectory
from warmpod_router.live.records import RequestRecord
from warmpod_router.live.responses import ResponseDirectory
from warmpod_router.protocol import bodies
from warmpod_router.protocol.aliases import Alias
from warmpod_router.protocol.conversations import conversation_of
from warmpod_router.protocol.routes import BodyKind
from warmpod_router.settings import RouterSettings


async def set_model(context: RequestContext, parsed: InferenceRequest | None, model: str) -> None:
    context.request.model = model
    if context.route.body is BodyKind.FORM:
        context.body = bodies.with_form_model(context.body, model)
        return
    context.own_model = model
    context.body = await bodies.off_loop_if_large(bodies.with_model, context.body, model)
    if parsed:
        parsed.model, parsed.fields["model"], parsed.body = model, model, context.body


class AliasResolver:
    by_name: Mapping[str, Alias]

    def __init__(self, models: ModelDirectory, reloader: Reloader[RouterSettings], registry: CollectorRegistry) -> None:
        self._models = models
        self._apply(reloader.settings)
        reloader.subscribe(self._apply)
        prefix, labels = "warmpod_router_alias", ["alias", "model"]
        self._requests = Counter(f"{prefix}_requests", "Requests that ended.", [*labels, "status"], registry=registry)
        self._tokens = Counter(f"{prefix}_tokens", "Tokens that were served.", [*labels, "kind"], registry=registry)
        self._first_byte = Histogram(
            f"{prefix}_first_byte_seconds",
            "From arrival to an answer's first byte.",
            labels,
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        registry.register(self)

    async def resolve(
        self, context: RequestContext, parsed: InferenceRequest | None, headers: Mapping[str, str]
    ) -> None:
        """From here on the request is as if its client had named the model."""
        if (alias := self.by_name.get(context.request.model or "")) is None:
            return
        context.alias = alias.name
        await set_model(context, parsed, self.choose(alias, headers, parsed.fields if parsed else {}, context.body))

    def choose(self, alias: Alias, headers: Mapping[str, str], fields: Fields, body: bytes) -> str:
        if isinstance(previous := fields.get("previous_response_id"), str):
            for model, _ in alias.weights:
                if ResponseDirectory.is_of_model(previous, model):
                    return model
        ranked = alias.ranked(conversation_of(headers, fields) or xxhash.xxh3_64_intdigest(body))
        # A version without pods hands its conversations on, and gets them back when it has some again.
        return next(filter(self._models.can_serve, ranked), ranked[0])

    def ended(self, record: RequestRecord) -> None:
        labels = record.alias, record.model
        self._requests.labels(*labels, record.status).inc()
        if record.status == 200:
            self._first_byte.labels(*labels).observe(record.first_byte_seconds or record.seconds)
            tokens = {"prompt": record.prompt_tokens, "cached": record.hit_tokens, "output": record.output_tokens or 0}
            for kind, count in tokens.items():
                self._tokens.labels(*labels, kind).inc(count)

    def collect(self) -> Iterator[Metric]:
        weights = GaugeMetricFamily("warmpod_router_alias_weight", "As --alias gives it.", labels=["alias", "model"])
        for alias in self.by_name.values():
            for model, weight in alias.weights:
                weights.add_metric([alias.name, model], weight)
        yield weights

    def _apply(self, settings: RouterSettings) -> None:
        self.by_name = {alias.name: alias for alias in settings.alias}
