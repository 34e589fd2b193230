"""The `simulate` command: reads the traffic, makes the runs that the options ask for, and reports them."""

import dataclasses
import functools
import logging
import math
from pathlib import Path
from typing import get_args

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from warmpod.options import suggestion
from warmpod.simulate import plot, report, search
from warmpod.simulate.bound import pooled_bound
from warmpod.simulate.report import Row
from warmpod.simulate.results import Result
from warmpod.simulate.scaling import ScalingSimulation
from warmpod.simulate.settings import Goal, SimulateSettings
from warmpod.simulate.simulation import Simulation
from warmpod.simulate.trace import read_trace
from warmpod.simulate.traffic import Traffic
from warmpod.simulate.workloads import WORKLOADS, generate
from warmpod_indexer.keys import NATIVE, TWIN_NOTICE
from warmpod_proto.runtime.errors import UsageError
from warmpod_router.scheduling.policies import PolicyName
from warmpod_router.tenants.file import read_tenants

log = logging.getLogger(__name__)

_WORKLOAD_REQUESTS = 4000
_PLOTTED_LOADS = (0.5, 0.75, 1.0, 1.25, 1.5)


def run(settings: SimulateSettings) -> int:
    if settings.plot:
        plot.check_can_plot(settings.plot)
    traffic = _read_traffic(settings)
    settings = _with_measured_fleet(settings, traffic)
    traffic = _fitted(traffic, settings)
    if not NATIVE:
        log.warning(TWIN_NOTICE)
    policies: list[PolicyName] = list(dict.fromkeys(settings.policy or get_args(PolicyName)))
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        study = _Study(traffic, settings, progress)
        rows = [study.search(policy, settings.slo) if settings.slo else study.row(policy) for policy in policies]
        curves = {str(policy): study.curve(policy) for policy in policies if settings.plot}
        bound = study.bound(settings.pods)
    if settings.json:
        print(*(report.json_line(row, settings) for row in rows), sep="\n")
    else:
        report.print_table(rows, traffic, settings)
    if settings.plot:
        label = "requests per second" if traffic.duration else "speed"
        plot.draw(
            settings.plot, report.describe(traffic, dataclasses.replace(settings, find="load")), label, curves, bound
        )
    return 0


def load_traffic(settings: SimulateSettings) -> Traffic:
    return _fitted(_read_traffic(settings), settings)


def _with_measured_fleet(settings: SimulateSettings, traffic: Traffic) -> SimulateSettings:
    if not traffic.measured:
        return settings
    taken = {name: value for name, value in traffic.measured.items() if name not in settings.given}
    flags = (f"--{name.replace('_', '-')} {round(value, 3)}" for name, value in taken.items())
    log.info("from the capture: %s", " ".join(flags) or "nothing")
    for name in sorted({"cache_tokens", "step_ms", "prefill_token_us"} - {*traffic.measured, *settings.given}):
        log.warning("the router could not measure --%s, so the default stands in for it", name.replace("_", "-"))
    return dataclasses.replace(settings, **taken)


def _read_traffic(settings: SimulateSettings) -> Traffic:
    name, path = settings.trace, Path(settings.trace).expanduser()
    if name in WORKLOADS:
        traffic = generate(name, settings.requests or _WORKLOAD_REQUESTS, settings.seed)
    elif name == "-" or path.exists():
        traffic = read_trace(path, settings.hash_tokens, settings.requests, settings.time_unit)
    else:
        raise UsageError(
            f"{name!r} is neither a file nor a built-in workload ({', '.join(WORKLOADS)}).{suggestion(name, WORKLOADS)}"
        )
    if settings.tenants_file:
        shares = {name: tenant.share for name, tenant in read_tenants(settings.tenants_file).items()}
        traffic = dataclasses.replace(traffic, tenants=shares)
    return traffic


