"""One policy on one fleet. The routers learn of the pods only as they would live: by events, metrics and answers."""

import functools
import itertools
import math
import random
import sys
from collections.abc import Callable

from warmpod.simulate.blocks import MODEL, BlockedRequest
from warmpod.simulate.clock import Clock
from warmpod.simulate.pod import Job, SimulatedPod
from warmpod.simulate.results import Result, RunTotals
from warmpod.simulate.settings import Goal, Setup
from warmpod.simulate.traffic import Traffic
from warmpod_indexer.engines.handshake import TransferRules
from warmpod_indexer.index import Index, PodCache
from warmpod_indexer.pods import Role, ServedModels
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodFilter, PodScore, PodState
from warmpod_router.scheduling import messages
from warmpod_router.scheduling.messages import Assignment, KeyedPrompt, Message, Rescore, Submit, Usage
from warmpod_router.scheduling.policies import PolicyName
from warmpod_router.scheduling.scheduler import FleetScheduler
from warmpod_worker.engine.sequence import Sequence

_METRICS_SECONDS = 1.0
_OWN_METRICS_SECONDS = {"weighted": 0.05}  # llm-d reads metrics this often, and its rule knows load only from them.
_SHARING_SECONDS = 0.1  # Routers publish their load every 50 ms, and read it as often.
_PROGRESS_REQUESTS = 50
_TRANSFER = TransferRules("simulated", routes=("",))


def simulate(
    traffic: Traffic,
    setup: Setup,
    policy: PolicyName,
    goal: Goal | None = None,
    on_progress: Callable[[int], object] = lambda ended: None,
) -> Result | None:
    """None if `goal` was given and missed. The run then ends as soon as that is certain."""
    return Simulation(traffic, setup, policy, goal).run(on_progress)


