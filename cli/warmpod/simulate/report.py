"""Prints results, as a table or as JSON lines."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warmpod.simulate.results import Result
from warmpod.simulate.settings import SimulateSettings
from warmpod.simulate.traffic import Traffic

_TIMES = {"ttft_mean": "TTFT\nmean", "ttft_p50": "p50", "ttft_p90": "p90", "ttft_p99": "p99", "e2e_mean": "e2e\nmean"}
_MOST_TENANTS = 10


class Row(NamedTuple):
    policy: str
    result: Result | None
    """None if no load or fleet size met the goal."""
    pods: int
    speed: float
    bound: Result
    at_limit: bool = False
    prefill_pods: int = 0


def json_line(row: Row, settings: SimulateSettings) -> str:
    fields = msgspec.structs.asdict(row.result) if row.result else dict.fromkeys(Result.__struct_fields__)
    fields |= {"policy": row.policy, "pods": row.pods, "speed": row.speed, "simulated": True}
    fields |= {"bound_hit_rate": row.bound.hit_rate, "bound_ttft_mean": row.bound.ttft_mean}
    fields["goodput"] = row.result and row.result.goodput
    if settings.prefill_pods or settings.finds_roles:
        fields["prefill_pods"] = row.prefill_pods if row.result else None
    else:
        del fields["split_share"]
    if settings.slo:
        fields |= {"slo": str(settings.slo), "slo_met": row.result is not None, "at_limit": row.at_limit}
        if row.result is None:
            fields["pods" if settings.find == "pods" else "speed"] = None
    if not settings.fleet_changes:
        del fields["pod_hours"], fields["warmed_tokens"]
    if not fields["tenants"]:
        del fields["tenants"]
    rounded = {key: float(f"{value:.6g}") if isinstance(value, float) else value for key, value in fields.items()}
    return msgspec.json.encode(rounded).decode()


def describe(traffic: Traffic, settings: SimulateSettings) -> str:
    pods = "pods" if settings.find == "pods" else f"{settings.pods:,} pod{'s' * (settings.pods != 1)}"
    roles = f", {settings.prefill_pods:,} of them for prefill" * bool(settings.prefill_pods and settings.find != "pods")
    fleet = f"{pods} of {settings.cache_tokens:,} tokens{roles}"
    return f"Simulated: {traffic.name}, {len(traffic.arrivals):,} requests, {fleet}"


def print_table(rows: Sequence[Row], traffic: Traffic, settings: SimulateSettings) -> None:
    goal, finds_speed = settings.slo, settings.slo is not None and settings.find == "load"
    heading = describe(traffic, settings)
    closed_loop = traffic.has_sessions and not settings.open_loop
    if closed_loop:
        heading += ", closed loop"
    elif traffic.duration and not finds_speed:
        heading += f", {len(traffic.arrivals) / traffic.duration * settings.speed:,.1f} requests/s"
    if settings.fleet_changes:
        heading += f"\nThen: {', '.join([*map(str, settings.change), *['autoscaling'] * settings.autoscale])}"
    if goal:
        heading += f"\nThe {'highest --speed' if finds_speed else 'fewest --pods'} with {goal} s or less"
    refusals = any(row.result and row.result.refused for row in rows)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("policy", no_wrap=True)
    found = [] if goal is None else ["speed" if finds_speed else "pods"]
    for name in [*found, "hit\nrate", *_TIMES.values(), *["turns\n/hour"] * closed_loop, *["refused"] * refusals]:
        table.add_column(name, justify="right", overflow="fold")
    if settings.fleet_changes:
        table.add_column("pod\nhours", justify="right")
    for row in rows:
        value = f"{'≥' * row.at_limit}{row.speed:.3g}" if finds_speed else str(row.pods)
        if row.result is None:
            table.add_row(row.policy, "none")
        else:
            table.add_row(
                row.policy,
                *[value] * len(found),
                *_cells(row.result, closed_loop),
                *[f"{row.result.refused:,}"] * refusals,
                *[f"{row.result.pod_hours or 0:.2f}"] * settings.fleet_changes,
            )
            for tenant, result in sorted(row.result.tenants.items(), key=lambda each: -each[1].requests)[
                :_MOST_TENANTS
            ]:
                cells = *[""] * len(found), *_cells(result, closed_loop), *[f"{result.refused:,}"] * refusals
                table.add_row(Text(f"  {tenant[:24]}"), *cells)
    bounds = {row.pods: row.bound for row in rows if row.result} or {rows[0].pods: rows[0].bound}
    for pods, bound in sorted(bounds.items()):
        table.add_row(
            bound.policy, *["" if finds_speed else str(pods)] * len(found), *_cells(bound, closed_loop), style="dim"
        )
    console = Console(highlight=False)
    console.print(Text(heading), soft_wrap=True)
    console.print(table)
    if settings.prefill_pods or (goal and goal.itl_p99):
        _print_streams(console, rows, settings)
    console.print("Times are in seconds. TTFT is the time to first token; e2e is to the last.", style="dim")
    if closed_loop:
        console.print("A turn takes e2e, and starts after the one before it. See --open-loop.", style="dim")
    console.print("One pooled cache is the bound: all caches as one, and no request ever waits.", style="dim")


def _print_streams(console: Console, rows: Sequence[Row], settings: SimulateSettings) -> None:
    """A second table, since one would not fit a terminal."""
    table = Table("policy", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in ("prefill\npods", "decode\npods", "split", "gap\np99", "good", "goodput\n/s"):
        table.add_column(name, justify="right")
    for row in rows:
        if result := row.result:
            mix = (f"{row.prefill_pods:,}", f"{row.pods - row.prefill_pods:,}") if row.prefill_pods else ("-", "-")
            figures = f"{result.itl_p99 or 0:.3f}", f"{result.good_share:.1%}", f"{result.goodput:,.2f}"
            table.add_row(row.policy, *mix, f"{result.split_share:.0%}", *figures)
    if table.row_count:
        console.print(table)
    if settings.finds_roles and (whole := [row.policy for row in rows if row.result and not row.prefill_pods]):
        console.print(f"Not splitting is best with {', '.join(whole)}: no mix of roles meets the goal on fewer pods.")
    first_token, gap = settings.good_seconds
    console.print(
        f"A good request has its first token within {first_token:g} s, and no gap over {gap:g} s.", style="dim"
    )


def _cells(result: Result, closed_loop: bool) -> list[str]:
    times = (getattr(result, measure) for measure in _TIMES)
    return [
        f"{result.hit_rate:.1%}",
        *(f"{t:.3f}" if t < 10 else f"{t:.1f}" if t < 1000 else f"{t:,.0f}" for t in times),
        *[f"{result.turns_per_hour:,.0f}"] * closed_loop,
    ]
