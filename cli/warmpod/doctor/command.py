"""Runs the doctor and prints its report."""

import logging
import sys

import msgspec
import uvloop
from rich.console import Console
from rich.text import Text

from warmpod.doctor.findings import DoctorReport, Finding, PodReport
from warmpod.doctor.run import check_fleet
from warmpod.doctor.settings import DoctorSettings
from warmpod.terminal import printable

_STYLES = {"failure": "bold red", "warning": "yellow"}
# The report repeats what these loggers say, and the index would warn of every block stored before the doctor began.
_QUIET = ("warmpod_indexer.fleet", "warmpod_indexer.index", "warmpod_indexer.tokens")


def run(settings: DoctorSettings) -> int:
    if not logging.getLogger(__name__).isEnabledFor(logging.DEBUG):
        for name in _QUIET:
            logging.getLogger(name).setLevel(logging.ERROR)
    report = uvloop.run(check_fleet(settings))
    if settings.json:
        print(msgspec.json.encode(report).decode())
    else:
        _show(Console(file=sys.stdout, highlight=False, soft_wrap=True), report)
    return 0 if report.ok else 1


def _show(console: Console, report: DoctorReport) -> None:
    for pod in report.pods:
        verdict = ("ok  ", "bold green") if pod.ok else ("FAIL", _STYLES["failure"])
        console.print(Text.assemble(verdict, " ", (pod.pod, "bold"), "  ", printable(pod.model or ""), _figures(pod)))
        if pod.engine:
            console.print(Text(f"  engine: {pod.engine} {printable(pod.engine_version or '')}".rstrip()))
        if pod.role != "both" or pod.transfers_from:
            proven = f", with a KV cache from {', '.join(pod.transfers_from)}" * bool(pod.transfers_from)
            console.print(Text(f"  role: {pod.role}{proven}"))
        for tokens in dict.fromkeys(pod.apis.values()):
            routes = ", ".join(route for route in pod.apis if pod.apis[route] == tokens)
            console.print(Text(f"  {'' if tokens == 'not served' else 'tokens '}{tokens}: {routes}"))
        for salt in dict.fromkeys(pod.salts.values()):
            console.print(
                Text(f"  salts {salt}: {', '.join(route for route in pod.salts if pod.salts[route] == salt)}")
            )
        for finding in pod.findings:
            _show_finding(console, finding, "  ")
        if pod.findings:
            console.print()
    for finding in report.findings:
        _show_finding(console, finding, "")
    findings = [*report.findings, *(finding for pod in report.pods for finding in pod.findings)]
    counts = {"pod": len(report.pods)}
    counts |= {severity: sum(finding.severity == severity for finding in findings) for severity in _STYLES}
    console.print(Text(", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())))


def _figures(pod: PodReport) -> str:
    def shown(tokens: int | None) -> str:
        return "-" if tokens is None else str(tokens)

    predicted = "/".join(shown(probe.predicted_tokens) for probe in pod.probes)
    cached = "/".join(shown(probe.cached_tokens) for probe in pod.probes)
    return f"  predicted {predicted}, cached {cached}" if pod.probes else ""


def _show_finding(console: Console, finding: Finding, indent: str) -> None:
    console.print(
        Text.assemble(indent, (finding.severity, _STYLES[finding.severity]), ": ", printable(finding.evidence))
    )
    if len(finding.causes) > 1:
        console.print(Text(f"{indent}  Any of these would explain it:"))
    for cause in finding.causes:
        console.print(Text.assemble(f"{indent}  ", (cause.code, "bold"), ": ", printable(cause.fix)))
