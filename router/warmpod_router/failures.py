"""The ways in which a pod fails a request, and what the client is told if no other pod steps in."""

import errno
import os
from typing import Self

import aiohttp

from warmpod_proto.runtime.errors import ApiError
from warmpod_router.watchdog import Stall, Stalled

_NOBODY_THERE = (errno.ECONNREFUSED, errno.EHOSTUNREACH)


class Failure(Exception):
    def __init__(self, reason: str, error: ApiError, *, pod_is_down: bool = False) -> None:
        super().__init__(error.message)
        self.reason = reason
        """A metric label: connect, broken, timeout, frozen, status or shutdown."""
        self.error = error
        self.pod_is_down = pod_is_down
        """Whether there is no need to wait for a health check. The router may also just have run out of sockets."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, Stalled):
            if error.cause is Stall.SHUTDOWN:
                return cls("shutdown", shutting_down())
            if error.cause is Stall.FROZEN:
                return cls("frozen", ApiError(504, "The pod has stopped responding.", code="pod_timeout"))
            return cls("timeout", ApiError(504, f"The pod sent nothing for {error.seconds:g} s.", code="pod_timeout"))
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            refusal = ApiError(503, f"Cannot connect to the pod: {_cause(error)}.", code="pod_unreachable")
            return cls("connect", refusal, pod_is_down=getattr(error, "errno", None) in _NOBODY_THERE)
        return cls("broken", ApiError(502, "The connection to the pod broke.", code="pod_disconnected"))

    @classmethod
    def answered(cls, status: int) -> Self:
        return cls("status", ApiError(status, f"The pod answered {status}."))


def shutting_down() -> ApiError:
    return ApiError(503, "The router is shutting down.", code="shutting_down", headers={"Retry-After": "1"})


def stalled_client(stall: Stalled) -> ApiError:
    """The refusal of a request that was still arriving, or being held."""
    if stall.cause is Stall.SHUTDOWN:
        return shutting_down()
    return ApiError(408, f"No more of the body came for {stall.seconds:g} s.", code="client_timeout")


def _cause(error: aiohttp.ClientConnectorError | TimeoutError) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError) or not error.errno:
        return "its address is not usable"
    return os.strerror(error.errno).lower()
