"""A fleet that changes during the run: pods are added, drained and replaced, by plan or by `pods_wanted`."""

import copy
import dataclasses
import functools
from array import array
from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from warmpod.simulate.autoscaler import SYNC_SECONDS, Autoscaler
from warmpod.simulate.blocks import MODEL, BlockedRequest
from warmpod.simulate.pod import Job
from warmpod.simulate.results import Result
from warmpod.simulate.settings import FleetChange, Goal, Setup
from warmpod.simulate.simulation import Simulation
from warmpod.simulate.traffic import Piece, Traffic
from warmpod_indexer.pods import Role
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodFilter
from warmpod_router.scheduling.messages import KeyedPrompt, PodChanged, Submit
from warmpod_router.scheduling.policies import PolicyName
from warmpod_router.scheduling.scaling import deletion_cost
from warmpod_router.scheduling.scaling.planner import SURVEY_SECONDS, UPDATE_SECONDS, ScalingPlanner
from warmpod_router.scheduling.scaling.warming import POLL_SECONDS, Warmer, WarmingStep

_TOKEN_BYTES = 256 * 2**20  # A router's default.


@dataclasses.dataclass(eq=False)
class _Replica:
    role: Role
    created_at: float
    name: str | None = None
    """None while it starts."""
    deletion_cost: int = 0