class Simulation:
    def __init__(self, traffic: Traffic, setup: Setup, policy: PolicyName, goal: Goal | None = None) -> None:
        self.clock = Clock()
        self.tally = RunTotals(len(traffic.arrivals), goal, setup.good_seconds)
        self.tally.expected_gaps = sum([max(0, each.output.length - 1) for each in traffic.arrivals])
        self._setup, self._policy = setup, policy
        self._arrivals, self._shares = traffic.arrivals, traffic.shares()
        self._dice = random.Random(setup.seed)
        self._index = Index(seed=setup.seed)
        self._pods: dict[str, SimulatedPod] = {}
        self._answering: dict[str, None] = {}
        self._prefilling: dict[str, None] = {}
        self._pod_numbers = itertools.count()
        self._wake_at: dict[FleetScheduler, float] = {}
        self._in_system: dict[int, tuple[BlockedRequest, float]] = {}
        """The requests that have come and not ended, each with the time at which it came."""
        self._metrics_seconds = setup.metrics_interval or _OWN_METRICS_SECONDS.get(policy, _METRICS_SECONDS)
        self._all_read_at = -math.inf
        self._polling_metrics = self._sharing = self._stopped = False

        self._block_size = setup.block_size or traffic.block_size
        max_held = sys.maxsize if setup.max_held is None else setup.max_held
        self.routers = [
            FleetScheduler(policy, max_held, self._eligible, self._block_size, self._dice.getrandbits(32))
            for _ in range(setup.routers)
        ]
        for router in self.routers:
            router.split = setup.split
        adapters = [each.adapter for each in traffic.arrivals if each.adapter]
        self._models = ServedModels((MODEL,), adapters=dict.fromkeys(adapters))
        slow = set(self._dice.sample(range(setup.pods), setup.slow_pods))
        for number in range(setup.pods):
            self.add_pod(setup.slowdown if number in slow else 1.0, "prefill" if number < setup.prefill_pods else None)
        follows = [None if setup.open_loop else each.follows for each in traffic.arrivals]
        self._next_turn = {before: number for number, before in enumerate(follows) if before is not None}
        self._timed = (number for number, before in enumerate(follows) if before is None)
        self._plan_arrival()

    def run(self, on_progress: Callable[[int], object] = lambda ended: None) -> Result | None:
        tally, shown, run_next = self.tally, 0, self.clock.run_next
        while (ended := tally.ended) < tally.expected:
            run_next()
            if ended >= shown + _PROGRESS_REQUESTS:
                on_progress(shown := ended)
                if tally.goal_missed:
                    return None
        result = tally.result(self._policy)
        return result if tally.goal is None or result.meets(tally.goal) else None

    def add_pod(self, slowdown: float = 1.0, role: Role | None = None) -> str:
        """By default it answers requests."""
        role = role or ("decode" if self._setup.prefill_pods else "both")
        self._index.set_models(name := f"pod-{next(self._pod_numbers)}", self._models)
        cache, publish = self._index.add(name, 0, MODEL), None
        if not self._setup.estimated:
            cache.state, publish = PodState.EXACT, functools.partial(self._publish, cache)
        self._pods[name] = SimulatedPod(self._setup, self._block_size, slowdown, self.clock, publish, self.tally.gaps)
        (self._prefilling if role == "prefill" else self._answering)[name] = None
        for router in self.routers:
            self._tell(router, messages.PodChanged(name, MODEL, {0: self._block_size}, None, role, _TRANSFER))
            self._tell(router, messages.LoadMeasured(name, 0, self._pods[name].metrics()))
        return name

    def remove_pod(self, name: str) -> SimulatedPod:
        """It gets no new request, and finishes those that it has."""
        del (self._prefilling if name in self._prefilling else self._answering)[name]
        return self._pods.pop(name)

    def stop_arrivals(self) -> None:
        """The run then ends with the requests that have come."""
        self.tally.expected, self._stopped = self.tally.ended + len(self._in_system), True

    def _eligible(self, request: Submit) -> dict[str, None]:
        return self._prefilling if request.is_prefill else self._answering

    def _plan_arrival(self) -> None:
        if (number := next(self._timed, None)) is not None:
            time = (self._arrivals[number].time - self._arrivals[0].time) / self._setup.speed
            self.clock.at(time, self._plan_arrival)
            self.clock.at(time, self._arrive, number)

    def _arrive(self, number: int) -> None:
        if self._stopped:
            return
        request = BlockedRequest(arrival := self._arrivals[number], self._block_size)
        self._in_system[number] = request, self.clock.now
        self._keep_polling()
        keyed = KeyedPrompt(request.prompt_tokens, request.keys[: request.reusable_blocks].tobytes(), False, True)
        submit = Submit(leg=number, adapter=arrival.adapter, prompt=keyed, stream=self._setup.stream)
        submit.tenant, submit.may_split = self._shares.get(arrival.tenant), True
        router = self._dice.choice(self.routers)
        submit.scores = self._score(request, router.pods_to_score(submit))
        self._tell(router, submit)

    def _tallies(self, number: int) -> list[RunTotals]:
        share = self._shares.get(self._arrivals[number].tenant)
        return (
            [self.tally, self.tally.tenants.setdefault(share.name, RunTotals(0, None, self._setup.good_seconds))]
            if share
            else [self.tally]
        )

    def _leave(self, number: int) -> None:
        del self._in_system[number]
        if (turn := self._next_turn.get(number)) is not None:
            self.clock.at(self.clock.now + self._arrivals[turn].think_seconds / self._setup.speed, self._arrive, turn)

    def _score(self, request: BlockedRequest, wanted: PodFilter) -> list[PodScore]:
        prompt = Prompt(request.arrival.adapter or MODEL, request.ids[: request.reusable_blocks + 1])
        scores, size = self._index.score(prompt, *wanted), self._block_size
        for at, score in enumerate(scores):
            if tokens := score.cached_tokens * size:
                scores[at] = PodScore(score.pod, score.rank, tokens, {"gpu": tokens}, score.state, score.seq)
        return scores

    def _tell(self, router: FleetScheduler, message: Message) -> None:
        """A leg's id is its request's number in the traffic."""
        for decision in router.handle(message, self.clock.now):
            if isinstance(decision, Assignment):
                self._send(router, decision)
            elif isinstance(decision, Rescore):
                self.clock.at(self.clock.now + decision.after_seconds, self._rescore, router, decision)
            else:
                for tally in self._tallies(decision.leg):
                    tally.refused += 1
                self._leave(decision.leg)
        if router.wake_at < self._wake_at.get(router, math.inf):
            self._wake_at[router] = router.wake_at
            self.clock.at(router.wake_at, self._wake, router, router.wake_at)

    def _wake(self, router: FleetScheduler, at: float) -> None:
        if self._wake_at.get(router) == at:
            del self._wake_at[router]
            self._tell(router, messages.Tick())

    def _send(self, router: FleetScheduler, assignment: Assignment) -> None:
        request, arrived = self._in_system[assignment.leg]
        clock, pod, prefill = self.clock, self._pods[assignment.pod], assignment.prefill
        prefill_hit: int | None = None

        def on_first_token() -> None:
            if self._setup.stream:
                self._tell(router, messages.FirstToken(assignment.leg))

        def on_end(sequence: Sequence) -> None:
            cached = sequence.cached_tokens or 0 if prefill_hit is None else prefill_hit
            usage = Usage(sequence.prompt_length, sequence.output_length, cached)
            self._tell(router, messages.Finished(assignment.leg, usage))
            first_token = (job.first_token_at or 0.0) - arrived
            for tally in self._tallies(assignment.leg):
                tally.add(sequence.prompt_length, cached, first_token, clock.now - arrived, clock.now, job.longest_gap)
                tally.split += prefill is not None
            self._leave(assignment.leg)

        def on_prefilled(sequence: Sequence) -> None:
            nonlocal prefill_hit
            prefill_hit, job.on_received = sequence.cached_tokens or 0, lambda: source.unpin(sequence)
            self._tell(router, messages.Finished(~assignment.leg, Usage(sequence.prompt_length, 1, prefill_hit)))
            pod.submit(job)

        job = Job(request, on_first_token, on_end)
        if prefill is None:
            pod.submit(job)
        else:
            (source := self._pods[prefill.pod]).submit(Job(request, lambda: None, on_prefilled, keeps_blocks=True))

    def _rescore(self, router: FleetScheduler, asked: Rescore) -> None:
        if present := self._in_system.get(asked.leg):
            self._tell(router, messages.Rescored(asked.leg, self._score(present[0], PodFilter([asked.pod]))))

    def _publish(self, cache: PodCache, payload: bytes) -> None:
        self.clock.at(self.clock.now + self._setup.event_delay_ms / 1000, self._apply, cache, payload)

    def _apply(self, cache: PodCache, payload: bytes) -> None:
        if cache.pod in self._pods:
            cache.apply(payload)
            cache.seq = 0 if cache.seq is None else cache.seq + 1

    def _keep_polling(self) -> None:
        """Polling rests while the fleet is empty, so that a long gap in a trace costs nothing."""
        if not self._polling_metrics:
            self._read_metrics()
        if not self._sharing and len(self.routers) > 1:
            self._share_load()

    def _read_metrics(self) -> None:
        """To save time, a reading that has not changed is repeated only once a second."""
        now = self.clock.now
        if read_all := now - self._all_read_at > 0.99 * _METRICS_SECONDS:
            self._all_read_at = now
        for name, pod in self._pods.items():
            if read_all or pod.changed:
                measured = messages.LoadMeasured(name, 0, pod.metrics())
                for router in self.routers:
                    self._tell(router, measured)
        self._polling_metrics = bool(self._in_system)
        if self._polling_metrics:
            self.clock.at(now + self._metrics_seconds, self._read_metrics)

    def _share_load(self) -> None:
        now = self.clock.now
        reports = [router.ledger.shared_load(now) for router in self.routers]
        for own, router in zip(reports, self.routers, strict=True):
            self._tell(router, messages.PeersReported([load for each in reports if each is not own for load in each]))
        self._sharing = bool(self._in_system)
        if self._sharing:
            self.clock.at(now + _SHARING_SECONDS, self._share_load)
