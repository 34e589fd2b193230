"""One policy on one fleet. The routers learn of the pods only as they would live: by events, metrics and answers."""

import functools
import math
import random
import sys
from collections.abc import Callable

from warmpod.simulate.clock import Clock
from warmpod.simulate.pod import Job, SimulatedPod
from warmpod.simulate.results import Result, RunTotals
from warmpod.simulate.settings import Goal, Setup
from warmpod.simulate.traffic import Arrival, Traffic, token_ids
from warmpod_indexer.index import Index, PodCache
from warmpod_indexer.pods import ServedModels
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodState
from warmpod_router.scheduling import messages
from warmpod_router.scheduling.messages import Assignment, KeyedPrompt, Message, Rescore, Submit, Usage
from warmpod_router.scheduling.policies import PolicyName
from warmpod_router.scheduling.scheduler import FleetScheduler
from warmpod_worker.engine.sequence import Sequence

_MODEL = "model"
_SHARING_SECONDS = 0.1  # Routers publish their load every 50 ms, and read it as often.
_PROGRESS_REQUESTS = 50


def simulate(
    traffic: Traffic,
    setup: Setup,
    policy: PolicyName,
    goal: Goal | None = None,
    on_progress: Callable[[int], object] = lambda ended: None,
) -> Result | None:
    """None if `goal` was given and missed. The run then ends as soon as that is certain."""
    simulation = Simulation(traffic, setup, policy, goal)
    tally, shown = simulation.tally, 0
    while (ended := tally.ended) < tally.expected:
        simulation.clock.run_next()
        if ended >= shown + _PROGRESS_REQUESTS:
            on_progress(shown := ended)
            if tally.goal_missed:
                return None
    result = tally.result(policy)
    return result if goal is None or result.meets(goal) else None


