"""The router's CPU time for a split request, over that for a whole one: `make bench-split-cpu`.

Both routers have four mock pods and the default policy. One has no roles. The other has two pods in each role, and is
made to split every request. They take turns, as in `benchmarks.router`.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack

import msgspec
import uvloop
from aiohttp import web

from benchmarks import mock_pods
from benchmarks.measure import print_table
from benchmarks.router import PODS, NewChats, NewChatsWithEvents, NextTurns, Router, Streams, measure
from tests.support.calls import metric_sum
from tests.support.processes import Process, free_address, free_port

TARGET = 1.6
CASES = {"chat": NewChats, "chat-events": NewChatsWithEvents, "turn": NextTurns, "stream": Streams}
ROUTER = """
from warmpod.cli import main
from warmpod_router.scheduling.policies.fastest import Fastest
Fastest.splits = lambda *_: True
main()
"""
# What vLLM's NIXL connector gives, for a prompt of 4,096 tokens.
OFFER = {"do_remote_prefill": True, "do_remote_decode": False, "remote_block_ids": [list(range(256))]}
OFFER |= {"remote_engine_id": "e" * 36, "remote_request_id": "r" * 48, "remote_host": "127.0.0.1", "remote_port": 5600}


class OfferingPod(mock_pods.MockPod):
    async def _chat(self, request):
        answer = await super()._chat(request)
        if isinstance(answer, web.Response) and b'"do_remote_decode":true' in await request.read():
            answer.body = b'%b,"kv_transfer_params":%b}' % (answer.body[:-1], msgspec.json.encode(OFFER))
        return answer


class TwoTokens:
    """The other benchmarks ask for one token, which is never split."""

    def __init__(self, session):
        self._session = session

    def post(self, url, data, headers):
        return self._session.post(url, data=data.replace(b'"max_tokens":1}', b'"max_tokens":2}'), headers=headers)


def with_two_tokens(kind):
    class Workload(kind):
        async def prepare(self, session, router):
            await super().prepare(TwoTokens(session), router)

        async def run(self, session, router):
            return await super().run(TwoTokens(session), router)

    return Workload


def start(stack, name, tokenizer, events):
    ports = [free_port(2) for _ in range(PODS)]
    command = sys.executable, "-m", "benchmarks.split_cpu", "--pods", tokenizer, "events" if events else "plain", *ports
    stack.enter_context(Process(*command)).wait_for(f"http://127.0.0.1:{ports[-1]}/health", 300)
    listen, admin = free_address(), free_address()
    roles = ["prefill", "decode"] * (PODS // 2) if name == "split" else ["both"] * PODS
    pods = [
        f"--pod=http://127.0.0.1:{port},role={role}" + events * f",events=tcp://127.0.0.1:{port + 1}"
        for port, role in zip(ports, roles, strict=True)
    ]
    router = Process(sys.executable, "-c", ROUTER, "router", "--listen", listen, "--admin", admin, *pods)
    stack.enter_context(router).wait_for(f"http://{admin}/readyz", 300)
    return Router(name, f"http://{listen}", {name: router.pid}), f"http://{admin}"


def main():
    if sys.argv[1:2] == ["--pods"]:
        mock_pods.MockPod = OfferingPod
        uvloop.run(mock_pods.main(*sys.argv[2:]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    arguments, rows = parser.parse_args(), []
    for case in arguments.case or CASES:
        kind = CASES[case]
        with ExitStack() as stack:
            (split, admin), (whole, _) = (
                start(stack, name, arguments.tokenizer, kind.events) for name in ("split", "whole")
            )
            costs = uvloop.run(measure(with_two_tokens(kind), [split, whole], arguments.rounds))
            legs, requests = (
                metric_sum(admin, f"warmpod_router_{name}_total") for name in ("pod_requests", "requests")
            )
            assert legs == 2 * requests, f"{requests:.0f} requests had {legs:.0f} legs"
        ratio = statistics.median(mine / theirs for mine, theirs in zip(costs["split"], costs["whole"], strict=True))
        medians = (f"{statistics.median(costs[name]):.1f}" for name in ("whole", "split"))
        rows.append((case, kind.unit, *medians, f"{ratio:.2f}", "met" if ratio <= TARGET else "missed"))
        print(*rows[-1], sep="  ", file=sys.stderr)
    print_table(
        "The router's CPU", ("Case", "For each", "Whole (us)", "Split (us)", "Ratio", f"{TARGET} or less"), rows
    )


if __name__ == "__main__":
    main()
