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
# The body goes on decompressed.
_NOT_TO_POD = _ONE_HOP | {"host", "expect", "content-encoding"}


def for_pod(headers: CIMultiDictProxy[str], hidden: Iterable[str], added: Mapping[str, str]) -> CIMultiDict[str]:
    kept = _without(headers, _NOT_TO_POD.union(hidden) if hidden else _NOT_TO_POD)
    kept["Accept-Encoding"] = "identity"  # The usage of a compressed answer could not be read.
    kept.update(added)
    return kept


def for_client(headers: CIMultiDictProxy[str], added: Mapping[str, str]) -> CIMultiDict[str]:
    kept = _without(headers, _ONE_HOP)
    kept.update(added)
    return kept


def _without(headers: CIMultiDictProxy[str], dropped: frozenset[str]) -> CIMultiDict[str]:
    kept = headers.copy()
    connection = headers.get("connection", "").lower()
    if connection not in ("", "keep-alive", "close"):
        dropped |= {name.strip() for name in connection.split(",")}
    for name in dropped.intersection(map(str.lower, headers)):
        del kept[name]
    return kept
