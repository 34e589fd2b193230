"""Who is calling."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.security import BearerTokens


@dataclass(frozen=True, slots=True)
class Caller:
    identity: str = field(default="", repr=False)
    """What tells it from other callers, if the router can. It owns the responses that it stores."""
    salt_key: str | None = field(default=None, repr=False)
    """The secret from which its `cache_salt` is derived, if callers are kept apart."""
    hidden_headers: tuple[str, ...] = ()
    """Those of its headers that no pod may see."""
    headers_for_pod: Mapping[str, str] = field(default_factory=dict, repr=False)


ANONYMOUS = Caller()


class Authenticator:
    def __init__(self, keys: BearerTokens | None, salt_by_key: bool, engine_key: str | None) -> None:
        self._keys = keys
        self._salt_by_key = salt_by_key
        self._engine_headers = {"authorization": f"Bearer {engine_key}"} if engine_key else {}

    def authenticate(self, headers: Mapping[str, str]) -> Caller:
        """Raises 401. Anthropic's clients send their key as `x-api-key`."""
        authorization, api_key = headers.get("authorization"), headers.get("x-api-key")
        if self._keys is not None:
            # A key that the router has checked goes no further, and pods are shown the router's own.
            if key := self._keys.match(authorization) or self._keys.match(f"Bearer {api_key or ''}"):
                return Caller(
                    key, key if self._salt_by_key else None, ("authorization", "x-api-key"), self._engine_headers
                )
        elif not self._salt_by_key:
            return ANONYMOUS
        elif key := (authorization or "").partition(" ")[2].strip() or api_key:  # The pods check it, in this order.
            return Caller(key, key)
        problem = "The API key is not valid." if authorization or api_key else "An API key is needed."
        message = f"{problem} Send it as 'Authorization: Bearer KEY'."
        raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
