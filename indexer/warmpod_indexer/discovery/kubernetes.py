"""Lists and watches pods on a Kubernetes API server."""

import asyncio
import contextlib
import logging
import os
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.config.models import NameValue, UserExec
from lightkube.generic_resource import create_namespaced_resource
from lightkube.types import PatchType

from warmpod_indexer.discovery.pod_objects import DELETION_COST, PodObject, ReadyPods
from warmpod_indexer.discovery.settings import DiscoverySettings
from warmpod_indexer.pods import PodSpec
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.logs import ThrottledLog

logger = logging.getLogger(__name__)
log = ThrottledLog(__name__, interval=30.0)

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# A watch over a connection that died silently looks like a quiet one, so each is renewed after this long.
WATCH_SECONDS = 60.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.2, 10.0
_PAGE_SIZE = 250
_PATCH_SECONDS = 10.0
# A report costs time for every pod, so the changes of a burst share one.
_GATHER_SECONDS = 0.05


# Plain dictionaries, of which `PodObject` takes the few fields that matter.
_PODS = create_namespaced_resource("", "v1", "Pod", "pods")


class PodWatch:
    def __init__(self, settings: DiscoverySettings, on_change: Callable[[Sequence[PodSpec]], None]) -> None:
        self._settings = settings
        self._on_change = on_change
        self._client = _client_for(settings)
        # A key with no value is sent as it is, so any selector can pass as one.
        self._labels: dict[str, Any] = {str(settings.selector): None}
        self._pods = ReadyPods(settings)
        self._reported: set[PodSpec] | None = None
        self._coming_report: asyncio.TimerHandle | None = None
        self._version = ""
        self._retry_seconds = _FIRST_RETRY_SECONDS

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._list()
                    while True:
                        await self._watch()
                except Exception as error:
                    self._log_failure(error)
                await asyncio.sleep(self._retry_seconds * random.uniform(0.5, 1.0))
                self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
        finally:
            if self._coming_report:
                self._coming_report.cancel()
            await self._client.close()

    def deletion_costs(self) -> dict[str, int]:
        """By the id of each ready pod. Kubernetes takes a missing annotation for 0."""
        return {pod: reference.deletion_cost for pod, reference in self._pods.references().items()}

    async def set_deletion_cost(self, pod: str, cost: int) -> bool:
        """Returns False after a failure, which is logged. A pod that has gone meanwhile is none."""
        if (reference := self._pods.references().get(pod)) is None:
            return True
        # With the UID, a later pod of the same name is left alone.
        patch = {"metadata": {"uid": reference.uid, "annotations": {DELETION_COST: str(cost)}}}
        try:
            async with asyncio.timeout(_PATCH_SECONDS):
                await self._client.patch(_PODS, reference.name, patch, patch_type=PatchType.MERGE)
        except Exception as error:
            if (status := _status_of(error)) == 403:
                log.warning("Grant this account patch on pods in namespace %s: %s", self._client.namespace, error)
            elif status != 404:
                log.warning("Cannot set the deletion cost of pod %s: %s", reference.name, _text_of(error))
            return status == 404
        return True

    async def _list(self) -> None:
        listing = self._client.list(_PODS, labels=self._labels, chunk_size=_PAGE_SIZE)
        pods = ReadyPods(self._settings)
        async for pod in listing:
            pods.update(msgspec.convert(pod, PodObject))
        self._pods, self._version = pods, listing.resourceVersion
        self._report()

    async def _watch(self) -> None:
        changes = self._client.watch(_PODS, labels=self._labels, resource_version=self._version)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WATCH_SECONDS):
                async for kind, changed in changes:
                    pod = msgspec.convert(changed, PodObject)
                    self._version = pod.metadata.resource_version
                    self._retry_seconds = _FIRST_RETRY_SECONDS
                    if self._pods.update(pod, deleted=kind == "DELETED") and not self._coming_report:
                        self._coming_report = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._report)
        self._retry_seconds = _FIRST_RETRY_SECONDS

    def _report(self) -> None:
        if self._coming_report:
            self._coming_report.cancel()
            self._coming_report = None
        specs = self._pods.specs()
        if set(specs) == self._reported:
            return
        if not specs:
            logger.warning("No ready pod in namespace %s matches %s", self._client.namespace, self._settings.selector)
        self._reported = set(specs)
        self._on_change(specs)

    def _log_failure(self, error: Exception) -> None:
        status = _status_of(error)
        if status == 410:
            logger.debug("The watch expired; listing the pods again")
        elif status == 403:
            log.warning("Grant this account list and watch on pods in namespace %s: %s", self._client.namespace, error)
        else:
            log.warning("Cannot watch pods, keeping the last known set: %s", _text_of(error))


async def listing_failure(settings: DiscoverySettings) -> tuple[int | None, str] | None:
    """Tries once to list the pods. Gives the HTTP status, if any, and the text of a failure."""
    client = _client_for(settings)
    labels: dict[str, Any] = {str(settings.selector): None}
    try:
        async for _ in client.list(_PODS, labels=labels, chunk_size=_PAGE_SIZE):
            pass
    except Exception as error:
        return _status_of(error), _text_of(error)
    finally:
        await client.close()
    return None


def _status_of(error: Exception) -> int | None:
    # A refused watch raises the HTTP library's error, and everything else the client's own.
    response = getattr(error, "response", None)
    return error.status.code if isinstance(error, ApiError) else getattr(response, "status_code", None)


def _allow_v1_plugin(plugin: UserExec | None) -> None:
    """lightkube refuses exec plugins of version v1, although their token has the same form as in v1beta1."""
    if plugin and plugin.apiVersion == "client.authentication.k8s.io/v1":
        request = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": {"interactive": False}}
        plugin.env = [*(plugin.env or ()), NameValue("KUBERNETES_EXEC_INFO", msgspec.json.encode(request).decode())]
        plugin.apiVersion += "beta1"


def _text_of(error: Exception) -> str:
    if isinstance(error, KeyError) and error.args == ("token",):
        return "the kubeconfig's exec plugin gave no token, and its client certificates are not supported"
    return str(error) or type(error).__name__


def _client_for(settings: DiscoverySettings) -> AsyncClient:
    """Uses only credentials that were named or mounted, never whichever cluster ~/.kube/config points at."""
    path = settings.kubeconfig or os.environ.get("KUBECONFIG", "").split(os.pathsep)[0]
    if not path and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise UsageError("--selector needs --kubeconfig or $KUBECONFIG outside a Kubernetes pod")
    try:
        config = KubeConfig.from_file(path) if path else KubeConfig.from_service_account(SERVICE_ACCOUNT)
        for user in config.users.values():
            _allow_v1_plugin(user.exec)
        return AsyncClient(config, namespace=settings.namespace)
    except (ConfigError, OSError, yaml.YAMLError, LookupError, TypeError, ValueError, AttributeError) as error:
        cause = str(error)
        if isinstance(error, yaml.MarkedYAMLError):  # Its text quotes the line, which may hold a token.
            cause = "it is not valid YAML" + (f" at line {error.problem_mark.line + 1}" if error.problem_mark else "")
        elif path and isinstance(error, LookupError | TypeError | AttributeError):
            cause = "it is empty, or not a kubeconfig"
        raise UsageError(f"cannot use the Kubernetes credentials in {path or SERVICE_ACCOUNT}: {cause}") from None
