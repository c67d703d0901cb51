"""A federation's own certificate authority. Nothing else is trusted, by the coordinator or by a site."""

import datetime
import secrets
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# What a site expects in the coordinator's certificate, at whatever address it finds it.
COORDINATOR = "coordinator.fedminimax.invalid"
LIFETIME = datetime.timedelta(days=3650)
CLOCK_ERROR = datetime.timedelta(days=1)


class Identity(NamedTuple):
    """In PEM."""

    certificate: str
    key: str


def new_authority() -> Identity:
    # With a name of its own, another federation's coordinator is reported as unknown, and not as a bad signature.
    return _issue(f"fedminimax {secrets.token_hex(8)}", None, [x509.BasicConstraints(ca=True, path_length=0)])


def for_coordinator(authority: Identity) -> Identity:
    name = x509.SubjectAlternativeName([x509.DNSName(COORDINATOR)])
    return _issue("coordinator", authority, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), name])


def for_site(authority: Identity) -> Identity:
    """Good for a client only, so that no site can pose as the coordinator."""
    return _issue("site", authority, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])


def fingerprint(certificate: str) -> str:
    return x509.load_pem_x509_certificate(certificate.encode()).fingerprint(hashes.SHA256()).hex()


def is_whole(identity: Identity) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(identity.certificate.encode())
        return certificate.public_key() == _key_of(identity).public_key()
    except (ValueError, TypeError):
        return False


def _issue(name: str, authority: Identity | None, extensions: list[x509.ExtensionType]) -> Identity:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer = x509.load_pem_x509_certificate(authority.certificate.encode()).subject if authority else subject
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - CLOCK_ERROR, now + LIFETIME
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    certificate = builder.sign(_key_of(authority) if authority else key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Identity(certificate.public_bytes(pem).decode(), secret.decode())


def _key_of(identity: Identity) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(identity.key.encode(), password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not a key of ours")
    return key
