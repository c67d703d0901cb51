"""Who may take part, and where: the coordinator's folder of keys, and the file that each site gets."""

import ipaddress
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from fedminimax.config import migrations
from fedminimax.errors import InputError, suggestion
from fedminimax.sites import certificates
from fedminimax.sites.certificates import Identity
from fedminimax.utils.files import write_atomically
from fedminimax.utils.outputs import check_replaceable

REGISTER = "coordinator.json"
NAME = re.compile(r"[^\W_]([\w .-]{0,58}[^\W_])?")
MOST_SITES = 1000
MOST_BYTES = 1 << 20
USUAL_PORT = 7433


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def read(cls, value: Any, port: int = USUAL_PORT) -> "Address":
        found = re.fullmatch(r"([A-Za-z0-9][\w.-]*|\[[0-9A-Fa-f:.]+\])(?::(\d{1,5}))?", str(value).strip(), re.ASCII)
        if not found or found[1].isdigit() or int(found[2] or 0) > 65_535:
            raise InputError(f"expected HOST or HOST:PORT, as in 127.0.0.1:{USUAL_PORT}; got {value!r}.")
        return cls(found[1], int(found[2] or port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"


@dataclass(frozen=True)
class Invitation:
    site: str
    address: Address
    authority: str
    identity: Identity
    # Then `identity` serves only to have the site's own key certified, once.
    is_token: bool = True

    @classmethod
    def read(cls, path: Path) -> Self:
        fix = "Give the NAME.invitation file that the coordinator sent."
        fields = _read(path, "invitation", fix)
        try:
            identity = Identity(fields["certificate"], fields["key"])
            certificates.fingerprint(fields["authority"])
            if NAME.fullmatch(fields["site"]) and certificates.is_whole(identity):
                address = Address.read(fields["address"])
                return cls(fields["site"], address, fields["authority"], identity, fields.get("token", False))
        except (KeyError, ValueError, TypeError, AttributeError):
            pass
        raise InputError(f"{path} is damaged. Copy it again, or ask for a new one.")

    def write(self, path: Path) -> None:
        fields = {"site": self.site, "address": str(self.address), "authority": self.authority, "token": self.is_token}
        _write(path, "invitation", fields | self.identity._asdict())


@dataclass
class Federation:
    """The register in the coordinator's folder. A site is known by its certificate, whatever name it may claim."""

    folder: Path
    address: Address
    authority: Identity
    coordinator: Identity
    # The fingerprint of each site's invitation, unless that was revoked.
    sites: dict[str, str]
    # Those that are tokens.
    tokens: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / REGISTER
        fields = _read(path, "federation", "Run `fedminimax invite NAME…` first, or name its folder with --federation.")
        try:
            authority, coordinator = (Identity(*fields[name]) for name in ("authority", "coordinator"))
            address = Address.read(fields["address"])
            return cls(folder, address, authority, coordinator, {**fields["sites"]}, [*fields.get("tokens", ())])
        except (KeyError, ValueError, TypeError):
            raise InputError(f"{path} is damaged. Restore it, or invite all sites anew in another folder.") from None

    @classmethod
    def read_or_found(cls, folder: Path) -> Self:
        if (folder / REGISTER).exists():
            return cls.read(folder)
        authority = certificates.new_authority()
        return cls(folder, Address("127.0.0.1", USUAL_PORT), authority, certificates.for_coordinator(authority), {})

    def invite(self, names: Sequence[str]) -> list[Path]:
        # Names that differ in case would share a file on some systems.
        taken = [name.casefold() for name in (*self.sites, *names)]
        for name in names:
            if not NAME.fullmatch(name):
                raise InputError(f"{name!r} cannot name a site. Use up to 60 letters and digits, with . _ - between.")
            if taken.count(name.casefold()) > 1:
                raise InputError(f"{name} is invited already. To replace its invitation, first give --revoke {name}.")
        if len(taken) > MOST_SITES:
            raise InputError(f"a federation has at most {MOST_SITES:,} sites. Invite fewer.")
        for name in names:
            check_replaceable(self._file_of(name), "invite", self._has_issued, "--federation")
        self._save()  # The authority first, by which an invitation is known if this is cut short.
        for name in names:
            identity = certificates.for_site(self.authority)
            Invitation(name, self.address, self.authority.certificate, identity).write(self._file_of(name))
            self.sites[name] = certificates.fingerprint(identity.certificate)
            self.tokens.append(self.sites[name])
        self._save()
        return list(map(self._file_of, names))

    def revoke(self, names: Sequence[str]) -> None:
        if unknown := [name for name in names if name not in self.sites]:
            name, listed = unknown[0], ", ".join(self.sites) or "none"
            raise InputError(f"{name!r} has no invitation.{suggestion(name, self.sites)} Invited: {listed}.")
        self.sites = {name: mark for name, mark in self.sites.items() if name not in names}
        self._save()
        for path in filter(self._has_issued, map(self._file_of, names)):
            path.unlink()

    def enrol(self, token: str, public_key: str) -> str:
        """The certificate for a site's own key, or nothing if this is no token, or has served another key."""
        if token not in self.tokens or token not in self.sites.values():
            return ""
        certificate, path = certificates.certify(self.authority, public_key), self._certificate_of(token)
        if path.exists():  # The site may have missed the answer.
            return path.read_text() if certificates.are_for_one_key(path.read_text(), certificate) else ""
        path.parent.mkdir(mode=0o700, exist_ok=True)
        write_atomically(path, certificate.encode(), private=True)
        return certificate

    def site_with(self, fingerprint: str) -> str:
        """Who connects with this certificate, if anyone may."""
        for name, invitation in self.sites.items():
            if invitation not in self.tokens:
                if invitation == fingerprint:
                    return name
            elif (path := self._certificate_of(invitation)).exists() and _fingerprint_in(path) == fingerprint:
                return name
        return ""

    def _certificate_of(self, token: str) -> Path:
        """Apart from the register, which `invite` may be writing at the same time."""
        return self.folder / "enrolled" / f"{token}.pem"

    def _has_issued(self, path: Path) -> bool:
        with suppress(InputError):
            return Invitation.read(path).authority == self.authority.certificate
        return False

    def _file_of(self, name: str) -> Path:
        return self.folder / f"{name}.invitation"

    def _save(self) -> None:
        fields = {"address": str(self.address), "authority": self.authority, "coordinator": self.coordinator}
        _write(self.folder / REGISTER, "federation", fields | {"sites": self.sites, "tokens": self.tokens})


@cache
def _fingerprint_in(path: Path) -> str:
    return certificates.fingerprint(path.read_text())


def _write(path: Path, kind: str, fields: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        content = json.dumps({"fedminimax": kind, "format": migrations.INVITATION.number, **fields}, indent=2) + "\n"
        write_atomically(path, content.encode(), private=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another --federation.") from None


def _read(path: Path, kind: str, fix: str) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(MOST_BYTES))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. {fix}") from None
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.get("fedminimax") != kind:
        raise InputError(f"{path} is no {kind} file. {fix}")
    return migrations.INVITATION.read(fields, path)
