"""One run of the doctor: finds the pods, and checks each."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

import zmq
import zmq.asyncio
from prometheus_client import CollectorRegistry

from warmpod.doctor.findings import Cause, Code, DoctorReport, Finding, PodReport, failure, warning
from warmpod.doctor.observers import IndexerObserver, ObserverSockets
from warmpod.doctor.pod_check import CentralEvents, CheckContext, PodCheck
from warmpod.doctor.reported import completed_engine
from warmpod.doctor.settings import ROUTER_ADMIN, DoctorSettings
from warmpod.doctor.split_legs import partners
from warmpod.doctor.token_check import TokenCheck, unused_choices
from warmpod.doctor.transfer_check import check_transfers
from warmpod.doctor.wiring import colliding_ports
from warmpod_indexer.client.asynchronous import AsyncClient
from warmpod_indexer.client.common import ClientError
from warmpod_indexer.engines.base import ANY_HOST, Engine
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.streams.sockets import Curve
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.security import read_secret

_PODS_AT_ONCE = 32
_DISCOVERY_SECONDS = 30.0


async def check_fleet(settings: DoctorSettings) -> DoctorReport:
    general: list[Finding] = []
    async with contextlib.AsyncExitStack() as stack:
        zmq_context = zmq.asyncio.Context()
        stack.callback(zmq_context.destroy, 0)
        curve = Curve(settings.curve_key_file) if settings.curve_key_file else None
        sockets = ObserverSockets(zmq_context, curve, settings.wait)
        fleet = await stack.enter_async_context(Fleet(settings, CollectorRegistry()))
        if unlisted := await _kubernetes_failure(settings):
            general.append(unlisted)
        if not unlisted or settings.pod or settings.dns:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(fleet.settled(), _DISCOVERY_SECONDS)
        pods = list(fleet.pods.values())
        if not pods and not unlisted:
            fix = "Check --selector, --namespace and --dns, and that the pods are Ready. --log-level debug tells more."
            general.append(failure("Discovery found no pod.", Cause(Code.NO_PODS, fix)))
        general += unused_choices(settings.tokenizer, fleet.catalog())
        central = None
        if (settings.events or settings.indexer) and any(pod.spec.events is None for pod in pods):
            central = await stack.enter_async_context(_central(settings, sockets, general))
        reports = await _check_pods(
            CheckContext(
                fleet, sockets, TokenCheck(fleet, settings.tokenizer), central, settings.wait, settings.salt_by_key
            ),
            pods,
        )
        roles = await check_transfers(fleet, {report.pod: report for report in reports})
    is_sound = all(report.ok for report in reports) and all(each.severity != "failure" for each in roles)
    return DoctorReport(bool(pods) and not unlisted and is_sound, reports, general + roles)


async def _kubernetes_failure(settings: DoctorSettings) -> Finding | None:
    if settings.selector is None:
        return None
    from warmpod_indexer.discovery.kubernetes import listing_failure  # Slow to import.

    if (failed := await listing_failure(settings)) is None:
        return None
    status, text = failed
    fix = {
        401: "Renew the token or certificate in the kubeconfig, or that of the service account.",
        403: "Grant this account list and watch on pods in the namespace.",
    }.get(status or 0, "Check the server's address and authority in the kubeconfig, and that it can be reached.")
    what = f"answers {status} to a listing of the pods" if status else "cannot be asked for the pods"
    return failure(f"Kubernetes {what}: {text.rstrip('.')}.", Cause(Code.NO_PODS, fix))


async def _check_pods(context: CheckContext, pods: list[Pod]) -> list[PodReport]:
    reports = {pod.id: PodReport(pod.id) for pod in pods}
    engines: dict[str, Engine] = {}
    turns = asyncio.Semaphore(_PODS_AT_ONCE)

    async def check(pod: Pod) -> None:
        async with turns:
            if not pod.healthy or (served := pod.models) is None:
                fix = "Check its address, and that it has finished starting. For a key, give --engine-api-key-file."
                evidence = f"The pod is not healthy: {pod.problem or 'it has not answered yet'}."
                reports[pod.id].add(failure(evidence, Cause(Code.UNREACHABLE, fix)))
                return
            reports[pod.id].model = served.names[0]
            reports[pod.id].engine, reports[pod.id].engine_version = pod.engine.name, pod.engine.version
            engines[pod.id] = await completed_engine(pod)
            # A pod that serves nothing whole can be probed only as a prefill pod with a partner, whose hit both report.
            if pod.engine.role is None or (pod.engine.role == "prefill" and partners(context.fleet, pod)):
                await PodCheck(context, pod, served, engines[pod.id], reports[pod.id]).run()

    async with asyncio.TaskGroup() as group:
        for pod in pods:
            group.create_task(check(pod))
    # Pods that are down are included, since an engine whose ports collide does not start.
    for pod_id, finding in colliding_ports([pod.spec for pod in pods], engines):
        reports[pod_id].add(finding)
    return list(reports.values())


@contextlib.asynccontextmanager
async def _central(
    settings: DoctorSettings, sockets: ObserverSockets, general: list[Finding]
) -> AsyncIterator[CentralEvents]:
    """Asks the indexer that --indexer or --admin names. Otherwise binds --events, or asks the router that holds it."""
    endpoint, ranks = settings.events, settings.ranks if settings.events else None
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(_client(settings))
        unbound = ""
        problem = await _problem_with(client) if settings.indexer or settings.admin else None
        if endpoint and (problem or not (settings.indexer or settings.admin)):
            try:
                subscriber = await stack.enter_async_context(sockets.subscribed(endpoint, settings.ranks, bind=True))
            except zmq.ZMQError as error:
                problem = problem or await _problem_with(client)
                unbound = f"{endpoint} cannot be bound ({os.strerror(error.errno or 0)}), and "
            else:
                yield CentralEvents(endpoint, ranks, subscriber)
                return
        if problem:
            evidence = f"{unbound}the running indexer cannot be asked: {problem.message.rstrip('.')}"
            cause = Cause(Code.EVENTS_UNSEEN, _access_fix(settings, problem))
            general.append(warning(f"Events were not checked: {evidence}.", cause))
        yield CentralEvents(endpoint, ranks, None if problem else IndexerObserver(client))


def _client(settings: DoctorSettings) -> AsyncClient:
    if settings.indexer:
        token = read_secret(settings.indexer_token_file, "--indexer-token-file")
        return AsyncClient(str(settings.indexer[0]), token=token, tls=settings.indexer_tls())
    admin, tls = settings.admin or ROUTER_ADMIN, settings.admin_tls()
    address = Address("localhost", admin.port) if admin.host in ANY_HOST else admin
    token = read_secret(settings.admin_token_file, "--admin-token-file")
    return AsyncClient(f"{'https' if tls else 'http'}://{address}", token=token, tls=tls)


async def _problem_with(client: AsyncClient) -> ClientError | None:
    try:
        await client.pods()
    except ClientError as error:
        return error
    return None


def _access_fix(settings: DoctorSettings, error: ClientError) -> str:
    flag = "--indexer-" if settings.indexer else "--"
    if error.status == 401:
        return f"Give its token with {'--indexer-token-file' if settings.indexer else '--admin-token-file'}."
    return (
        f"If it serves TLS, give {flag}ca-file, and for mTLS {flag}cert-file and {flag}key-file. "
        "If it is elsewhere, name the router with --admin, or the indexer with --indexer."
    )
