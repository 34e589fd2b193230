"""What the demo prints."""

import json
import shlex
import statistics
from collections.abc import Callable, Mapping, Sequence

from rich import box
from rich.table import Table

from warmpod.demo.fleet import DemoFleet
from warmpod.demo.settings import DemoSettings
from warmpod.demo.traffic import DemoReply
from warmpod.demo.workload import Shape


def introduction(settings: DemoSettings, shape: Shape) -> str:
    models = f"a base model and {len(shape.adapters)} adapters" if shape.adapters else settings.model
    text = (
        f"{settings.worker_count} workers, an indexer and a router, as real processes on this machine.\n"
        f"{shape.conversations} conversations of {shape.turns} turns on {models}, from cold caches."
    )
    if settings.prefill_pods:
        text += (
            f"\nFirst all workers serve whole requests. Then {settings.prefill_pods} of them only prefill for the rest."
        )
    if settings.timed:
        text += "\nThe caches are real. Model time is simulated, and the answers are filler."
    return text


def _hit_rate(answers: Sequence[DemoReply]) -> str:
    return f"{sum(each.cached_tokens for each in answers) / sum(each.prompt_tokens for each in answers):.0%}"


def _first_token(summary: Callable[[list[float]], float]) -> Callable[[Sequence[DemoReply]], str]:
    return lambda answers: f"{summary([each.first_token_seconds for each in answers]) * 1000:,.0f} ms"


def _exact(answers: Sequence[DemoReply]) -> str:
    return f"{sum(each.predicted_tokens == each.cached_tokens for each in answers)} of {len(answers)}"


_ROWS = {
    "Cache hit rate": _hit_rate,
    "Time to first token, mean": _first_token(statistics.fmean),
    "Time to first token, median": _first_token(statistics.median),
    "Hits predicted to the token": _exact,
}
_ROWS_OF_ROLES: dict[str, Callable[[Sequence[DemoReply]], str]] = {
    "Requests split": lambda answers: f"{sum(each.is_split for each in answers)} of {len(answers)}",
    "Answers that stalled for 0.2 s": lambda answers: str(sum(each.longest_gap_seconds > 0.2 for each in answers)),
    "Longest gap between two tokens": lambda answers: (
        f"{max(each.longest_gap_seconds for each in answers) * 1000:,.0f} ms"
    ),
}


def comparison(results: Mapping[str, Sequence[DemoReply]], has_roles: bool) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    for policy in results:
        table.add_column(policy, justify="right")
    for label, measure in (_ROWS | _ROWS_OF_ROLES if has_roles else _ROWS).items():
        table.add_row(label, *map(measure, results.values()))
    return table


def invitation(fleet: DemoFleet, model: str) -> str:
    question = "Why does a request start sooner on a pod that has already seen its first lines?"
    body = json.dumps({"model": model, "max_tokens": 32, "messages": [{"role": "user", "content": question}]})
    return (
        "The fleet is up. Send this twice, and watch x-warmpod-cached-tokens:\n\n"
        f"  curl -i {fleet.url}/v1/chat/completions -H 'content-type: application/json' -d {shlex.quote(body)}\n\n"
        f"Status page: {fleet.admin_url}/\n"
        "Ctrl-C stops everything."
    )
