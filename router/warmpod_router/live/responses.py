"""Finds the pod that stores a response of `/v1/responses`, with no state shared between routers.

Engines take a response's id from the body's `request_id`. The router writes one that holds a hash of the pod's name,
the rank, a hash of the model, and a signature by the caller's key. If an engine ignores it, only this router
remembers the id.
"""

import hmac
import re
import secrets
from collections import OrderedDict
from typing import NamedTuple

import xxhash

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_proto.runtime.errors import ApiError
from warmpod_router.protocol.errors import try_later

# The 1 is the format's version. SGLang wants the prefix `resp_`.
_PREFIX = "resp_wp1"
_match_id = re.compile(_PREFIX + r"(([0-9a-f]{16})([0-9a-f]{2})[0-9a-f]{24})([0-9a-f]{12})").fullmatch
_REMEMBERED_IDS, _LONGEST_ID = 65_536, 128


class ResponseOwner(NamedTuple):
    pod_hash: str
    rank: int
    signature: str


class ResponseDirectory:
    def __init__(self, fleet: Fleet) -> None:
        self._pods: dict[str, Pod] = {}
        self._remembered: OrderedDict[str, ResponseOwner] = OrderedDict()
        fleet.subscribe(self._on_change)

    @staticmethod
    def new_id(pod: str, rank: int, model: str, identity: str) -> str:
        signed = f"{_hash(pod)}{rank:02x}{_hash(model)[:6]}{secrets.token_hex(9)}"
        return f"{_PREFIX}{signed}{_sign(signed, identity)}"

    @staticmethod
    def is_of_model(response_id: str, model: str) -> bool:
        return bool((parts := _match_id(response_id)) and parts[1][18:24] == _hash(model)[:6])

    def remember(self, response_id: str, pod: str, rank: int, identity: str) -> None:
        if len(response_id) <= _LONGEST_ID and not _match_id(response_id):
            self._remembered[response_id] = ResponseOwner(_hash(pod), rank, _sign(response_id, identity))
            if len(self._remembered) > _REMEMBERED_IDS:
                self._remembered.popitem(last=False)

    def find(self, response_id: str, identity: str) -> tuple[Pod, int] | None:
        """The pod and rank, or None if any pod may be asked. Raises `ApiError`."""
        if parts := _match_id(response_id):
            signed, owner = parts[1], ResponseOwner(parts[2], int(parts[3], 16), parts[4])
        elif (known := self._remembered.get(response_id)) is not None:
            signed, owner = response_id, known
        elif identity:
            raise _not_found(response_id)
        else:
            return None
        # Another caller gets the same answer as for an id that does not exist.
        if identity and not hmac.compare_digest(owner.signature, _sign(signed, identity)):
            raise _not_found(response_id)
        if (pod := self._pods.get(owner.pod_hash)) is None:
            message = (
                "The pod that stored this response is gone, and the response with it. Send the whole conversation."
            )
            raise ApiError(404, message, code="response_pod_gone")
        if not pod.healthy:
            raise try_later(503, "response_pod_down", f"The pod that stores this response, {pod.id}, is not healthy.")
        return pod, owner.rank

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change is Change.ADDED:
            self._pods[_hash(pod.id)] = pod
        elif change is Change.REMOVED:
            del self._pods[_hash(pod.id)]


def _hash(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(name.encode(errors="replace"))


def _sign(text: str, identity: str) -> str:
    message = b"warmpod response id 1\0" + text.encode(errors="surrogatepass")
    return hmac.digest(identity.encode(errors="surrogateescape"), message, "sha256")[:6].hex()


def _not_found(response_id: str) -> ApiError:
    return ApiError(404, f"No response with the id {response_id[:200]!r} is stored.", code="response_not_found")
