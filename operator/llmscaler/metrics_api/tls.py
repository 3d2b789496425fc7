"""Both halves of the trust between the API server and us."""

import json
import ssl
import tempfile
from datetime import UTC, datetime
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from llmscaler.api.base import Json


def key_from(seed: bytes) -> ec.EllipticCurvePrivateKey:
    """P-256, which an API server in FIPS mode accepts too."""
    # One bit less keeps it below the curve's order.
    return ec.derive_private_key(1 + (int.from_bytes(seed) >> 1), ec.SECP256R1())


def certificate(key: ec.EllipticCurvePrivateKey, host: str) -> bytes:
    """Self-signed, and the same from every replica: nothing in it is random or read off a clock."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "llmscaler")])
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(1)
        .not_valid_before(datetime(2020, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(2120, 1, 1, tzinfo=UTC))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .sign(key, hashes.SHA256(), ecdsa_deterministic=True)
        .public_bytes(serialization.Encoding.PEM)
    )


class FrontProxy:
    """Admits the API server's front proxy alone, which has authorised the user by then."""

    def __init__(self, key: ec.EllipticCurvePrivateKey, certificate_pem: bytes) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.verify_mode = ssl.CERT_REQUIRED
        self._allowed_names: list[str] = []
        private_pem = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(certificate_pem + private_pem)
            self.context.load_cert_chain(file.name)

    def trust(self, authentication: Json) -> None:
        """Takes the data of the ConfigMap in which the API server names its front proxy."""
        self._allowed_names = json.loads(authentication.get("requestheader-allowed-names", "[]"))
        self.context.load_verify_locations(cadata=authentication["requestheader-client-ca-file"])

    def admits(self, peer_certificate: dict[str, Any]) -> bool:
        subject = dict(part for parts in peer_certificate["subject"] for part in parts)
        return not self._allowed_names or subject.get("commonName") in self._allowed_names
