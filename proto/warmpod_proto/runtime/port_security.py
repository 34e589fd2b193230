"""The admin tokens and the TLS of one server's ports, as their files are now."""

import ssl
from typing import Any, NamedTuple

import grpc

from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.security import BearerTokens, SecuritySettings, read_file


class _Certificates(NamedTuple):
    strict: ssl.SSLContext | None
    admitting_probes: ssl.SSLContext | None
    grpc: grpc.ServerCertificateConfiguration


class PortSecurity:
    """A new connection gets the newest certificate. One that is open keeps what it has."""

    def __init__(self, settings: SecuritySettings, reloader: Reloader[Any], tls_flag: str = "--tls-cert-file") -> None:
        self.admin_tokens = BearerTokens.followed(settings.admin_token_file, "--admin-token-file", reloader)
        self.wants_certificate = settings.tls_client_ca_file is not None
        self._settings = settings
        self._current: _Certificates | None = None
        if settings.tls_cert_file:
            reloader.follow(tls_flag, self._read, self._apply)

    def http_tls(self, *, admit_probes: bool = False) -> ssl.SSLContext | None:
        def use_newest(connection: ssl.SSLObject | ssl.SSLSocket, _name: str | None, _context: object) -> None:
            if (now := self._current) and (newest := now.admitting_probes if admit_probes else now.strict):
                connection.context = newest

        if context := self._settings.http_tls(admit_probes=admit_probes):
            context.sni_callback = use_newest  # OpenSSL calls it in every handshake, with or without a name.
        return context

    def grpc_tls(self) -> grpc.ServerCredentials | None:
        if self._current is None:
            return None
        in_use = self._current.grpc

        def fetch_if_new() -> grpc.ServerCertificateConfiguration | None:
            nonlocal in_use
            if self._current is None or self._current.grpc is in_use:
                return None
            return (in_use := self._current.grpc)

        # gRPC documents None as "no change", which its stubs lack.
        return grpc.dynamic_ssl_server_credentials(in_use, fetch_if_new, self.wants_certificate)  # type: ignore[arg-type]

    def _read(self) -> _Certificates:
        settings = self._settings
        # gRPC reports a bad file only as a failure to bind, so the same files also go through `ssl`.
        key, chain, authorities = (
            read_file(path, "the TLS file") if path else b""
            for path in (settings.tls_key_file, settings.tls_cert_file, settings.tls_client_ca_file)
        )
        for_grpc = grpc.ssl_server_certificate_configuration([(key, chain)], authorities or None)
        return _Certificates(settings.http_tls(), settings.http_tls(admit_probes=True), for_grpc)

    def _apply(self, certificates: _Certificates) -> None:
        self._current = certificates
