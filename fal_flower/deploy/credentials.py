"""The TLS certificates and the nodes' keys."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
    load_ssh_public_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fal_flower.support.errors import InputError

VALID_DAYS = 825

_UNUSED = (
    *("content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("encipher_only", "decipher_only"),
)
_MAKE_KEY = "make one with: ssh-keygen -t ecdsa -b 384 -N '' -f key"


class Tls(NamedTuple):
    authority: bytes
    certificate: bytes
    key: bytes


class NodeKey(NamedTuple):
    public: bytes
    private: bytes | None


def make_tls(host: str) -> Tls:
    """Sign a certificate for `host` with a new authority, whose key is then thrown away."""
    authority_key, server_key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    issuer, subject = (
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"fal-flower {role}")])
        for role in ("authority", "SuperLink")
    )

    def sign(
        name: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        now, signs = datetime.now(UTC), key is authority_key
        builder = x509.CertificateBuilder(
            issuer_name=issuer,
            subject_name=name,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),  # for sites whose clocks run behind
            not_valid_after=now + timedelta(days=VALID_DAYS - 1),
        )
        usage = x509.KeyUsage(
            digital_signature=True,
            key_cert_sign=signs,
            crl_sign=signs,
            **dict.fromkeys(_UNUSED, False),
        )
        for critical in (x509.BasicConstraints(signs, 0 if signs else None), usage):
            builder = builder.add_extension(critical, critical=True)
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(authority_key, hashes.SHA384()).public_bytes(Encoding.PEM)

    # The SuperLink's own ServerApp process may reach it over loopback.
    names = map(_subject, dict.fromkeys([host, "localhost", "127.0.0.1"]))
    serving = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return Tls(
        sign(issuer, authority_key),
        sign(subject, server_key, x509.SubjectAlternativeName(names), serving),
        server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def make_node_key() -> NodeKey:
    key = ec.generate_private_key(ec.SECP384R1())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    return NodeKey(openssh(key.public_key()), private)


def read_public_key(path: Path) -> NodeKey:
    try:
        return parse_public_key(path.read_text("utf-8-sig", "replace"), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def parse_public_key(text: str, origin: str) -> NodeKey:
    try:
        key = load_ssh_public_key(text.strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{origin} is not an OpenSSH public key; {_MAKE_KEY}") from None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{origin} is not an ECDSA key, which Flower needs; {_MAKE_KEY}")
    return NodeKey(openssh(key), None)


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = load_ssh_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{path} is not an ECDSA private key with no passphrase; {_MAKE_KEY}")
    return key


def openssh(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def _subject(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
