"""A site's own keys. They are made here, never leave, and serve all studies of one federation."""

import json
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedminimax.config import migrations
from fedminimax.errors import InputError
from fedminimax.sites import certificates
from fedminimax.sites.certificates import Identity
from fedminimax.sites.invitations import Invitation
from fedminimax.utils.files import write_atomically


def keep_state(path: Path, content: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, json.dumps({"format": migrations.SITE_STATE.number, **content}).encode(), private=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another --state-dir.") from None


def read_state(path: Path) -> dict[str, Any]:
    try:
        return migrations.SITE_STATE.read(json.loads(path.read_bytes()), path)
    except (OSError, ValueError, TypeError):
        raise InputError(f"{path} is damaged or cannot be read. Restore it.") from None


class SiteKeys:
    def __init__(self, invitation: Invitation, state_dir: Path) -> None:
        self._invitation = invitation
        self._path = state_dir / "keys" / f"{certificates.fingerprint(invitation.identity.certificate)[:32]}.json"
        if not self._path.exists():
            exchange = X25519PrivateKey.generate().private_bytes_raw().hex()
            keep_state(self._path, {"site": invitation.site, "exchange": exchange, "key": certificates.new_key()})
        self._stored = read_state(self._path)
        self.exchange = X25519PrivateKey.from_private_bytes(bytes.fromhex(self._stored["exchange"]))

    @property
    def public_key(self) -> str:
        return certificates.public_key_of(self._stored["key"])

    @property
    def identity(self) -> Identity | None:
        """With which the site connects. It has none until the coordinator has certified its key."""
        if not self._invitation.is_token:
            return self._invitation.identity
        return Identity(self._stored["certificate"], self._stored["key"]) if "certificate" in self._stored else None

    def certified(self, certificate: str) -> Identity:
        if not certificates.is_whole(identity := Identity(certificate, self._stored["key"])):
            raise InputError("the coordinator has certified another key than this site's. Do not go on.")
        self._stored["certificate"] = certificate
        keep_state(self._path, self._stored)
        return identity
