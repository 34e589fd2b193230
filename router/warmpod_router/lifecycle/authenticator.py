"""Who is calling."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from warmpod_indexer.engines import PRIORITY_HEADERS
from warmpod_indexer.fleet.calls import EngineKey
from warmpod_proto.runtime.errors import ApiError, UsageError
from warmpod_proto.runtime.reloader import Reloader
from warmpod_router.settings import RouterSettings
from warmpod_router.tenants.directory import TenantDirectory
from warmpod_router.tenants.file import DEFAULT, Tenant

KEY_HEADERS = ("authorization", "x-api-key")


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: Tenant | None = None
    """None on a router without tenants."""
    label: str | None = None
    """The tenant's name in metrics."""
    identity: str = field(default="", repr=False)
    """What tells it from other callers, if the router can. It owns the responses that it stores."""
    salt_key: str | None = field(default=None, repr=False)
    """The secret from which its `cache_salt` is derived, if it is kept apart."""
    hidden_headers: tuple[str, ...] = ()
    """Those of its headers that no pod may see."""
    headers_for_pod: Mapping[str, str] = field(default_factory=dict, repr=False)

    def may_use(self, model: str | None) -> bool:
        return self.tenant is None or self.tenant.may_use(model)


ANONYMOUS = Caller()


class Authenticator:
    tenants: TenantDirectory

    def __init__(self, settings: RouterSettings, engine_key: EngineKey, reloader: Reloader[RouterSettings]) -> None:
        self._settings, self._engine_key = settings, engine_key
        self._wants_keys = False
        self._labelled: set[str] = set()
        reloader.follow("--tenants-file" if settings.tenants_file else "--api-key-file", self._read, self._apply)

    def _read(self) -> TenantDirectory:
        tenants = TenantDirectory(self._settings)
        # A file that is cut off before its first `key-file` would otherwise let everyone in.
        if self._wants_keys and not tenants.has_keys:
            raise UsageError("no tenant has a key-file any more. To let callers in without a key, restart the router")
        return tenants

    def _apply(self, tenants: TenantDirectory) -> None:
        tenants.labelled = self._labelled  # Their series stay in the metrics after a reload.
        self.tenants, self._wants_keys = tenants, tenants.has_keys

    def authenticate(self, headers: Mapping[str, str]) -> Caller:
        """Raises 401."""
        tenants, settings = self.tenants, self._settings
        if not (tenants.has_keys or tenants.is_in_use or settings.salt_by_key):
            return ANONYMOUS
        # Anthropic's clients send their key as `x-api-key`. Pods read `Authorization` first.
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [key for key in (bearer * (scheme.lower() == "bearer"), headers.get("x-api-key", "")) if key.strip()]
        key, owner = next(
            ((key, owner) for key in map(str.strip, offered) if (owner := tenants.by_key(key))), ("", None)
        )
        named = next(filter(None, (headers.get(name.text, "").strip() for name in settings.tenant_header)), None)
        if settings.api_key_file and not (owner and owner.name == DEFAULT):
            named = None  # The gateway has a key of its own, and no other caller's header counts.
        if owner is None:
            key = offered[0].strip() if offered else ""  # The pods check it.
            if (tenants.has_keys and not named) or (settings.salt_by_key and not key):
                raise _unauthorized(has_tried=any(name in headers for name in KEY_HEADERS))
        # A key that the router has checked goes no further, and pods are shown the router's own.
        hidden, for_pod = (KEY_HEADERS, self._engine_key.headers) if owner else ((), {})
        identity, salt_key = key if owner or settings.salt_by_key else "", key if settings.salt_by_key else None
        if not tenants.is_in_use:
            return Caller(None, None, identity, salt_key, hidden, for_pod)
        tenant = tenants.by_name(named) if named else owner or tenants.by_name(DEFAULT)
        identity += f"\n{tenant.name}" if settings.tenant_header else ""
        salt_key = tenants.salt_key(tenant) or salt_key
        return Caller(tenant, tenants.label(tenant), identity, salt_key, hidden + PRIORITY_HEADERS, for_pod)


def _unauthorized(has_tried: bool) -> ApiError:
    problem = "The API key is not valid." if has_tried else "An API key is needed."
    message = f"{problem} Send it as 'Authorization: Bearer KEY'."
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
