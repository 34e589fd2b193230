"""Proves that a KV cache gets from the prefill pods to the decode pods. Each pod is in at least one pair."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator, Mapping

from prometheus_client.parser import text_string_to_metric_families

from warmpod.doctor.findings import Cause, Code, Finding, PodReport, failure, warning
from warmpod.doctor.probes import Prober, ProbeRefused, cached_tokens_of
from warmpod.doctor.split_legs import partners, send_legs
from warmpod_indexer.fleet.calls import EngineError, Reply
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod

_PAIRS_AT_ONCE = 8
_NO_PARTNER = Cause(
    Code.TRANSFER_OFF, "Run one engine and one connector in both roles, and give the pods that answer role=decode."
)


async def check_transfers(fleet: Fleet, reports: Mapping[str, PodReport]) -> list[Finding]:
    """Adds to the pods' reports, and returns what concerns a whole model."""
    pods = [pod for pod in fleet.serving(None) if pod.spec.role != "both"]
    for pod in pods:
        reports[pod.id].role = pod.spec.role
        if pod.engine.transfer_rules(pod.spec) is None:
            evidence = f"Its role is {pod.spec.role}, but it shows no way to transfer a KV cache."
            reports[pod.id].add(failure(evidence, Cause(Code.TRANSFER_OFF, pod.engine.advice.transfer_on)))
    turns = asyncio.Semaphore(_PAIRS_AT_ONCE)

    async def check(prefill: Pod, decode: Pod) -> None:
        async with turns:
            if found := await _prove(fleet, prefill, decode):
                reports[found[0].id].add(found[1])
            else:
                reports[decode.id].transfers_from.append(prefill.id)

    general = []
    for model in sorted({pod.models.names[0] for pod in pods if pod.models}):
        members = fleet.serving(model)
        prefilling = [pod for pod in members if pod.spec.role == "prefill"]
        if not prefilling or len(prefilling) == len(members):
            general.append(_missing_role(model, members, "decode" if prefilling else "prefill"))
        elif not (pairs := list(_pairs(fleet, prefilling))) and all(reports[pod.id].ok for pod in members):
            general.append(failure(f"No pod of {model} can take its prefill pods' cache.", _NO_PARTNER))
        elif pairs:
            paired = set(itertools.chain(*pairs))
            for pod in members:
                if pod.spec.role != "both" and pod not in paired and pod.engine.transfer_rules(pod.spec):
                    evidence = "No pod of the other role has its engine and connector."
                    reports[pod.id].add(failure(evidence, _NO_PARTNER))
            await asyncio.gather(*itertools.starmap(check, pairs))
    return general


def _pairs(fleet: Fleet, prefilling: list[Pod]) -> Iterator[tuple[Pod, Pod]]:
    by_connector: dict[tuple[str, str | None], list[Pod]] = {}
    for pod in prefilling:
        if rules := pod.engine.transfer_rules(pod.spec):
            by_connector.setdefault((rules.engine, rules.connector), []).append(pod)
    for sources in by_connector.values():
        targets = partners(fleet, sources[0])
        for turn in range(max(len(sources), len(targets)) if targets else 0):
            yield sources[turn % len(sources)], targets[turn % len(targets)]


def _missing_role(model: str, members: tuple[Pod, ...], role: str) -> Finding:
    fix = f"Start a pod with role={role} in --pod, or with the annotation warmpod/role: {role}."
    if role == "prefill" and not all(pod.engine.role for pod in members):
        return warning(
            f"{model} has no healthy prefill pod, so every request is served whole.", Cause(Code.NO_ROLE, fix)
        )
    return failure(f"{model} has no healthy {role} pod, so no request can be served.", Cause(Code.NO_ROLE, fix))


async def _prove(fleet: Fleet, prefill: Pod, decode: Pod) -> tuple[Pod, Finding] | None:
    """The prefill pod alone is warmed with a new prompt. So a hit on the decode pod can only have come from it."""
    prober, advice = Prober(fleet, prefill, None, 0.0), prefill.engine.advice
    off, blocked = Cause(Code.TRANSFER_OFF, advice.transfer_on), Cause(Code.TRANSFER_FAILED, advice.transfer_path)
    body, rank = prober.new_body(), 0 if (prefill.engine.ranks or prefill.spec.ranks) > 1 else None
    try:
        if not prefill.engine.role:
            await prober.ask("/v1/completions", body, rank)
        failed_before = await _failed_transfers(fleet, decode)
        first, second = await send_legs(fleet, prefill, decode, "/v1/completions", body | {"max_tokens": 2}, rank)
    except (EngineError, ProbeRefused) as error:
        return decode, failure(f"A request that {prefill.id} was to prefill for it did not end: {error}.", blocked, off)
    if first.status != 200:
        return prefill, failure(f"It answered a prefill leg with {_quoted(first)}", off, blocked)
    if second is None:
        return prefill, failure("Its answer to a prefill leg offers no KV cache to fetch.", off)
    if second.status != 200:
        return decode, failure(f"It answered a decode leg from {prefill.id} with {_quoted(second)}", blocked)
    if await _failed_transfers(fleet, decode) > failed_before:
        return decode, failure(f"A transfer from {prefill.id} failed, and it computed the prompt itself.", blocked)
    if decode.engine.role or cached_tokens_of(second):
        return None
    if cached_tokens_of(first) and cached_tokens_of(second) == 0:
        return decode, failure(f"It computed the prompt itself, although {prefill.id} had it ready.", off)
    evidence = f"The transfer from {prefill.id} is unproven: both pods answered, but reported no cached tokens."
    causes = Cause(Code.NO_CACHED_TOKENS, advice.cached_tokens_on), Cause(Code.PREFIX_CACHING_OFF, advice.caching_on)
    return decode, warning(evidence, *causes, off)


async def _failed_transfers(fleet: Fleet, pod: Pod) -> float:
    """An engine may be set to compute the prompt when its transfer fails, and then answers as if it had not."""
    if name := pod.engine.failed_transfers_metric:
        with contextlib.suppress(EngineError, ValueError):
            page = (await fleet.call(pod, "GET", "/metrics")).body.decode()
            lines = "".join(line for line in page.splitlines(keepends=True) if line.startswith(name))
            return sum(each.value for family in text_string_to_metric_families(lines) for each in family.samples)
    return 0.0


def _quoted(reply: Reply) -> str:
    return f"{reply.status}: {reply.body[:200].decode(errors='replace')}"
