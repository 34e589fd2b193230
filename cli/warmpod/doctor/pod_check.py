"""The checks of one healthy pod."""

import contextlib
from dataclasses import dataclass, replace

from warmpod.doctor import wiring
from warmpod.doctor.findings import Cause, Code, Finding, PodReport, ProbeReport, failure, warning
from warmpod.doctor.fixes import Fixes
from warmpod.doctor.isolation import check_isolation
from warmpod.doctor.observers import EventObserver, IndexerObserver, ObservedHit, ObserverSockets, SocketObserver
from warmpod.doctor.probes import Prober, ProbeRefused, ProbeResult
from warmpod.doctor.token_check import TokenCheck
from warmpod_indexer.client.common import ClientError
from warmpod_indexer.engines import Engine
from warmpod_indexer.fleet.calls import EngineError
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.pods import MAX_RANKS, ServedModels
from warmpod_proto.runtime.addresses import Endpoint


@dataclass(frozen=True)
class CentralEvents:
    """Where the events of pods that are not dialled arrive."""

    endpoint: Endpoint | None
    """None if the endpoint is a remote indexer's, and --events does not repeat it."""
    ranks: int | None
    observer: EventObserver | None
    """None if the port is taken, and whoever holds it does not answer."""


@dataclass(frozen=True)
class CheckContext:
    """What the checks of all pods share."""

    fleet: Fleet
    sockets: ObserverSockets
    tokens: TokenCheck
    central: CentralEvents | None
    wait: float
    salt_by_key: bool


