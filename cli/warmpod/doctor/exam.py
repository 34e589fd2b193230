"""The examination of one healthy pod."""

import contextlib
from dataclasses import dataclass, replace

from warmpod.doctor import wiring
from warmpod.doctor.facts import Facts
from warmpod.doctor.findings import Cause, Code, Finding, PodReport, Probed, failure, warning
from warmpod.doctor.fixes import Fixes
from warmpod.doctor.probes import Outcome, Prober, ProbeRefused
from warmpod.doctor.token_check import TokenCheck
from warmpod.doctor.witnesses import EventSockets, RunningIndexer, Sighting, Subscriber, Witness
from warmpod_indexer.client.common import ClientError
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.pods import MAX_RANKS, ServedModels
from warmpod_proto.runtime.addresses import Endpoint


@dataclass(frozen=True)
class Central:
    """Where the events of pods that are not dialled arrive."""

    endpoint: Endpoint | None
    """None if only a remote indexer knows."""
    ranks: int | None
    witness: Witness | None
    """None if the port is taken, and whoever holds it does not answer."""


@dataclass(frozen=True)
class Clinic:
    """What all examinations share."""

    fleet: Fleet
    sockets: EventSockets
    tokens: TokenCheck
    central: Central | None
    wait: float


class Exam:
    def __init__(self, clinic: Clinic, pod: Pod, served: ServedModels, facts: Facts, report: PodReport) -> None:
        self._clinic = clinic
        self._pod, self._spec = pod, pod.spec
        self._served = served
        self._facts = facts
        self._report = report
        self._central = None if pod.spec.events else clinic.central
        self._fixes = Fixes(pod.spec, served.names[0], facts, self._central.endpoint if self._central else None)
        self._links: dict[int, wiring.Link] = {}

    async def run(self) -> None:
        clinic, spec, report = self._clinic, self._spec, self._report
        witness = self._central.witness if self._central else None
        prober = Prober(clinic.fleet, self._pod, witness, self._facts.block_size, clinic.wait)
        ranks = self._ranks()
        async with contextlib.AsyncExitStack() as stack:
            if spec.events:
                subscriber = await stack.enter_async_context(clinic.sockets.subscribed(spec.events, ranks, bind=False))
                prober, self._links = replace(prober, witness=subscriber), subscriber.links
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
        report.add(await clinic.tokens.run(prober, self._served))

    def _ranks(self) -> int:
        """How many ranks can be both probed and heard."""
        has = min(self._facts.ranks or self._spec.ranks, MAX_RANKS)
        heard = self._spec.ranks if self._spec.events else (self._central and self._central.ranks) or has
        if has > heard or (self._spec.events and has < heard):
            evidence = f"The engine has {has} data-parallel rank{'s' * (has > 1)}, and events are awaited from {heard}."
            self._report.add(failure(evidence, self._fixes.wrong_ranks(has)))
        return min(has, heard)

    async def _probe_rank(self, prober: Prober, rank: int, pinned: bool) -> None:
        report, fixes, model = self._report, self._fixes, self._served.names[0]
        link, pin = self._links.get(rank), rank if pinned else None
        hopeless = self._facts.publishes is False or self._facts.prefix_caching is False
        if hopeless or link not in (None, wiring.Link.SUBSCRIBED):
            prober = replace(prober, witness=None)
        outcome = await prober.probe(model, pin)
        if _differs(outcome):  # On a busy pod, the first may just have been evicted.
            outcome = await prober.probe(model, pin)
        sighting, cached = outcome.sighting, outcome.cached_tokens
        report.probes.append(Probed(rank, len(outcome.probe.tokens), sighting.tokens if sighting else None, cached))

        if self._facts.prefix_caching is False or (cached == 0 and not sighting and not self._facts.prefix_caching):
            report.add(failure("Prefix caching is off: a repeated prompt is computed again.", fixes.caching_off()))
            if self._facts.publishes is False or link not in (None, wiring.Link.SUBSCRIBED):
                report.add(self._silence(rank, outcome))
            return
        if sighting and await self._only_replayed(prober, pin):
            sighting = None
        report.add(self._misfiled(sighting, rank) if sighting else self._silence(rank, outcome))
        if cached is None:
            evidence = "Its usage has no cached_tokens, so predictions cannot be checked."
            report.add(warning(evidence, fixes.no_cached_tokens()))
        if sighting and _differs(outcome):
            report.add(_mispredicted(sighting.tokens, cached))
        if sighting and rank == 0:
            report.add(await self._age(prober, outcome, pin))

    async def _only_replayed(self, prober: Prober, pin: int | None) -> bool:
        """A running indexer that hears nothing from a pod still learns of the probe from its replay socket, late."""
        facts = self._facts
        if not isinstance(prober.witness, RunningIndexer) or self._spec.replay is None:
            return False
        connects = facts.topic is not None and facts.events and not facts.binds
        if connects and wiring.wrong_topic(self._fixes, facts.topic or "", self._served.names):
            return True
        return not await prober.heard_live(self._served.names[0], pin)

    def _silence(self, rank: int, outcome: Outcome) -> Finding | None:
        central, facts, fixes = self._central, self._facts, self._fixes
        if central and facts.publishes is not False:
            if facts.topic is not None and facts.events and not facts.binds:
                topic = wiring.wrong_topic(fixes, facts.topic, self._served.names)
                # A running indexer drops such events unseen. Our own socket would have shown them.
                if topic and not isinstance(central.witness, Subscriber):
                    return topic
                self._report.add(topic)
            if central.witness is None:
                return wiring.unseen(fixes)
            if central.endpoint is None:
                causes = (fixes.events_off(), fixes.bind_connect(), fixes.wrong_topic())
                return failure("No event for the probe reached the indexer. Give its --events to learn more.", *causes)
        topics_seen = central is not None and isinstance(central.witness, Subscriber)
        return wiring.silence(fixes, rank, self._links.get(rank), bool(outcome.cached_tokens), topics_seen)

    def _misfiled(self, sighting: Sighting, rank: int) -> Finding | None:
        """The event came. Would the router credit this pod and rank with it?"""
        if self._central and sighting.topic is not None:
            return wiring.wrong_topic(self._fixes, sighting.topic, self._served.names) or self._other_rank(
                sighting, rank
            )
        if sighting.pod is not None and not wiring.is_name_of(self._spec, sighting.pod):
            # The topic of an engine that binds plays no part.
            topic = [] if self._facts.binds else [self._fixes.wrong_topic()]
            evidence = f"The indexer credits its events to {sighting.pod}."
            return failure(evidence, *topic, self._fixes.wrong_address(sighting.pod))
        return self._other_rank(sighting, rank)

    def _other_rank(self, sighting: Sighting, rank: int) -> Finding | None:
        if sighting.rank == rank:
            return None
        return failure(f"The events of rank {rank} come on the port of rank {sighting.rank}.", self._fixes.wrong_port())

    async def _age(self, prober: Prober, outcome: Outcome, pin: int | None) -> Finding | None:
        engine = f"This engine (version {self._facts.version})" if self._facts.version else "This engine"
        if not outcome.shows_salt:
            # No adapter is probed here: with events on, that stops the oldest engines.
            evidence = (
                f"{engine} leaves cache salts out of its events, and perhaps adapters: their hits go unpredicted."
            )
            return warning(evidence, self._fixes.old_engine())
        adapter = next(iter(self._served.adapters), None)
        if adapter and (await prober.probe(adapter, pin, adapter=True)).sighting is None:
            evidence = f"{engine} does not name adapters in its events, so their hits go unpredicted."
            return warning(evidence, self._fixes.old_engine())
        return None

    async def _replay(self, ranks: int) -> Finding | None:
        effect = "a lost batch or a restarted router leaves this pod `partial`."
        if (replay := self._spec.replay) is None:
            if self._central and self._central.endpoint is None and self._facts.binds and self._facts.replay:
                return None  # The remote indexer dials this pod, and the engine tells it of that socket.
            return warning(f"No replay socket is known, so {effect}", self._fixes.no_replay())
        for endpoint in map(replay.for_rank, range(ranks)):
            if not await self._clinic.sockets.replays(endpoint):
                return warning(f"{endpoint} answers no replay request, so {effect}", self._fixes.no_replay())
        return None


def _differs(outcome: Outcome) -> bool:
    return outcome.sighting is not None and outcome.cached_tokens not in (None, outcome.sighting.tokens)


def _mispredicted(predicted: int, cached: int | None) -> Finding:
    return failure(
        f"Events predict {predicted} cached tokens for the probe, and the engine reports {cached}.",
        Cause(Code.UNANNOUNCED_RULE, "With EAGLE or MTP, use vLLM 0.33 or later, whose events show their rule."),
        Cause(Code.WRONG_RANKS, "If several ranks share this address, add ranks=N to its --pod."),
        Cause(Code.CACHE_CHURN, "If the cache turns over within a second, give it more memory or less traffic."),
    )
