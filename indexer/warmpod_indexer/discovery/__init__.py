"""Finds serving pods: on Kubernetes by label, or behind DNS names."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from functools import partial

from warmpod_indexer.discovery.dns import follow_name
from warmpod_indexer.discovery.settings import DiscoverySettings
from warmpod_indexer.pods import PodSpec

KUBERNETES = "kubernetes"

OnChange = Callable[[str, Sequence[PodSpec]], None]
_Source = Callable[[], Coroutine[None, None, None]]


def source_names(settings: DiscoverySettings) -> list[str]:
    """The sources that `discover` reports. Each reports once as soon as it has an answer, even an empty one."""
    return [KUBERNETES] * (settings.selector is not None) + [_dns_source(name) for name in settings.dns]


def discover(settings: DiscoverySettings, on_change: OnChange) -> Coroutine[None, None, None]:
    """Calls `on_change(source, all of its pods)` on every change, until cancelled.

    The call itself raises `UsageError` if there are no credentials. Later faults are logged and retried, and the
    last set stands meanwhile.
    """
    sources: list[_Source] = [
        partial(follow_name, name, settings.dns_interval, partial(on_change, _dns_source(name)))
        for name in settings.dns
    ]
    if settings.selector is not None:
        # The client takes a while to import, and most commands never need it.
        from warmpod_indexer.discovery.kubernetes import PodWatch

        sources.append(PodWatch(settings, partial(on_change, KUBERNETES)).run)
    return _run_all(sources)


def _dns_source(name: PodSpec) -> str:
    return f"dns:{name.id}"


async def _run_all(sources: Sequence[_Source]) -> None:
    async with asyncio.TaskGroup() as group:
        for source in sources:
            group.create_task(source())
        await asyncio.Event().wait()