def _fitted(traffic: Traffic, settings: SimulateSettings) -> Traffic:
    block_size = settings.block_size or traffic.block_size
    if settings.cache_tokens < block_size:
        raise UsageError(
            f"--cache-tokens is less than one block of {block_size} tokens. Raise it, or lower --block-size."
        )
    traffic, cut = traffic.cut_to(settings.cache_tokens // block_size * block_size)
    if cut:
        log.warning("%d requests are longer than a pod's cache (--cache-tokens), and were cut to fit", cut)
    return traffic


class _Study:
    """The runs of one command, behind one progress bar."""

    def __init__(self, traffic: Traffic, settings: SimulateSettings, progress: Progress) -> None:
        self._traffic = traffic
        self._settings = settings
        self._progress = progress
        self._task = progress.add_task("", total=len(traffic.arrivals))
        self._bounds: dict[int, Result] = {}
        self._results: dict[tuple[PolicyName, float], Result] = {}

    def bound(self, pods: int) -> Result:
        if pods not in self._bounds:
            self._progress.reset(self._task, description="one pooled cache")
            self._bounds[pods] = pooled_bound(self._traffic, self._setup(pods, self._settings.speed))
        return self._bounds[pods]

    def row(self, policy: PolicyName) -> Row:
        pods, speed = self._settings.pods, self._settings.speed
        return Row(
            policy, self._result(policy, speed), pods, speed, self.bound(pods), prefill_pods=self._settings.prefill_pods
        )

    def curve(self, policy: PolicyName) -> dict[float, Result]:
        rate = len(self._traffic.arrivals) / self._traffic.duration if self._traffic.duration else 1.0
        speeds = [self._settings.speed * load for load in _PLOTTED_LOADS]
        return {rate * speed: self._result(policy, speed) for speed in speeds}

    def search(self, policy: PolicyName, goal: Goal) -> Row:
        pods, speed, found = self._settings.pods, self._settings.speed, None
        if self._settings.finds_roles:
            return self._search_roles(policy, goal)
        if self._settings.find == "pods":
            if self._within_reach(goal, search.MOST_PODS):
                found = search.fewest_pods(pods, lambda count: self._run(policy, count, speed, goal))
            pods = int(found.value) if found else pods
        else:
            if self._within_reach(goal, pods):
                found = search.highest_speed(speed, lambda value: self._run(policy, pods, value, goal))
            speed = found.value if found else speed
        at_limit, prefill_pods = bool(found and found.at_limit), self._setup(pods, speed).prefill_pods
        return Row(policy, found and found.result, pods, speed, self.bound(pods), at_limit, prefill_pods)

    def _search_roles(self, policy: PolicyName, goal: Goal) -> Row:
        """The fewest pods on which some mix meets the goal. No roles wins if it does, or else the highest goodput."""
        speed, may_be_whole = self._settings.speed, self._settings.split != "always"

        @functools.cache
        def attempt(pods: int, prefill_pods: int) -> Result | None:
            return self._run(policy, pods, speed, goal, prefill_pods)

        def any_mix(pods: int) -> Result | None:
            counts = [0] * may_be_whole + search.prefill_counts(pods)
            return next(filter(None, (attempt(pods, count) for count in counts)), None)

        pods = self._settings.pods
        if not (self._within_reach(goal, search.MOST_PODS) and (found := search.fewest_pods(pods, any_mix))):
            return Row(policy, None, pods, speed, self.bound(pods))
        pods = int(found.value)
        counts = [0] if may_be_whole and attempt(pods, 0) else search.prefill_counts(pods)
        met = {count: result for count in counts if (result := attempt(pods, count))}
        best = max(met, key=lambda count: met[count].goodput)
        return Row(policy, met[best], pods, speed, self.bound(pods), prefill_pods=best)

    def _within_reach(self, goal: Goal, pods: int) -> bool:
        # The margin is for the rare policy that keeps better blocks than one LRU cache would.
        bound = self.bound(pods)
        return (getattr(bound, goal.measure) or 0) < 1.2 * goal.seconds and (bound.itl_p99 or 0) <= (
            goal.itl_p99 or math.inf
        )

    def _result(self, policy: PolicyName, speed: float) -> Result:
        if (policy, speed) not in self._results:
            result = self._run(policy, self._settings.pods, speed, None)
            assert result is not None
            self._results[policy, speed] = result
        return self._results[policy, speed]

    def _run(
        self, policy: PolicyName, pods: int, speed: float, goal: Goal | None, prefill_pods: int | None = None
    ) -> Result | None:
        self._progress.reset(self._task, description=f"{policy}, {pods} pods, speed {speed:.3g}")
        setup = self._setup(pods, speed, prefill_pods)
        simulation = (ScalingSimulation if setup.fleet_changes else Simulation)(self._traffic, setup, policy, goal)
        return simulation.run(lambda ended: self._progress.update(self._task, completed=ended))

    def _setup(self, pods: int, speed: float, prefill_pods: int | None = None) -> SimulateSettings:
        """A fleet of another size has the same share of slow pods, and by default of prefill pods."""
        if prefill_pods is None:
            prefill_pods = min(pods - 1, round(self._settings.prefill_pods * pods / self._settings.pods))
        split = self._settings.split if prefill_pods else "auto"
        slow_pods = round(self._settings.slow_pods * pods / self._settings.pods)
        return dataclasses.replace(
            self._settings, pods=pods, speed=speed, slow_pods=slow_pods, prefill_pods=prefill_pods, split=split
        )
