"""Secrets read from files, bearer tokens, and TLS for HTTP and gRPC."""

import hmac
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.settings import Settings
from warmpod_proto.runtime.text_files import decode_text, lines_without_comments
from warmpod_proto.runtime.watched_files import as_pinned, read_bytes

if TYPE_CHECKING:
    import grpc


def read_file(path: Path, flag: str) -> bytes:
    try:
        return read_bytes(path)
    except OSError as error:
        raise UsageError(f"cannot read {flag} {path}: {error.strerror}") from None


def read_secrets(path: Path, flag: str) -> list[str]:
    """The file's lines, without comments. Each must fit in an HTTP header."""
    text = decode_text(read_file(path, flag), "replace")
    if not (secrets := lines_without_comments(text)):
        cause = "holds only comments: a secret cannot start with #" if "#" in text else "is empty"
        raise UsageError(f"{flag} {path} {cause}")
    if not all(secret.isascii() and secret.isprintable() for secret in secrets):
        raise UsageError(f"{flag} {path} must hold printable ASCII only")
    return secrets


def read_secret(path: Path | None, flag: str) -> str | None:
    """The secret to present: the file's first. Servers accept every line, so that a secret can be rotated."""
    return read_secrets(path, flag)[0] if path else None


def read_password(path: Path | None, flag: str) -> str | None:
    """Like `read_secret`, but a file of one word is that word: a generated password may start with `#`."""
    words = decode_text(read_file(path, flag), "replace").split() if path else []
    return words[0] if len(words) == 1 else read_secret(path, flag)


class BearerTokens:
    """The tokens that one listener accepts."""

    def __init__(self, tokens: list[str]) -> None:
        self._tokens = tokens

    @classmethod
    def followed(cls, path: Path | None, flag: str, reloader: Reloader[Any]) -> "BearerTokens | None":
        """Those of a file, as it changes."""
        if path is None:
            return None
        tokens = cls([])
        reloader.follow(flag, lambda: read_secrets(path, flag), tokens._replace)
        return tokens

    def _replace(self, tokens: list[str]) -> None:
        self._tokens = tokens

    def match(self, authorization: str | None) -> str | None:
        """The token that an `Authorization` value holds, or None. The time taken does not tell how near a miss was."""
        scheme, _, offered = (authorization or "").partition(" ")
        offered = offered.strip()
        if scheme.lower() != "bearer" or not offered.isascii():
            return None
        matches = [token for token in self._tokens if hmac.compare_digest(token, offered)]
        return matches[0] if matches else None


@dataclass(frozen=True, kw_only=True)
class SecuritySettings(Settings):
    admin_token_file: Annotated[
        Path | None, "File of bearer tokens, one a line, for the admin, HTTP and gRPC ports. Health needs none."
    ] = None
    tls_cert_file: Annotated[Path | None, "PEM certificate chain. Turns on TLS for the HTTP and gRPC listeners."] = None
    tls_key_file: Annotated[Path | None, "PEM private key of that certificate."] = None
    tls_client_ca_file: Annotated[Path | None, "PEM authorities. Clients must show a certificate from one (mTLS)."] = (
        None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.tls_cert_file is None) != (self.tls_key_file is None):
            raise UsageError("--tls-cert-file and --tls-key-file go together")
        if self.tls_client_ca_file and not self.tls_cert_file:
            raise UsageError("--tls-client-ca-file needs --tls-cert-file and --tls-key-file")

    def http_tls(self, *, admit_probes: bool = False) -> ssl.SSLContext | None:
        """With `admit_probes`, a client may connect without a certificate, and the app must check for one.

        Kubernetes probes cannot show one.
        """
        if self.tls_cert_file is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        _load_identity(context, self.tls_cert_file, self.tls_key_file)
        if self.tls_client_ca_file:
            _load_authorities(context, self.tls_client_ca_file)
            context.verify_mode = ssl.CERT_OPTIONAL if admit_probes else ssl.CERT_REQUIRED
            # A resumed session shows no certificate, and would outlive the removal of its authority.
            context.options |= ssl.OP_NO_TICKET
            context.num_tickets = 0
        return context


@dataclass(frozen=True, kw_only=True)
class ClientTls:
    """TLS for a client. With no `ca_file` the system's authorities are trusted; a certificate is for mTLS."""

    ca_file: Path | str | None = None
    cert_file: Path | str | None = None
    key_file: Path | str | None = None

    def http(self) -> ssl.SSLContext:
        if self.ca_file:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            _load_authorities(context, self.ca_file)
        else:
            context = ssl.create_default_context()
        if self.cert_file:
            _load_identity(context, self.cert_file, self.key_file)
        return context

    def grpc(self) -> "grpc.ChannelCredentials":
        import grpc

        files = (self.ca_file, self.cert_file and (self.key_file or self.cert_file), self.cert_file)
        contents = [read_file(Path(file), "the TLS file") if file else None for file in files]
        self.http()  # gRPC reports a bad file only as a failure to connect.
        return grpc.ssl_channel_credentials(*contents)


def _load_identity(context: ssl.SSLContext, certificate: Path | str, key: Path | str | None) -> None:
    try:
        with as_pinned(certificate) as chain, as_pinned(key or certificate) as own_key:
            context.load_cert_chain(chain, own_key, password="")  # Or OpenSSL would prompt for one.
    except OSError as error:
        cause = "they are not a matching, unencrypted PEM pair" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(f"cannot use the certificate {certificate} with the key {key}: {cause}") from None


def _load_authorities(context: ssl.SSLContext, path: Path | str) -> None:
    try:
        with as_pinned(path) as authorities:
            context.load_verify_locations(authorities)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(f"cannot use the certificate authorities in {path}: {cause}") from None