class ScalingSimulation(Simulation):
    def __init__(self, traffic: Traffic, setup: Setup, policy: PolicyName, goal: Goal | None = None) -> None:
        super().__init__(traffic, setup, policy, goal)
        self.replicas = [_Replica(self._role_of(name), 0.0, name) for name in self._pods]
        """Oldest first, with those that are still starting."""
        self.autoscalers: defaultdict[Role, Autoscaler] = defaultdict(Autoscaler)
        self.planners: list[ScalingPlanner] = []
        for router in self.routers:
            router.scaling = ScalingPlanner(
                router.ledger, router.queue, self._prompt_of if setup.warm else None, _TOKEN_BYTES
            )
            self.planners.append(router.scaling)
        self.warmers = [Warmer(router) for router in self.routers if setup.warm]
        self._blocked = functools.lru_cache(64)(lambda leg: BlockedRequest(self._arrivals[leg], self._block_size))
        self._pod_seconds = 0.0
        self._is_polling = False
        self._survey()
        self._every(UPDATE_SECONDS, self._update)
        self._every(SURVEY_SECONDS, self._survey)
        if setup.pod_deletion_cost:
            self._every(deletion_cost.INTERVAL_SECONDS, self._annotate)
        if setup.autoscale:
            self._every(SYNC_SECONDS, self._autoscale)
        for change in setup.change:
            self.clock.at(change.seconds, self.apply, change)

    def run(self, on_progress: Callable[[int], object] = lambda ended: None) -> Result | None:
        if (result := super().run(on_progress)) is None:
            return None
        warmed = sum(warmer.tokens.total() for warmer in self.warmers)
        return replace(result, pod_hours=self.pod_hours(), warmed_tokens=warmed)

    def pod_hours(self) -> float:
        """From each pod's creation to the end of its last request."""
        return (self._pod_seconds + sum(self.clock.now - each.created_at for each in self.replicas)) / 3600

    def metric(self, role: Role) -> float:
        """What the autoscaler reads."""
        return max(planner.wanted().get((MODEL, role), 0) for planner in self.planners)

    def apply(self, change: FleetChange) -> None:
        if change.action == "replace":
            old = list(self.replicas)
            for _ in range(change.pods):
                self._replace_next(old)
            return
        role = self.replicas[-1].role
        self.resize(role, len(self._of_role(role)) + (change.pods if change.action == "add" else -change.pods))

    def resize(self, role: Role, count: int) -> None:
        replicas = self._of_role(role)
        for _ in range(count - len(replicas)):
            self._create(role, lambda: None)
        for replica in self._first_to_go(replicas)[: max(0, len(replicas) - max(1, count))]:
            self.drain(replica)

    def drain(self, replica: _Replica) -> None:
        """As when a pod starts to terminate: it leaves the fleet at once, and finishes its requests."""
        self.replicas.remove(replica)
        self._pod_seconds += self.clock.now - replica.created_at
        if replica.name is not None:
            pod = self.remove_pod(replica.name)
            self._index.remove(replica.name)
            while self._index.tidy():
                pass
            for router in self.routers:
                self._tell(router, PodChanged(replica.name, MODEL, {}, role=replica.role))
            self._charge_until(lambda: not pod.metrics().running)
            self._survey()

    def _role_of(self, pod: str) -> Role:
        return self.routers[0].ledger.pods[pod][0].pool.role

    def _of_role(self, role: Role) -> list[_Replica]:
        return [each for each in self.replicas if each.role == role]

    @staticmethod
    def _first_to_go(replicas: list[_Replica]) -> list[_Replica]:
        """A ReplicaSet's order: those that are not ready, then the cheapest, then the newest."""
        return sorted(replicas, key=lambda each: (each.name is not None, each.deletion_cost, -each.created_at))

    def _create(self, role: Role, on_ready: Callable[[], object]) -> None:
        self.replicas.append(replica := _Replica(role, self.clock.now))
        self.clock.at(self.clock.now + self._setup.startup_seconds, self._join, replica, on_ready)

    def _join(self, replica: _Replica, on_ready: Callable[[], object]) -> None:
        if replica in self.replicas:
            replica.name = self.add_pod(role=replica.role)
            self._survey()
        on_ready()

    def _replace_next(self, old: list[_Replica]) -> None:
        """A rolling update without spare GPUs: a pod goes, and the next goes when its successor is ready."""
        if left := self._first_to_go([each for each in old if each in self.replicas]):
            self.drain(left[0])
            self._create(left[0].role, lambda: self._replace_next(old))

    def _charge_until(self, has_ended: Callable[[], bool]) -> None:
        if not has_ended():
            self._pod_seconds += 1
            self.clock.at(self.clock.now + 1, self._charge_until, has_ended)

    def _every(self, seconds: float, call: Callable[[], object]) -> None:
        def repeat() -> None:
            call()
            self._every(seconds, call)

        self.clock.at(self.clock.now + seconds, repeat)

    def _update(self) -> None:
        for planner in self.planners:
            planner.update(self.clock.now)

    def _survey(self) -> None:
        for planner in self.planners:
            for _ in planner.take_survey(self._pods, self.clock.now):
                pass
        for warmer in self.warmers:
            warmer.plan(self.clock.now)
        if not self._is_polling:
            self._poll_warmers()

    def _annotate(self) -> None:
        ready = {each.name: each for each in self.replicas if each.name}
        written = {name: each.deletion_cost for name, each in ready.items()}
        for name, cost in deletion_cost.writes_due(self.planners[0].survey, written).items():
            ready[name].deletion_cost = cost

    def _autoscale(self) -> None:
        for role in sorted({each.role for each in self.replicas}):
            count = self.autoscalers[role].replicas(self.metric(role), len(self._of_role(role)), self.clock.now)
            self.resize(role, min(count, self._setup.max_pods or count))

    def _prompt_of(self, leg: int) -> Prompt:
        """Only its length matters, as it takes room in the router."""
        request = self._in_system[leg][0]
        return Prompt(request.arrival.adapter or MODEL, array("Q", bytes(8 * request.prompt_tokens)))

    def _poll_warmers(self) -> None:
        for warmer in self.warmers:
            self._warm(warmer)
        self._is_polling = any(warmer.jobs for warmer in self.warmers)
        if self._is_polling:
            self.clock.at(self.clock.now + POLL_SECONDS, self._poll_warmers)

    def _warm(self, warmer: Warmer) -> None:
        for job in list(warmer.due(self.clock.now)):
            request = self._prefix(job.turn.leg, job.run.end)
            keyed = KeyedPrompt(job.run.end, request.keys[: request.reusable_blocks].tobytes(), False, True)
            scores = self._score(request, PodFilter())
            scored = Submit(leg=job.turn.leg, adapter=request.arrival.adapter, prompt=keyed, scores=scores)
            scored.is_prefill = job.target is not None and job.target.prefills_only
            if step := warmer.start(job, scored, self.clock.now):
                self._send_step(warmer, step)

    def _send_step(self, warmer: Warmer, step: WarmingStep) -> None:
        def on_end(_: object) -> None:
            warmer.finish(step, True, self.clock.now)
            self.clock.at(self.clock.now, self._warm, warmer)

        self._pods[step.target.pod].submit(Job(self._prefix(step.job.turn.leg, step.tokens), lambda: None, on_end))

    def _prefix(self, leg: int, tokens: int) -> BlockedRequest:
        """The start of a request's prompt, with one token of output."""
        request = copy.copy(self._blocked(leg))
        request.arrival, request.prompt_tokens = request.arrival._replace(output=Piece(0, 1)), tokens
        request.reusable_blocks = (tokens - 1) // self._block_size
        return request
