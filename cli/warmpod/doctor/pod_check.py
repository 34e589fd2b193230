"""The checks of one healthy pod."""

import contextlib
from dataclasses import dataclass, replace

from warmpod.doctor import wiring
from warmpod.doctor.facts import EngineFacts
from warmpod.doctor.findings import Cause, Code, Finding, PodReport, ProbeReport, failure, warning
from warmpod.doctor.fixes import Fixes
from warmpod.doctor.observers import EventObserver, IndexerObserver, ObservedHit, ObserverSockets, SocketObserver
from warmpod.doctor.probes import Prober, ProbeRefused, ProbeResult
from warmpod.doctor.token_check import TokenCheck
from warmpod_indexer.client.common import ClientError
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


class PodCheck:
    def __init__(
        self, context: CheckContext, pod: Pod, served: ServedModels, facts: EngineFacts, report: PodReport
    ) -> None:
        self._context = context
        self._pod, self._spec = pod, pod.spec
        self._served = served
        self._facts = facts
        self._report = report
        self._central = None if pod.spec.events else context.central
        self._fixes = Fixes(pod.spec, served.names[0], facts, self._central.endpoint if self._central else None)
        self._dials: dict[int, wiring.DialResult] = {}

    async def run(self) -> None:
        context, spec, report = self._context, self._spec, self._report
        observer = self._central.observer if self._central else None
        prober = Prober(context.fleet, self._pod, observer, self._facts.block_size, context.wait)
        ranks = self._ranks()
        async with contextlib.AsyncExitStack() as stack:
            if spec.events:
                subscriber = await stack.enter_async_context(context.sockets.subscribed(spec.events, ranks, bind=False))
                prober, self._dials = replace(prober, observer=subscriber), subscriber.dials
            try:
                for rank in range(ranks):
                    await self._probe_rank(prober, rank, pinned=max(ranks, self._facts.ranks or 1) > 1)
            except ProbeRefused as error:
                fix = "It must serve /v1/completions with token ids. For a key, give --engine-api-key-file."
                report.add(failure(f"The pod refused the probe. {error}", Cause(Code.PROBE_REFUSED, fix)))
            except ClientError as error:
                fix = "Run the doctor again once the indexer answers."
                report.add(warning(f"The running indexer stopped answering: {error}", Cause(Code.EVENTS_UNSEEN, fix)))
        if self._facts.publishes is not False and (spec.events or self._central):
            report.add(await self._replay(ranks))
        await context.tokens.run(self._pod, self._served, report)

    def _ranks(self) -> int:
        """How many ranks the engine has whose events are also subscribed to."""
        has = min(self._facts.ranks or self._spec.ranks, MAX_RANKS)
        heard = self._spec.ranks if self._spec.events else (self._central and self._central.ranks) or has
        if has > heard or (self._spec.events and has < heard):
            evidence = f"The engine has {has} data-parallel rank{'s' * (has > 1)}, and events are awaited from {heard}."
            self._report.add(failure(evidence, self._fixes.wrong_ranks(has)))
        return min(has, heard)

    async def _probe_rank(self, prober: Prober, rank: int, pinned: bool) -> None:
        report, fixes, model = self._report, self._fixes, self._served.names[0]
        dial, pin = self._dials.get(rank), rank if pinned else None
        publishes_nothing = self._facts.publishes is False or self._facts.prefix_caching is False
        if publishes_nothing or dial not in (None, wiring.DialResult.SUBSCRIBED):
            prober = replace(prober, observer=None)
        result = await prober.probe(model, pin)
        if _differs(result):  # A busy pod may just have evicted the first probe.
            result = await prober.probe(model, pin)
        hit, cached = result.hit, result.cached_tokens
        report.probes.append(ProbeReport(rank, len(result.probe.tokens), hit.tokens if hit else None, cached))

        if self._facts.prefix_caching is False or (cached == 0 and not hit and not self._facts.prefix_caching):
            report.add(failure("Prefix caching is off: a repeated prompt is computed again.", fixes.caching_off()))
            if self._facts.publishes is False or dial not in (None, wiring.DialResult.SUBSCRIBED):
                report.add(self._no_events(rank, result))
            return
        if hit and await self._only_replayed(prober, pin):
            hit = None
        report.add(self._wrongly_credited(hit, rank) if hit else self._no_events(rank, result))
        if cached is None:
            evidence = "Its usage has no cached_tokens, so predictions cannot be checked."
            report.add(warning(evidence, fixes.no_cached_tokens()))
        if hit and _differs(result):
            report.add(_mispredicted(hit.tokens, cached))
        if hit and rank == 0:
            report.add(await self._check_age(prober, result, pin))

    async def _only_replayed(self, prober: Prober, pin: int | None) -> bool:
        """Whether a running indexer got the probe's event from the replay socket, while no live event reaches it."""
        facts = self._facts
        if not isinstance(prober.observer, IndexerObserver) or self._spec.replay is None:
            return False
        connects = facts.topic is not None and facts.events and not facts.binds
        if connects and wiring.wrong_topic(self._fixes, facts.topic or "", self._served.names):
            return True
        return not await prober.heard_live(self._served.names[0], pin)

    def _no_events(self, rank: int, result: ProbeResult) -> Finding | None:
        central, facts, fixes = self._central, self._facts, self._fixes
        if central and facts.publishes is not False:
            if facts.topic is not None and facts.events and not facts.binds:
                topic = wiring.wrong_topic(fixes, facts.topic, self._served.names)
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
            topic = [] if self._facts.binds else [self._fixes.wrong_topic()]
            evidence = f"The indexer credits its events to {hit.pod}."
            return failure(evidence, *topic, self._fixes.wrong_address(hit.pod))
        return self._other_rank(hit, rank)

    def _other_rank(self, hit: ObservedHit, rank: int) -> Finding | None:
        if hit.rank == rank:
            return None
        return failure(f"The events of rank {rank} come on the port of rank {hit.rank}.", self._fixes.wrong_port())

    async def _check_age(self, prober: Prober, result: ProbeResult, pin: int | None) -> Finding | None:
        engine = f"This engine (version {self._facts.version})" if self._facts.version else "This engine"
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
            if self._central and self._central.endpoint is None and self._facts.binds and self._facts.replay:
                return None  # The remote indexer learns of the replay socket from the engine.
            return warning(f"No replay socket is known, so {effect}", self._fixes.no_replay())
        for endpoint in map(replay.for_rank, range(ranks)):
            if not await self._context.sockets.replays(endpoint):
                return warning(f"{endpoint} answers no replay request, so {effect}", self._fixes.no_replay())
        return None


def _differs(result: ProbeResult) -> bool:
    return result.hit is not None and result.cached_tokens not in (None, result.hit.tokens)


def _mispredicted(predicted: int, cached: int | None) -> Finding:
    return failure(
        f"Events predict {predicted} cached tokens for the probe, and the engine reports {cached}.",
        Cause(Code.UNANNOUNCED_RULE, "With EAGLE or MTP, use vLLM 0.33 or later, whose events show their rule."),
        Cause(Code.WRONG_RANKS, "If several ranks share this address, add ranks=N to its --pod."),
        Cause(Code.CACHE_CHURN, "If the cache turns over within a second, give it more memory or less traffic."),
    )
