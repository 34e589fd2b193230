"""Proves, route by route, that a prompt under one cache salt does not hit what another salt has cached."""

import random
import secrets
import string
from enum import StrEnum
from typing import Any

from warmpod.doctor.findings import Cause, Code, Finding, PodReport, failure, warning
from warmpod.doctor.probes import Prober, ProbeRefused
from warmpod_indexer.tokens.request import Api

_TEMPLATE_TOKENS = 64


class SaltVerdict(StrEnum):
    HONOURED = "honoured"
    IGNORED = "ignored"
    UNPROVEN = "unproven"
    """The pod reported no hit even under the same salt."""


async def check_isolation(prober: Prober, model: str, rank: int | None, required: bool, report: PodReport) -> None:
    """`required` is the router's --salt-by-key."""
    for api in (Api.COMPLETIONS, Api.CHAT, Api.MESSAGES, Api.RESPONSES):
        try:
            report.salts[api.value] = await _probe(prober, api, model, rank)
        except ProbeRefused:
            continue  # The pod does not serve this route.
    report.add(_finding(prober, report.salts, required))


async def _probe(prober: Prober, api: Api, model: str, rank: int | None) -> SaltVerdict:
    # A letter and its space make one or two tokens.
    letters = min(prober.probe_tokens() // 2 + 16, (prober.longest_prompt() - _TEMPLATE_TOKENS) // 2)
    text = " ".join(random.choices(string.ascii_lowercase, k=max(letters, 1)))
    messages = [{"role": "user", "content": text}]
    fields: dict[Api, dict[str, Any]] = {
        Api.COMPLETIONS: {"prompt": text},
        Api.RESPONSES: {"input": messages, "max_output_tokens": 1},
    }
    body = {"model": model} | fields.get(api, {"messages": messages})
    own, other = (f"doctor-{secrets.token_hex(8)}" for _ in range(2))
    _, same, across = [await prober.ask(api.value, body | {"cache_salt": salt}, rank) for salt in (own, own, other)]
    return SaltVerdict.IGNORED if across else SaltVerdict.HONOURED if same else SaltVerdict.UNPROVEN


def _finding(prober: Prober, verdicts: dict[str, str], required: bool) -> Finding | None:
    engine = prober.pod.engine
    leaking = [route for route, verdict in verdicts.items() if verdict == SaltVerdict.IGNORED]
    refused = [route for route in verdicts if not engine.isolates(route)]
    cause = Cause(Code.SALT_IGNORED, engine.advice.salt_on)
    if unnoticed := [route for route in leaking if engine.isolates(route)]:
        evidence = f"One cache_salt hits another's prompts on {', '.join(unnoticed)}, which {engine} should prevent."
        return failure(evidence, Cause(Code.SALT_IGNORED, "Look for a proxy before the engine that drops cache_salt."))
    if required and refused:
        why = "ignores cache_salt" if set(refused) <= set(leaking) else "is not known to honour cache_salt"
        return failure(f"{engine} {why} on {', '.join(refused)}, so --salt-by-key sends it no request there.", cause)
    if leaking:
        return warning(f"{engine} ignores cache_salt on {', '.join(leaking)}: tenants share its cache.", cause)
    return None
