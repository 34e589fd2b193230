"""Who is calling: API keys, and the cache salt that keeps callers apart."""

import base64
import hmac

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.security import BearerTokens

KEY_HEADERS = ("authorization", "x-api-key")


class Door:
    def __init__(self, keys: BearerTokens | None, salt_by_key: bool) -> None:
        self._keys = keys
        self._salt_by_key = salt_by_key
        self.checks_keys = keys is not None
        """If so, the caller's key stops here, and pods are shown the router's own."""

    def admit(self, authorization: str | None, api_key: str | None) -> str | None:
        """Raises 401, or returns the key to salt with, if any. Anthropic's clients send theirs as `x-api-key`."""
        if self._keys is not None:
            key = self._keys.match(authorization) or self._keys.match(f"Bearer {api_key or ''}")
        elif self._salt_by_key:
            # The pods check the key, and they read `Authorization` first.
            key = (authorization or "").partition(" ")[2].strip() or api_key
        else:
            return None
        if not key:
            problem = "The API key is not valid." if authorization or api_key else "An API key is needed."
            raise ApiError(
                401,
                f"{problem} Send it as 'Authorization: Bearer KEY'.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return key if self._salt_by_key else None


def tenant_salt(key: str, own_salt: str | None) -> str:
    """A salt that only the key's holder can produce. The caller's own salt still divides that cache further."""
    message = b"warmpod cache salt 1\0" + (own_salt or "").encode(errors="surrogatepass")
    digest = hmac.digest(key.encode(errors="surrogateescape"), message, "sha256")
    return base64.urlsafe_b64encode(digest[:24]).decode()