class PodCheck:
    def __init__(
        self, context: CheckContext, pod: Pod, served: ServedModels, engine: Engine, report: PodReport
    ) -> None:
        self._context = context
        self._pod, self._spec = pod, pod.spec
        self._served = served
        self._engine = engine
        self._report = report
        self._central = None if pod.spec.events else context.central
        self._fixes = Fixes(pod.spec, served.names[0], engine, self._central.endpoint if self._central else None)
        self._dials: dict[int, wiring.DialResult] = {}

    async def run(self) -> None:
        context, report = self._context, self._report
        prober = Prober(context.fleet, self._pod, None, context.wait)
        try:
            await (self._check_events(prober) if self._engine.can_publish else self._check_estimate(prober))
        except ProbeRefused as error:
            fix = "It must serve /v1/completions with token ids. For a key, give --engine-api-key-file."
            report.add(failure(f"The pod refused the probe. {error}", Cause(Code.PROBE_REFUSED, fix)))
        pin = 0 if (self._engine.ranks or self._spec.ranks) > 1 else None
        await check_isolation(prober, self._served.names[0], pin, context.salt_by_key, report)
        report.add(self._hybrid_model(), await self._check_load())
        await context.tokens.run(self._pod, self._served, report)

    async def _check_estimate(self, prober: Prober) -> None:
        """For an engine without events, whose hit on a repeated prompt is all but the last token."""
        result = await prober.probe(self._served.names[0], None)
        length, cached = len(result.probe.tokens), result.cached_tokens
        self._report.probes.append(ProbeReport(0, length, length - 1, cached))
        if cached is None:
            self._report.add(self._no_cached_tokens())
        elif cached != length - 1:
            evidence = f"A repeated prompt should hit {length - 1} tokens, and the engine reports {cached}."
            rule = Cause(Code.UNANNOUNCED_RULE, self._engine.advice.hit_rule)
            self._report.add(warning(evidence, rule) if cached else failure(evidence, self._fixes.caching_off(), rule))

    def _hybrid_model(self) -> Finding | None:
        if (state := self._engine.unannounced_state) is None:
            return None
        evidence = f"On this model a hit also needs {state}, and the events of {self._engine} do not show that."
        effect = "Nothing mends it. The pod is `estimated`: its scores are upper bounds, and keep conversations on it."
        return warning(evidence, Cause(Code.HYBRID_MODEL, effect))

    async def _check_load(self) -> Finding | None:
        complete = bool(self._pod.load)
        if complete and self._engine.load_path:  # That page shows no queue.
            with contextlib.suppress(EngineError):
                complete = (await self._context.fleet.call(self._pod, "GET", "/metrics")).status == 200
        evidence = "It has no load metrics, so requests that wait there are seen only if this router sent them."
        return None if complete else warning(evidence, Cause(Code.NO_LOAD, self._engine.advice.load_on))

    def _no_cached_tokens(self) -> Finding:
        evidence = "Its usage has no cached_tokens, so predictions cannot be checked."
        return warning(evidence, self._fixes.no_cached_tokens())

    async def _check_events(self, prober: Prober) -> None:
        context, spec, report = self._context, self._spec, self._report
        prober, ranks = replace(prober, observer=self._central.observer if self._central else None), self._ranks()
        async with contextlib.AsyncExitStack() as stack:
            if spec.events:
                subscriber = await stack.enter_async_context(context.sockets.subscribed(spec.events, ranks, bind=False))
                prober, self._dials = replace(prober, observer=subscriber), subscriber.dials
            try:
                for rank in range(ranks):
                    await self._probe_rank(prober, rank, pinned=max(ranks, self._engine.ranks or 1) > 1)
            except ClientError as error:
                fix = "Run the doctor again once the indexer answers."
                report.add(warning(f"The running indexer stopped answering: {error}", Cause(Code.EVENTS_UNSEEN, fix)))
        if self._engine.publishes is not False and (spec.events or self._central):
            report.add(await self._replay(ranks))

    def _ranks(self) -> int:
        """How many ranks the engine has whose events are also subscribed to."""
        has = min(self._engine.ranks or self._spec.ranks, MAX_RANKS)
        heard = self._spec.ranks if self._spec.events else has
        if self._central and self._central.ranks:
            heard = self._central.ranks
            if not self._fixes.reported.binds:  # No sidecar stands between, so ranks connect by their global numbers.
                heard = max(0, heard - self._spec.first_rank)
        if has > heard or (self._spec.events and has < heard):
            evidence = f"The engine has {has} data-parallel rank{'s' * (has > 1)}, and events are awaited from {heard}."
            self._report.add(failure(evidence, self._fixes.wrong_ranks(has)))
        return min(has, heard)

    async def _probe_rank(self, prober: Prober, rank: int, pinned: bool) -> None:
        report, fixes, model = self._report, self._fixes, self._served.names[0]
        dial, pin = self._dials.get(rank), rank if pinned else None
        publishes_nothing = self._engine.publishes is False or self._engine.prefix_caching is False
        if publishes_nothing or dial not in (None, wiring.DialResult.SUBSCRIBED):
            prober = replace(prober, observer=None)
        result = await prober.probe(model, pin)
        if _differs(result):  # A busy pod may just have evicted the first probe.
            result = await prober.probe(model, pin)
        hit, cached = result.hit, result.cached_tokens
        report.probes.append(ProbeReport(rank, len(result.probe.tokens), hit.tokens if hit else None, cached))

        if self._engine.prefix_caching is False or (cached == 0 and not hit and not self._engine.prefix_caching):
            report.add(failure("Prefix caching is off: a repeated prompt is computed again.", fixes.caching_off()))
            if self._engine.publishes is False or dial not in (None, wiring.DialResult.SUBSCRIBED):
                report.add(self._no_events(rank, result))
            return
        if hit and await self._only_replayed(prober, pin):
            hit = None
        report.add(self._wrongly_credited(hit, rank) if hit else self._no_events(rank, result))
        if cached is None:
            report.add(self._no_cached_tokens())
        if hit and _differs(result) and not self._engine.unannounced_state:
            report.add(_mispredicted(self._engine, hit.tokens, cached))
        if hit and rank == 0:
            report.add(await self._check_age(prober, result, pin))

    async def _only_replayed(self, prober: Prober, pin: int | None) -> bool:
        """Whether a running indexer got the probe's event from the replay socket, while no live event reaches it."""
        reported = self._fixes.reported
        if not isinstance(prober.observer, IndexerObserver) or self._spec.replay is None:
            return False
        connects = reported.topic is not None and reported.endpoint and not reported.binds
        if connects and wiring.wrong_topic(self._fixes, reported.topic or "", self._served.names):
            return True
        return not await prober.heard_live(self._served.names[0], pin)

    def _no_events(self, rank: int, result: ProbeResult) -> Finding | None:
        central, reported, fixes = self._central, self._fixes.reported, self._fixes
        if central and self._engine.publishes is not False:
            if reported.topic is not None and reported.endpoint and not reported.binds:
                topic = wiring.wrong_topic(fixes, reported.topic, self._served.names)
                # A running indexer drops events with a wrong topic, which explains why it has none.
                if topic and not isinstance(central.observer, SocketObserver):
                    return topic
                self._report.add(topic)
            if central.observer is None:
                return wiring.unobserved(fixes)
            if central.endpoint is None:
                causes = (fixes.events_off(), fixes.bind_connect(), fixes.wrong_topic())
                return failure("No event for the probe reached the indexer. Give its --events to learn more.", *causes)
        topics_seen = central is not None and isinstance(central.observer, SocketObserver)
        return wiring.no_events(fixes, rank, self._dials.get(rank), bool(result.cached_tokens), topics_seen)

    def _wrongly_credited(self, hit: ObservedHit, rank: int) -> Finding | None:
        """A finding if the router would credit the probe's event to another pod or rank."""
        if self._central and hit.topic is not None:
            return wiring.wrong_topic(self._fixes, hit.topic, self._served.names) or self._other_rank(hit, rank)
        if hit.pod is not None and not wiring.is_name_of(self._spec, hit.pod):
            # A dialled pod is known by its address, so its topic cannot be the cause.
            topic = [] if self._fixes.reported.binds else [self._fixes.wrong_topic()]
            evidence = f"The indexer credits its events to {hit.pod}."
            return failure(evidence, *topic, self._fixes.wrong_address(hit.pod))
        return self._other_rank(hit, rank)

    def _other_rank(self, hit: ObservedHit, rank: int) -> Finding | None:
        if self._spec.local_rank(hit.rank) == rank:
            return None
        return failure(f"The events of rank {rank} come on the port of rank {hit.rank}.", self._fixes.wrong_port())

    async def _check_age(self, prober: Prober, result: ProbeResult, pin: int | None) -> Finding | None:
        engine = f"This engine ({self._engine})"
        if not result.shows_salt:
            # Adapters are not probed: an adapter request crashes the oldest engines when events are on.
            evidence = (
                f"{engine} leaves cache salts out of its events, and perhaps adapters: their hits go unpredicted."
            )
            return warning(evidence, self._fixes.old_engine())
        adapter = next(iter(self._served.adapters), None)
        if adapter and (await prober.probe(adapter, pin, adapter=True)).hit is None:
            evidence = f"{engine} does not name adapters in its events, so their hits go unpredicted."
            return warning(evidence, self._fixes.old_engine())
        return None

    async def _replay(self, ranks: int) -> Finding | None:
        effect = "a lost batch or a restarted router leaves this pod `partial`."
        if (replay := self._spec.replay) is None:
            if (
                self._central
                and self._central.endpoint is None
                and self._fixes.reported.binds
                and self._fixes.reported.replay
            ):
                return None  # The remote indexer learns of the replay socket from the engine.
            return warning(f"No replay socket is known, so {effect}", self._fixes.no_replay())
        for endpoint in map(replay.for_rank, range(ranks)):
            if not await self._context.sockets.replays(endpoint):
                return warning(f"{endpoint} answers no replay request, so {effect}", self._fixes.no_replay())
        return None


def _differs(result: ProbeResult) -> bool:
    return result.hit is not None and result.cached_tokens not in (None, result.hit.tokens)


def _mispredicted(engine: Engine, predicted: int, cached: int | None) -> Finding:
    return failure(
        f"Events predict {predicted} cached tokens for the probe, and the engine reports {cached}.",
        Cause(Code.UNANNOUNCED_RULE, engine.advice.hit_rule),
        Cause(Code.WRONG_RANKS, "If several ranks share this address, add ranks=N to its --pod."),
        Cause(Code.CACHE_CHURN, "If the cache turns over within a second, give it more memory or less traffic."),
    )
