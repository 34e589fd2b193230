import asyncio
import socket

from warmpod_indexer.discovery import discover, source_names
from warmpod_indexer.discovery.settings import DiscoverySettings
from warmpod_indexer.pods import PodSpec


async def reports_for(name, count):
    settings = DiscoverySettings(dns=(PodSpec.parse(name),), dns_interval=0.001)
    reports = asyncio.Queue()
    task = asyncio.create_task(discover(settings, lambda *report: reports.put_nowait(report)))
    try:
        sources, sets = zip(*[await reports.get() for _ in range(count)], strict=True)
    finally:
        task.cancel()
    assert set(sources) == set(source_names(settings))
    return list(sets)


def answer_in_turn(monkeypatch, *answers):
    """Plays the resolver. An answer is a list of addresses or an error number, and the last one stays."""
    remaining = list(answers)

    def getaddrinfo(host, port, **_):
        answer = remaining.pop(0) if len(remaining) > 1 else remaining[0]
        if isinstance(answer, int):
            raise socket.gaierror(answer, "no answer")
        return [(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, 0)) for ip in answer]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


def ids(reports):
    return [[spec.id for spec in specs] for specs in reports]


async def test_every_port_moves_to_the_address_that_the_system_resolver_gives():
    name = "http://{0}:8000,events=tcp://{0}:5557,replay=tcp://{0}:5657,ranks=2"
    assert await reports_for(name.format("localhost"), 1) == [[PodSpec.parse(name.format("127.0.0.1"))]]


async def test_only_changes_are_reported_and_a_failing_resolver_is_none(monkeypatch):
    a, b = "10.0.0.1", "10.0.0.2"
    answer_in_turn(monkeypatch, [a, b], [b, a], socket.EAI_AGAIN, [a, b, a], [b], socket.EAI_NONAME, [a])
    assert ids(await reports_for("http://vllm:80", 4)) == [[f"{a}:80", f"{b}:80"], [f"{b}:80"], [], [f"{a}:80"]]


async def test_a_dual_stack_pod_counts_once_and_ipv6_alone_will_do(monkeypatch):
    answer_in_turn(monkeypatch, ["fd00::1", "10.0.0.1"], ["fd00::1"])
    assert ids(await reports_for("http://vllm:80", 2)) == [["10.0.0.1:80"], ["[fd00::1]:80"]]
