"""A throwaway certificate authority."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, folder, name="authority"):
        self._folder, self._name = folder, name
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.ca_file = folder / f"{name}.crt"
        signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self._sign(self.ca_file, name, self._key, x509.BasicConstraints(True, None), signs_certificates)

    def issue(self, name, *hosts):
        """The files of a certificate and of its key. By default it is for localhost and 127.0.0.1."""
        key = ec.generate_private_key(ec.SECP256R1())
        cert_file, key_file = (self._folder / f"{self._name}-{name}.{kind}" for kind in ("crt", "key"))
        key_file.write_bytes(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        names = [
            x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host)
            for host in hosts or ("localhost", "127.0.0.1")
        ]
        self._sign(cert_file, name, key, x509.SubjectAlternativeName(names))
        return cert_file, key_file

    def _sign(self, path, subject, key, *extensions):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string(f"CN={self._name}"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(hours=1),
            not_valid_after=now + timedelta(days=1),
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM))
