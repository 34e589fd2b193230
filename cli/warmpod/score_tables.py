"""Prints the answers of `warmpod score`."""

from collections.abc import Iterable, Sequence

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warmpod.terminal import printable
from warmpod_indexer.scorer import PodStatus
from warmpod_indexer.scores import PodState, Scores
from warmpod_router.scheduling.explanation import Divergence, Explanation
from warmpod_router.status.request_report import LegReport, RequestReport

_STATE_STYLES = {PodState.EXACT: "green", PodState.RECOVERING: "yellow", PodState.PARTIAL: "yellow"}
_HOLD_CAUSES = {
    "turn": "behind other held requests",
    "prefill": "for the pod's earlier prefills",
    "room": "for room on the pod",
}


def show_scores(console: Console, scores: Scores) -> None:
    if not scores.pods:
        console.print("No pod is known to serve this model, or none passes --pods.")
        return
    console.print(f"{scores.prompt_tokens:,} prompt tokens\n")
    rows = [
        (
            pod.pod,
            pod.rank,
            pod.state,
            pod.cached_tokens,
            f"{pod.cached_tokens / max(1, scores.prompt_tokens):.0%}",
            ", ".join(f"{tier} {tokens:,}" for tier, tokens in pod.tiers.items() if tokens),
            pod.seq,
        )
        for pod in scores.pods
    ]
    console.print(_table(["pod", ">rank", "state", ">cached", ">share", "tiers", ">seq"], rows))


def show_pods(console: Console, pods: Sequence[PodStatus]) -> None:
    if not pods:
        console.print("No pod is known.")
        return
    health = {True: "yes", False: "no", None: "not dialled"}
    has_roles = any(pod.role != "both" for pod in pods)
    rows = [
        (
            pod.pod,
            pod.rank,
            *[pod.role] * has_roles,
            pod.state,
            health[pod.healthy],
            pod.blocks,
            pod.block_size,
            pod.seq,
            f"{pod.engine} {pod.engine_version}".strip() or None,
            ", ".join([*pod.models, *pod.adapters]),
        )
        for pod in pods
    ]
    names = ["pod", ">rank", *["role"] * has_roles, "state", "healthy", ">blocks", ">block size", ">seq"]
    console.print(_table([*names, "engine", "models"], rows))


def show_explanation(console: Console, why: Explanation) -> None:
    console.print(f"{why.prompt_tokens:,} prompt tokens, policy {printable(why.policy)}. The lowest cost wins.\n")
    terms = _deciding([pod.terms for pod in why.pods])
    rows = [
        (
            f"{'*' if pod.chosen else ' '} {pod.pod}",
            pod.rank,
            pod.state,
            pod.cached_tokens,
            pod.in_flight,
            pod.queued_tokens,
            *(pod.terms.get(term) for term in terms),
            pod.cost,
        )
        for pod in why.pods
    ]
    names = ["  pod", ">rank", "state", ">cached", ">in flight", ">queued"]
    console.print(_table([*names, *(f">{term.replace('_', ' ')}" for term in terms), ">cost"], rows))
    console.print()
    for pod in why.pods:
        if pod.chosen:
            console.print(f"* It would go to {printable(pod.pod)}, rank {pod.rank}.")
            if pod.prefill_pod:
                console.print(f"  It would be split, and prefilled on {printable(pod.prefill_pod)}.")
    _show_divergence(console, why.divergence, why.prompt_tokens)


def show_request(console: Console, past: RequestReport) -> None:
    facts = {"tenant": past.tenant, "alias": past.alias, "model": past.model, "error": past.error}
    named = "".join(f", {name} {fact}" for name, fact in facts.items() if fact)
    console.print(printable(f"{past.route} ended with {past.status} after {past.seconds:.3f} s{named}."))
    console.print(f"{past.prompt_tokens:,} prompt tokens, {_cell(past.output_tokens)} output tokens.\n")
    stages = [(stage.replace("_", " "), time) for stage, time in msgspec.structs.asdict(past.time).items() if time]
    console.print(
        _table(["stage", ">seconds", ">share"], [(*each, f"{each[1] / past.seconds:.0%}") for each in stages])
    )
    for number, leg in enumerate(past.legs, 1):
        outcome = leg.failure or f"It answered {leg.status or 'nothing'}."
        console.print("\n" + printable(f"Leg {number}: {leg.pod}, rank {leg.rank}, {leg.seconds:.3f} s. {outcome}"))
        _show_leg(console, leg, past.prompt_tokens)


def _show_leg(console: Console, leg: LegReport, prompt_tokens: int) -> None:
    for cause, seconds in leg.held_for.items():
        console.print(f"Held {seconds:.3f} s {_HOLD_CAUSES.get(cause) or printable(cause)}.")
    if leg.prefill:
        console.print(
            f"Prefilled on {printable(leg.prefill.pod)}, rank {leg.prefill.rank}, in {leg.prefill.seconds:.3f} s."
        )
    if leg.first_token_seconds is not None:
        expected = leg.expected_first_token_seconds
        console.print(f"First token: {expected:.3f} s expected, {leg.first_token_seconds:.3f} s taken.")
    console.print(f"Cached tokens: {leg.predicted_tokens:,} predicted, {_cell(leg.cached_tokens)} reported.")
    _show_divergence(console, leg.divergence, prompt_tokens)
    terms = _deciding([each.terms for each in leg.candidates])
    rows = [
        (each.pod, each.rank, each.cached_tokens, each.in_flight, *map(each.terms.get, terms), each.cost)
        for each in leg.candidates
    ]
    names = ["candidate", ">rank", ">cached", ">in flight", *(f">{term.replace('_', ' ')}" for term in terms), ">cost"]
    console.print(_table(names, rows))


def _deciding(terms: Sequence[dict[str, float]]) -> list[str]:
    """A term that is 0 for every pod decides nothing."""
    names = dict.fromkeys(name for each in terms for name in each)
    return [name for name in names if any(each.get(name) for each in terms)]


def _show_divergence(console: Console, split: Divergence | None, prompt_tokens: int) -> None:
    if split is None:
        console.print("The prompt cannot be scored, so load alone decides.")
    elif split.token == 0:
        console.print("No pod holds the prompt's first block. Look for a date, an id or a salt at its start.")
    elif prompt_tokens - split.token <= split.block_size:
        console.print(f"{printable(split.pod)} holds all of the prompt that can be cached.")
    else:
        console.print(
            f"The prompt leaves the longest cached prefix, on {printable(split.pod)}, at block {split.block:,}: "
            f"tokens {split.token:,} to {split.token + split.block_size - 1:,}."
        )


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A column whose name starts with `>` is aligned right."""
    table = Table(box=None, pad_edge=False)
    for name in columns:
        table.add_column(Text(name.lstrip(">")), justify="right" if name[0] == ">" else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def _cell(value: object) -> Text:
    if isinstance(value, PodState):
        return Text(value, _STATE_STYLES.get(value, ""))
    if isinstance(value, int):
        return Text(f"{value:,}")
    if isinstance(value, float):
        return Text(f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3f}")
    return Text("-" if value is None else printable(str(value)))