class Simulation:
    def __init__(self, traffic: Traffic, setup: Setup, policy: PolicyName, goal: Goal | None = None) -> None:
        self.clock = Clock()
        self.tally = RunTotals(len(traffic.arrivals), goal)
        self._setup = setup
        self._arrivals = traffic.arrivals
        self._dice = random.Random(setup.seed)
        self._index = Index()
        self._pods: dict[str, SimulatedPod] = {}
        self._wake_at: dict[FleetScheduler, float] = {}
        self._in_system = 0
        self._polling_metrics = self._sharing = False

        block_size = setup.block_size or traffic.block_size
        max_held = sys.maxsize if setup.max_held is None else setup.max_held
        self.routers = [
            FleetScheduler(policy, max_held, lambda _: self._pods, block_size, self._dice.getrandbits(32))
            for _ in range(setup.routers)
        ]
        models = ServedModels((_MODEL,), adapters={each.adapter: None for each in traffic.arrivals if each.adapter})
        slow = set(self._dice.sample(range(setup.pods), setup.slow_pods))
        for number in range(setup.pods):
            self._add_pod(f"pod-{number}", models, block_size, setup.slowdown if number in slow else 1.0)
        self.clock.at(0.0, self._arrive, 0)

    def _add_pod(self, name: str, models: ServedModels, block_size: int, slowdown: float) -> None:
        self._index.set_models(name, models)
        cache, publish = self._index.add(name, 0, _MODEL), None
        if not self._setup.estimated:
            cache.state, publish = PodState.EXACT, functools.partial(self._publish, cache)
        self._pods[name] = SimulatedPod(self._setup, block_size, slowdown, self.clock, publish)
        for router in self.routers:
            self._tell(router, messages.PodChanged(name, _MODEL, {0: block_size}))
            self._tell(router, messages.LoadMeasured(name, 0, self._pods[name].metrics()))

    def _arrive(self, number: int) -> None:
        if number + 1 < len(self._arrivals):
            self.clock.at(self._arrival_time(self._arrivals[number + 1]), self._arrive, number + 1)
        self._in_system += 1
        self._keep_polling()
        router, prompt = self._dice.choice(self.routers), self._prompt(number)
        adapter = self._arrivals[number].adapter
        keyed = KeyedPrompt.of(prompt, _MODEL, adapter, router.ledger.memory.block_size)
        scores = self._index.score(prompt)
        self._tell(router, Submit(leg=number, adapter=adapter, prompt=keyed, scores=scores, stream=self._setup.stream))

    def _prompt(self, number: int) -> Prompt:
        arrival = self._arrivals[number]
        return Prompt(arrival.adapter or _MODEL, token_ids(arrival.prompt))

    def _arrival_time(self, arrival: Arrival) -> float:
        return (arrival.time - self._arrivals[0].time) / self._setup.speed

    def _tell(self, router: FleetScheduler, message: Message) -> None:
        """A leg's id is its request's number in the traffic."""
        for decision in router.handle(message, self.clock.now):
            if isinstance(decision, Assignment):
                self._send(router, decision)
            elif isinstance(decision, Rescore):
                self.clock.at(self.clock.now + decision.after_seconds, self._rescore, router, decision)
            else:
                self.tally.refused += 1
                self._in_system -= 1
        if router.wake_at < self._wake_at.get(router, math.inf):
            self._wake_at[router] = router.wake_at
            self.clock.at(router.wake_at, self._wake, router, router.wake_at)

    def _wake(self, router: FleetScheduler, at: float) -> None:
        if self._wake_at.get(router) == at:
            del self._wake_at[router]
            self._tell(router, messages.Tick())

    def _send(self, router: FleetScheduler, assignment: Assignment) -> None:
        arrival = self._arrivals[assignment.leg]
        clock, arrived, first_token_at = self.clock, self._arrival_time(arrival), 0.0

        def on_first_token() -> None:
            nonlocal first_token_at
            first_token_at = clock.now
            if self._setup.stream:
                self._tell(router, messages.FirstToken(assignment.leg))

        def on_end(sequence: Sequence) -> None:
            cached = sequence.cached_tokens or 0
            usage = Usage(sequence.prompt_length, sequence.output_length, cached)
            self._tell(router, messages.Finished(assignment.leg, usage))
            self.tally.add(sequence.prompt_length, cached, first_token_at - arrived, clock.now - arrived)
            self._in_system -= 1

        self._pods[assignment.pod].submit(Job(arrival, on_first_token, on_end))

    def _rescore(self, router: FleetScheduler, asked: Rescore) -> None:
        self._tell(router, messages.Rescored(asked.leg, self._index.score(self._prompt(asked.leg), [asked.pod])))

    def _publish(self, cache: PodCache, payload: bytes) -> None:
        self.clock.at(self.clock.now + self._setup.event_delay_ms / 1000, self._apply, cache, payload)

    @staticmethod
    def _apply(cache: PodCache, payload: bytes) -> None:
        cache.apply(payload)
        cache.seq = 0 if cache.seq is None else cache.seq + 1

    def _keep_polling(self) -> None:
        """Polling rests while the fleet is empty, so that a long gap in a trace costs nothing."""
        if not self._polling_metrics:
            self._read_metrics()
        if not self._sharing and len(self.routers) > 1:
            self._share_load()

    def _read_metrics(self) -> None:
        for name, pod in self._pods.items():
            measured = messages.LoadMeasured(name, 0, pod.metrics())
            for router in self.routers:
                self._tell(router, measured)
        self._polling_metrics = self._in_system > 0
        if self._polling_metrics:
            self.clock.at(self.clock.now + self._setup.metrics_interval, self._read_metrics)

    def _share_load(self) -> None:
        now = self.clock.now
        reports = [router.ledger.shared_load(now) for router in self.routers]
        for own, router in zip(reports, self.routers, strict=True):
            self._tell(router, messages.PeersReported([load for each in reports if each is not own for load in each]))
        self._sharing = self._in_system > 0
        if self._sharing:
            self.clock.at(now + _SHARING_SECONDS, self._share_load)
