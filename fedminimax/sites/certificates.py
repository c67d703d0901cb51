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
PEM = serialization.Encoding.PEM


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


def certify(authority: Identity, public_key: str) -> str:
    """A site's certificate, for a key that it has made itself. Raises ValueError for any other text."""
    key = serialization.load_pem_public_key(public_key.encode())
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("not a key of ours")
    return _signed("site", key, authority, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])


def new_key() -> str:
    key, form = ec.generate_private_key(ec.SECP256R1()), serialization.PrivateFormat.PKCS8
    return key.private_bytes(PEM, form, serialization.NoEncryption()).decode()


def public_key_of(key: str) -> str:
    return _loaded(key).public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def are_for_one_key(*certificates: str) -> bool:
    first, second = (x509.load_pem_x509_certificate(each.encode()).public_key() for each in certificates)
    return first == second


def fingerprint(certificate: str) -> str:
    return x509.load_pem_x509_certificate(certificate.encode()).fingerprint(hashes.SHA256()).hex()


def is_whole(identity: Identity) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(identity.certificate.encode())
        return certificate.public_key() == _loaded(identity.key).public_key()
    except (ValueError, TypeError):
        return False


def _issue(name: str, authority: Identity | None, extensions: list[x509.ExtensionType]) -> Identity:
    key = new_key()
    return Identity(_signed(name, _loaded(key).public_key(), authority or Identity("", key), extensions), key)


def _signed(name: str, key: ec.EllipticCurvePublicKey, signer: Identity, extensions: list[x509.ExtensionType]) -> str:
    """A signer that has no certificate yet signs its own."""
    subject, now = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]), datetime.datetime.now(datetime.UTC)
    issuer = x509.load_pem_x509_certificate(signer.certificate.encode()).subject if signer.certificate else subject
    builder = x509.CertificateBuilder(
        issuer, subject, key, x509.random_serial_number(), now - CLOCK_ERROR, now + LIFETIME
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    return builder.sign(_loaded(signer.key), hashes.SHA256()).public_bytes(PEM).decode()


def _loaded(text: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(text.encode(), password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not a key of ours")
    return key
