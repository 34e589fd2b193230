"""The engine routes that clients may reach. All else is refused, so no spelling reaches an admin route."""

from enum import Enum, auto

from warmpod_proto.runtime.errors import ApiError


class Route(Enum):
    PROMPT = auto()
    """A JSON body whose prompt is scored."""
    JSON = auto()
    """A JSON body that is routed by load."""
    FORM = auto()
    """A multipart form that is routed by load."""


MODELS = "/v1/models"
HEALTH = "/health"
"""Load generators and balancers ask an engine's port for it."""
# vLLM also serves /score as /v1/score, which is left out: here that name means the cache score of the admin port.
ROUTES = {
    "/v1/chat/completions": Route.PROMPT,
    "/v1/completions": Route.PROMPT,
    "/v1/responses": Route.PROMPT,
    "/v1/messages": Route.PROMPT,
    "/v1/chat/completions/batch": Route.JSON,
    "/v1/messages/count_tokens": Route.JSON,
    "/v1/embeddings": Route.JSON,
    "/v2/embed": Route.JSON,
    "/v1/rerank": Route.JSON,
    "/v2/rerank": Route.JSON,
    "/rerank": Route.JSON,
    "/score": Route.JSON,
    "/classify": Route.JSON,
    "/v1/classify": Route.JSON,
    "/pooling": Route.JSON,
    "/generative_scoring": Route.JSON,
    "/v1/moderations": Route.JSON,
    "/v1/audio/speech": Route.JSON,
    "/v1/images/generations": Route.JSON,
    "/v1/audio/transcriptions": Route.FORM,
    "/v1/audio/translations": Route.FORM,
    "/v1/images/edits": Route.FORM,
}


def no_such_route(method: str, path: str) -> ApiError:
    if path in ROUTES or path in (MODELS, HEALTH):
        allowed = "POST" if path in ROUTES else "GET"
        return ApiError(405, f"{path} takes {allowed}, not {method[:20]}.", headers={"Allow": allowed})
    return ApiError(404, f"{path[:200]!r} is not an inference route.", code="unknown_route")
