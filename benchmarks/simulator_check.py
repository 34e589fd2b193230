"""Sends traffic through a real router and real timed workers, and through the simulator, and compares them.

The simulator should be within 2 points of hit rate and within 15% of mean time to first token.
"""

import argparse
import asyncio
import dataclasses
import sys
import time
from pathlib import Path

import aiohttp
import msgspec
import uvloop

from benchmarks.measure import print_table
from tests.support.fleet import pod_flags, workers
from tests.support.processes import free_address, warmpod
from warmpod.simulate.results import RunTotals
from warmpod.simulate.settings import Setup
from warmpod.simulate.simulation import simulate
from warmpod.simulate.trace import read_trace
from warmpod.simulate.traffic import Piece
from warmpod.simulate.workloads import WORKLOADS, generate


def with_unrepeated_answers(traffic):
    """A real worker writes its own answer, not the one that the next turn quotes. So must the simulated one."""
    arrivals = [each._replace(output=Piece(10**9, each.output.length)) for each in traffic.arrivals]
    return dataclasses.replace(traffic, arrivals=arrivals)


def body_of(arrival):
    # The demo model has only 256 byte tokens, so a piece's id is spelled out in them.
    prompt = b"".join(
        piece.id.to_bytes(4, "little").ljust(piece.length, b" ")[: piece.length] for piece in arrival.prompt
    )
    fields = {"model": "demo", "prompt": list(prompt), "max_tokens": arrival.output.length, "stream": True}
    return msgspec.json.encode(fields | {"stream_options": {"include_usage": True}})


async def replay(url, traffic, speed):
    tally, bodies = RunTotals(len(traffic.arrivals)), [body_of(arrival) for arrival in traffic.arrivals]
    started = time.monotonic()

    async def send(session, arrival, body):
        await asyncio.sleep(started + arrival.time / speed - time.monotonic())
        sent = time.monotonic()
        async with session.post(url, data=body, headers={"Content-Type": "application/json"}) as response:
            response.raise_for_status()
            answer = await response.content.readany()
            first_token = time.monotonic() - sent
            answer += await response.read()
        usage = msgspec.json.decode(answer.split(b"data: ")[-2])["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        tally.add(usage["prompt_tokens"], cached, first_token, time.monotonic() - sent, time.monotonic() - started)

    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(connector=connector, timeout=patience) as session:
        await asyncio.gather(*(send(session, *each) for each in zip(traffic.arrivals, bodies, strict=True)))
    return tally


def run_for_real(traffic, setup, policy):
    flags = (
        "--block-size",
        setup.block_size,
        "--cache-tokens",
        setup.cache_tokens,
        "--max-model-len",
        setup.cache_tokens,
    )
    listen, admin = free_address(), free_address()
    with (
        workers(setup.pods, *flags) as fleet,
        warmpod("router", "--listen", listen, "--admin", admin, "--policy", policy, *pod_flags(fleet)) as router,
    ):
        router.wait_for(f"http://{admin}/readyz")
        return uvloop.run(replay(f"http://{listen}/v1/completions", traffic, setup.speed)).result(policy)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="agents", choices=sorted(set(WORKLOADS) - {"adapters"}))
    parser.add_argument("--trace", type=Path, help="replay this in an open loop instead")
    parser.add_argument("--block-size", type=int, default=16)
    parser.add_argument("--requests", type=int, default=600)
    parser.add_argument("--pods", type=int, default=4)
    parser.add_argument("--cache-tokens", type=int, default=300_000)
    parser.add_argument("--speed", type=float, default=0.6)
    parser.add_argument("--policy", nargs="+", default=["fastest", "round-robin"])
    arguments = parser.parse_args()
    if arguments.trace:
        traffic, _ = read_trace(arguments.trace, limit=arguments.requests).cut_to(arguments.cache_tokens - 1)
    else:
        traffic = generate(arguments.workload, arguments.requests, seed=0)
    traffic = with_unrepeated_answers(traffic)
    setup = Setup(
        pods=arguments.pods,
        cache_tokens=arguments.cache_tokens,
        speed=arguments.speed,
        block_size=arguments.block_size,
        open_loop=True,
    )
    rows, agree = [], True
    for policy in arguments.policy:
        real, simulated = run_for_real(traffic, setup, policy), simulate(traffic, setup, policy)
        points, share = 100 * (simulated.hit_rate - real.hit_rate), simulated.ttft_mean / real.ttft_mean - 1
        agree &= abs(points) <= 2 and abs(share) <= 0.15
        for name, result in (("real processes", real), ("simulated", simulated)):
            times = (result.ttft_mean, result.ttft_p90, result.e2e_mean)
            rows.append([policy, name, f"{result.hit_rate:.1%}", *(f"{seconds:.3f}" for seconds in times)])
        rows.append([policy, "difference", f"{points:+.1f} points", f"{share:+.1%}", "", ""])
    columns = ["Policy", "Run", "Hit rate", "Mean TTFT (s)", "p90 TTFT (s)", "Mean e2e (s)"]
    print_table(f"{traffic.name}, {arguments.requests} requests, {arguments.pods} pods", columns, rows)
    sys.exit(not agree)


if __name__ == "__main__":
    main()
