"""The engine routes that clients may reach. All else is refused, so no spelling reaches a control route."""

import re
from enum import Enum, auto
from typing import NamedTuple

from warmpod_proto.runtime.errors import ApiError


class BodyKind(Enum):
    PROMPT = auto()
    """JSON whose prompt is scored."""
    JSON = auto()
    """JSON that is routed by load."""
    FORM = auto()
    """A multipart form that is routed by load."""
    NONE = auto()


class Route(NamedTuple):
    name: str
    """Its path, with `{id}` for a stored response's. It is a metric label."""
    path: str
    method: str
    body: BodyKind
    runs_model: bool = True
    """If not, it is next to no load, and its success does not show that the pod works."""
    response_id: str | None = None


RANK_HEADER = "x-data-parallel-rank"
MODELS, HEALTH, RESPONSES = "/v1/models", "/health", "/v1/responses"
_WITH_PROMPT = ("/v1/chat/completions", "/v1/completions", RESPONSES, "/v1/messages", "/generate")
_BY_LOAD = (
    *("/v1/chat/completions/batch", "/generative_scoring", "/v1/moderations", "/v1/audio/speech"),
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/v1/classify", "/v1/images/generations"),
    *("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score"),
)
_FORMS = ("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/images/edits")
_TOKENIZING = ("/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize", "/v1/messages/count_tokens")
_ROUTES = {
    path: Route(path, path, method, body, runs_model)
    for paths, method, body, runs_model in (
        (_WITH_PROMPT, "POST", BodyKind.PROMPT, True),
        (_BY_LOAD, "POST", BodyKind.JSON, True),
        (_FORMS, "POST", BodyKind.FORM, True),
        (_TOKENIZING, "POST", BodyKind.JSON, False),
        ((MODELS, HEALTH, "/version"), "GET", BodyKind.NONE, False),
    )
    for path in paths
}
_match_stored = re.compile(r"/v1/responses/([\w-]{1,128})(/cancel)?", re.ASCII).fullmatch


def find_route(method: str, path: str) -> Route:
    """Raises 404 or 405."""
    route = _ROUTES.get(path)
    if route is None and (stored := _match_stored(path)):
        name, wanted = (f"{RESPONSES}/{{id}}/cancel", "POST") if stored[2] else (f"{RESPONSES}/{{id}}", "GET")
        route = Route(name, path, wanted, BodyKind.NONE, runs_model=False, response_id=stored[1])
    if route is None:
        raise ApiError(404, f"{path[:200]!r} is not an inference route.", code="unknown_route")
    if route.method != ("GET" if method == "HEAD" else method):
        raise ApiError(405, f"{path} takes {route.method}, not {method[:20]}.", headers={"Allow": route.method})
    return route
