"""Cross-origin resource sharing, so that a page in a browser can call the inference port."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from warmpod_proto.runtime.errors import ApiError

ALLOW_ORIGIN = "access-control-allow-origin"
_EXPOSED = "retry-after, x-request-id, x-warmpod-pod, x-warmpod-cached-tokens"
_PREFLIGHT_SECONDS = "600"
_match_origin = re.compile(r"\*|[a-z][a-z0-9+.-]*://(?:[a-z0-9._-]+|\[[0-9a-f:]+\])(?::\d{1,5})?").fullmatch
_match_names = re.compile(r"[\w, -]{0,4096}", re.ASCII).fullmatch


@dataclass(frozen=True, slots=True)
class Origin:
    text: str

    METAVAR = "ORIGIN"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Browsers write an origin in lower case, without a path or a default port."""
        origin = text.strip().lower().removesuffix("/")
        if not _match_origin(origin):
            raise ValueError(f"expected * or a scheme and a host, such as https://chat.example.com, not {text!r}")
        return cls(origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")))

    def __str__(self) -> str:
        return self.text


def answer_headers(origins: Collection[Origin], headers: Mapping[str, str]) -> dict[str, str]:
    if not origins:
        return {}
    if Origin("*") in origins:
        return {ALLOW_ORIGIN: "*", "access-control-expose-headers": _EXPOSED}
    if Origin(origin := headers.get("origin", "")) in origins:
        return {ALLOW_ORIGIN: origin, "access-control-expose-headers": _EXPOSED, "vary": "origin"}
    return {"vary": "origin"}


def is_preflight(method: str, headers: Mapping[str, str]) -> bool:
    return method == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers


def preflight_headers(origins: Collection[Origin], headers: Mapping[str, str]) -> dict[str, str]:
    """Raises 403 for an origin that is not listed. A preflight carries no key, so none is asked for."""
    if ALLOW_ORIGIN not in (allowed := answer_headers(origins, headers)):
        message = f"The origin {headers['origin'][:200]!r} is not allowed. List it with --cors-origin."
        raise ApiError(403, message, code="origin_not_allowed")
    wanted = headers.get("access-control-request-headers", "")
    return allowed | {
        "access-control-allow-methods": "GET, POST",
        "access-control-allow-headers": wanted if _match_names(wanted) else "",
        "access-control-max-age": _PREFLIGHT_SECONDS,
    }
