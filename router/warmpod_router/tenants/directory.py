"""The tenants, by their names and by their keys."""

import dataclasses
import hashlib
import hmac
from collections.abc import Sequence
from functools import lru_cache

from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.security import read_secrets
from warmpod_router.settings import RouterSettings
from warmpod_router.tenants.file import DEFAULT, LONGEST_NAME, Tenant, read_tenants
from warmpod_router.tenants.salt_secret import salt_secret

OTHERS = "(other)"
_MOST_UNLISTED_LABELS = 100
_REMEMBERED_UNLISTED = 4096


class TenantDirectory:
    """Without `--tenants-file` and `--tenant-header` it holds only the keys of `default`."""

    def __init__(self, settings: RouterSettings) -> None:
        path = settings.tenants_file
        self.is_in_use = bool(path or settings.tenant_header)
        self.listed = {DEFAULT: Tenant(name=DEFAULT)} | (read_tenants(path) if path else {})
        self._by_key: dict[bytes, Tenant] = {}
        if settings.api_key_file:
            self._add_keys(self.listed[DEFAULT], read_secrets(settings.api_key_file, "--api-key-file"), "")
        for tenant in self.listed.values():
            where = f"{path}, line {tenant.line}:"
            if tenant.key_file:
                self._add_keys(tenant, read_secrets(tenant.key_file, f"{where} the key-file"), where)
        self._secret = ""
        if path and any(tenant.isolate_cache for tenant in self.listed.values()):
            self._secret = salt_secret(settings.salt_secret_file, path)
        self.labelled: set[str] = set()
        self._unlisted = lru_cache(_REMEMBERED_UNLISTED)(self._like_default)

    @property
    def has_keys(self) -> bool:
        return bool(self._by_key)

    @property
    def has_salts(self) -> bool:
        return bool(self._secret)

    def by_key(self, key: str) -> Tenant | None:
        """Keys are looked up by their digests, so the time taken does not tell how near a miss was."""
        return self._by_key.get(_digest(key))

    def by_name(self, name: str) -> Tenant:
        """A name that the file does not list is a tenant of its own, with the settings of `default`."""
        return self.listed.get(name) or self._unlisted(name[:LONGEST_NAME].encode(errors="replace").decode())

    def label(self, tenant: Tenant) -> str:
        """Its name in metrics and on the status page. A header can bring any number of names."""
        if tenant.name not in self.listed and len(self.labelled) < _MOST_UNLISTED_LABELS:
            self.labelled.add(tenant.name)
        return tenant.name if tenant.name in self.listed or tenant.name in self.labelled else OTHERS

    def salt_key(self, tenant: Tenant) -> str | None:
        return (
            hmac.digest(self._secret.encode(), tenant.name.encode(), "sha256").hex() if tenant.isolate_cache else None
        )

    def _like_default(self, name: str) -> Tenant:
        return dataclasses.replace(self.listed[DEFAULT], name=name)

    def _add_keys(self, tenant: Tenant, keys: Sequence[str], where: str) -> None:
        for number, key in enumerate(keys, 1):
            if (owner := self._by_key.setdefault(_digest(key), tenant)) is not tenant:
                raise UsageError(
                    f"{where} key {number} in {tenant.key_file} is shared by the tenants {owner.name!r} and "
                    f"{tenant.name!r}. Give each its own keys."
                )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
