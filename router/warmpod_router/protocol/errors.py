"""The errors with which the router answers in place of a pod."""

import msgspec

from warmpod_proto.runtime.errors import ApiError


def body_too_large(limit: int) -> ApiError:
    return ApiError(413, f"The body is over the limit of {limit} bytes (--max-body-bytes).", code="body_too_large")


def no_pod(model: str | None) -> ApiError:
    return try_later(503, "no_pod", f"No healthy pod {f'serves {model[:200]!r}' if model else 'is available'}.")


def try_later(status: int, code: str, message: str, seconds: int = 1) -> ApiError:
    return ApiError(status, message, code=code, headers={"Retry-After": str(seconds)})


def error_event(route: str, error: ApiError) -> bytes:
    if route in ("/v1/responses", "/v1/messages"):
        body = {"type": "error", "code": error.code, "message": error.message} | error.body()
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(body)
    return b"data: %b\n\n" % msgspec.json.encode(error.body())
