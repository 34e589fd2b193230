"""Runs one workload through round robin and through the default policy, or else without roles and with them."""

import asyncio
import signal
from contextlib import AsyncExitStack
from functools import partial

import aiohttp
import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from warmpod.demo import report, workload
from warmpod.demo.fleet import DemoFleet, check_addresses, running_fleet
from warmpod.demo.settings import DemoSettings
from warmpod.demo.traffic import DemoReply, play

_POLICIES = ("round-robin", "fastest")


def run(settings: DemoSettings) -> int:
    check_addresses(settings)
    try:
        uvloop.run(_demo(settings))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    return 0


async def _demo(settings: DemoSettings) -> None:
    task = asyncio.current_task()
    assert task is not None
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)

    console = Console(markup=False, highlight=False, emoji=False)
    shape = workload.SPLIT if settings.prefill_pods else workload.TIMED if settings.timed else workload.REAL
    runs = {policy: (policy, 0) for policy in _POLICIES}
    if settings.prefill_pods:
        runs = {"no roles": ("fastest", 0), "with roles": ("fastest", settings.prefill_pods)}
    conversations = workload.conversations(shape, settings.model)
    console.print(report.introduction(settings, shape), end="\n\n", soft_wrap=True)
    results: dict[str, list[DemoReply]] = {}
    columns = (TextColumn("{task.description:24}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    async with aiohttp.ClientSession() as session, AsyncExitStack() as fleets:
        with Progress(*columns, console=console) as progress:
            for name, routing in runs.items():
                await fleets.aclose()
                bar = progress.add_task(f"{name}: starting", total=shape.requests)
                fleet = await fleets.enter_async_context(running_fleet(session, settings, shape.adapters, *routing))
                progress.update(bar, description=name)
                results[name] = await play(session, fleet.url, conversations, shape, partial(progress.advance, bar))
        console.print(report.comparison(results, bool(settings.prefill_pods)))
        if settings.serve:
            console.print(report.invitation(fleet, settings.model), soft_wrap=True)
            await _until_stopped(fleet)
        else:
            console.print("Add --serve to keep the fleet up, and see its status page.")


async def _until_stopped(fleet: DemoFleet) -> None:
    """Workers may be killed, to see the router cope. Without the router there is nothing left to try."""
    try:
        while True:
            await asyncio.sleep(0.5)
            fleet.router.check_running()
    except asyncio.CancelledError:
        pass
