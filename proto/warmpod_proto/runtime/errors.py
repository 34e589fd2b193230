"""The two errors that users see: one on a terminal, one in an HTTP answer."""

from typing import Any

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class UsageError(Exception):
    """A mistake in options, files or the environment. The command line prints it as one line, with no traceback."""


class ApiError(Exception):
    """A refused request, in the shape that OpenAI clients parse."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.headers = headers or {}

    def body(self, path: str = "") -> dict[str, Any]:
        """On the paths of Anthropic's API it has that API's shape, with OpenAI's further fields."""
        kind = _ERROR_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        if not path.startswith("/v1/messages"):
            return {"error": error}
        kind = "api_error" if self.status >= 500 else "request_too_large" if self.status == 413 else kind
        return {"type": "error", "error": error | {"type": kind}}


def model_not_found(model: str) -> ApiError:
    return ApiError(404, f"The model {model[:200]!r} does not exist.", code="model_not_found", param="model")


def missing_model() -> ApiError:
    return ApiError(400, "`model` must name a model.", param="model")
