"""What an answer, or the lack of one, means for the pod. Nothing else assigns blame."""

import errno
import os
import socket
import ssl
from enum import Enum, auto

from warmpod_indexer.engines import Engine
from warmpod_proto.runtime.connections import is_local_limit
from warmpod_proto.runtime.errors import ApiError
from warmpod_router.lifecycle.watchdog import Stall, Stalled
from warmpod_router.protocol.errors import out_of_cpu, out_of_descriptors, try_later

_NOBODY_THERE = (errno.ECONNREFUSED, errno.EHOSTUNREACH)
_LEAST_SILENCE_SECONDS = 1.0


class Verdict(Enum):
    SUCCESS = auto()
    REFUSAL = auto()
    """Either the request or the pod is at fault. The pod is blamed only if another serves the same request."""
    BUSY = auto()
    """The pod cannot take the request now. Another pod is tried, and this one is not blamed."""
    FAULT = auto()
    """The pod failed. Another pod is tried, and the failure counts towards outlier ejection."""
    ABORTED = auto()
    """The router itself ended the leg: it is overloaded, or shutting down."""


class Failure(Exception):
    """A leg that did not succeed, and what the client is told if no answer follows."""

    def __init__(self, verdict: Verdict, reason: str, error: ApiError, *, pod_is_down: bool = False) -> None:
        super().__init__(error.message)
        self.verdict, self.error = verdict, error
        self.reason = reason
        """A metric label: connect, broken, timeout, frozen, status, shutdown or overload."""
        self.pod_is_down = pod_is_down
        """Whether to eject the pod without waiting for a health check."""


class CannotConnect(Exception):
    """No connection to a pod was made. Its `__cause__` tells why."""


class TooLate(Exception):
    """A leg was not sent, because its `send_by` had passed."""


def judge_status(status: int, body: bytes, engine: Engine, adapter: str | None) -> Failure | None:
    if status < 300:
        return None
    if status == 429 or (status == 404 and adapter):  # The adapter may have been unloaded a moment ago.
        verdict = Verdict.BUSY
    elif status < 500 or status == 501 or engine.is_client_error(status, body):  # 501: the model lacks the route.
        verdict = Verdict.REFUSAL
    else:
        verdict = Verdict.FAULT
    return Failure(verdict, "status", ApiError(status, f"The pod answered {status}."))


def judge_silence(seconds: float, expected_seconds: float, stream: bool) -> Failure | None:
    """For a client that gave up while its pod answered nobody. Without a stream, the answer may just be long."""
    if seconds < _LEAST_SILENCE_SECONDS + 2 * expected_seconds:
        return None
    error = ApiError(504, f"The pod sent nothing for {seconds:.0f} s, and the client left.", code="pod_timeout")
    return Failure(Verdict.FAULT if stream else Verdict.REFUSAL, "timeout", error)


def judge_error(error: BaseException, *, router_lagged: bool = False) -> Failure:
    cause = error.__cause__ if isinstance(error, CannotConnect) else None
    if is_local_limit(cause or error):
        return Failure(Verdict.ABORTED, "overload", out_of_descriptors())
    if router_lagged and isinstance(cause, TimeoutError):
        return Failure(Verdict.ABORTED, "overload", out_of_cpu())
    if isinstance(error, Stalled):
        if error.cause is Stall.SHUTDOWN:
            return Failure(Verdict.ABORTED, "shutdown", stalled_client(error))
        if error.cause is Stall.CLOSED:
            return unreachable("it is shutting down")
        silence = "has stopped responding" if error.cause is Stall.FROZEN else f"sent nothing for {error.seconds:g} s"
        return Failure(Verdict.FAULT, error.cause.value, ApiError(504, f"The pod {silence}.", code="pod_timeout"))
    if cause is not None:
        return unreachable(_in_words(cause), pod_is_down=getattr(cause, "errno", None) in _NOBODY_THERE)
    return Failure(Verdict.FAULT, "broken", ApiError(502, "The connection to the pod broke.", code="pod_disconnected"))


def unreachable(cause: str, *, pod_is_down: bool = False) -> Failure:
    error = ApiError(503, f"Cannot connect to the pod: {cause}.", code="pod_unreachable")
    return Failure(Verdict.FAULT, "connect", error, pod_is_down=pod_is_down)


def stalled_client(stall: Stalled) -> ApiError:
    """The refusal of a request that was still arriving, or being held."""
    if stall.cause is Stall.SHUTDOWN:
        return try_later(503, "shutting_down", "The router is shutting down.")
    if stall.cause is Stall.CROWDED:
        return try_later(429, "buffers_full", "The body came too slowly for a router that is short of memory.")
    return ApiError(408, f"No more of the body came for {stall.seconds:g} s.", code="client_timeout")


def _in_words(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, ssl.SSLError):
        return "TLS failed"
    if isinstance(error, socket.gaierror) or not isinstance(error, OSError) or not error.errno:
        return "its address is not usable"
    return os.strerror(error.errno).lower()
