"""The errors with which the router answers in place of a pod."""

from collections.abc import Iterable

import msgspec

from warmpod_proto.runtime.errors import ApiError

NO_POD = "no_pod"


def no_pod(model: str | None, *, is_drained: bool = False) -> ApiError:
    problem = f"No healthy pod {f'serves {model[:200]!r}' if model else 'is available'}"
    return try_later(503, NO_POD, f"{problem}, but for those that are draining." if is_drained else f"{problem}.")


def no_pod_in_time(model: str | None, seconds: float) -> ApiError:
    pod = f"pod for {model[:200]!r}" if model else "pod"
    return try_later(503, NO_POD, f"No {pod} became ready in {seconds:g} s (--wait-for-pods).")


def no_pod_of_role(model: str | None, role: str) -> ApiError:
    pods = f"pods of {model[:200]!r}" if model else "pods"
    return try_later(503, NO_POD, f"The {pods} cannot serve this request without a {role} pod, and none can take it.")


def isolation_unavailable(model: str | None, route: str, engines: Iterable[str]) -> ApiError:
    pods = f"pod of {model[:200]!r}" if model else "pod"
    cause = f"This request must be isolated by cache_salt, and no {pods} is known to honour that on {route}."
    return _beyond_engines("isolation_unavailable", cause, engines)


def adapter_unavailable(model: str | None, route: str, engines: Iterable[str]) -> ApiError:
    cause = f"On {route}, every pod with the adapter {(model or '')[:200]!r} would answer with the base model."
    return _beyond_engines("adapter_unavailable", cause, engines)


def _beyond_engines(code: str, cause: str, engines: Iterable[str]) -> ApiError:
    return ApiError(501, f"{cause} Engines: {', '.join(sorted(set(engines))[:3])}.", code=code)


def queue_full(max_held: int, seconds: int) -> ApiError:
    message = f"The pods are busy, and {max_held} requests wait in the router (--max-held)."
    return try_later(429, "overloaded", message, seconds)


def lost_place(seconds: int) -> ApiError:
    message = "The router is full, and this request's place went to a tenant of higher priority or with less in flight."
    return try_later(429, "displaced", message, seconds)


def held_too_long(seconds: float) -> ApiError:
    message = f"Other tenants' requests kept the pods busy for {seconds:g} s (--first-byte-timeout)."
    return try_later(429, "held_too_long", message, 60)


def out_of_descriptors() -> ApiError:
    return try_later(429, "out_of_descriptors", "The router is out of file descriptors. Raise its limit (ulimit -n).")


def out_of_cpu() -> ApiError:
    return try_later(429, "router_overloaded", "The router is behind with its requests. It needs more CPU or replicas.")


def try_later(status: int, code: str, message: str, seconds: int = 1) -> ApiError:
    return ApiError(status, message, code=code, headers={"Retry-After": str(seconds)})


def error_event(route: str, error: ApiError) -> bytes:
    if route.startswith(("/v1/responses", "/v1/messages")):
        body = {"type": "error", "code": error.code, "message": error.message} | error.body(route)
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(body)
    return b"data: %b\n\n" % msgspec.json.encode(error.body())
