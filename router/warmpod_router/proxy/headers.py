"""Which headers cross the proxy. All do, `traceparent` among them, but those listed here."""

from collections.abc import Iterable, Mapping

from multidict import CIMultiDict, CIMultiDictProxy

_ONE_HOP = frozenset(
    {
        "connection",
        "content-length",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# The body goes on decompressed, and the usage of a compressed answer could not be read.
_NOT_TO_POD = _ONE_HOP | {"host", "expect", "content-encoding", "accept-encoding"}


def head_for_pod(
    start: str, headers: CIMultiDictProxy[str], hidden: Iterable[str], added: Mapping[str, str], body_bytes: int | None
) -> bytes:
    """`start` is the request line and `Host`. The server has checked that the client's headers hold no line break."""
    dropped = _with_named(_NOT_TO_POD.union(hidden, map(str.lower, added)), headers)
    lines = [start, *[f"{name}: {value}" for name, value in headers.items() if name.lower() not in dropped]]
    lines += map(": ".join, added.items())
    if body_bytes is not None:
        if "content-type" not in headers:
            lines.append("Content-Type: application/json")
        lines.append(f"Content-Length: {body_bytes}")
    lines.append("Accept-Encoding: identity\r\n\r\n")
    return "\r\n".join(lines).encode(errors="surrogateescape")


def for_client(headers: CIMultiDict[str], added: Mapping[str, str]) -> CIMultiDict[str]:
    kept = headers.copy()
    for name in _with_named(_ONE_HOP, headers).intersection(map(str.lower, headers)):
        del kept[name]
    kept.update(added)
    return kept


def _with_named(dropped: frozenset[str], headers: Mapping[str, str]) -> frozenset[str]:
    """Adds the headers that `Connection` names."""
    connection = headers.get("connection", "").lower()
    return (
        dropped if connection in ("", "keep-alive", "close") else dropped.union(map(str.strip, connection.split(",")))
    )
