"""A site's part in secure aggregation, and all that it refuses there."""

import hashlib
import json
import math
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from Cryptodome.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA512
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedminimax.config import migrations
from fedminimax.errors import InputError
from fedminimax.sites import masks
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.masks import sparse
from fedminimax.sites.masks.ring import MOST_TABLE_BYTES, NUMBER_BYTES, Addend, Packed
from fedminimax.sites.site.consent import Insistence, RefusalError
from fedminimax.sites.wire import MalformedError, Message
from fedminimax.utils.files import make_durable, writing_to
from fedminimax.utils.text import counted, shown, some

FILE = "masks.jsonl"
MOST_EXPONENT = 120
# Each key seals one message.
NONCE = bytes(12)


class BreachError(RefusalError):
    """What the coordinator asks for could lay a site's answer open, so the site leaves."""


class StaleError(RefusalError):
    """The attempt began before this connection did. The coordinator makes a new one."""


class PairKeys(NamedTuple):
    mask: bytes
    sending: bytes
    receiving: bytes


class Masker:
    def __init__(self, site: str, key: X25519PrivateKey, folder: Path, insists: Insistence) -> None:
        self._site, self._key, self._path, self._insists = site, key, folder / FILE, insists
        self.public_key = key.public_key().public_bytes_raw()
        # Both are kept on disk: each site's key as it was first seen, and the members of each question.
        self._keys: dict[str, bytes] = {}
        self._opened: dict[str, tuple[str, ...]] = {}
        self._sets: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._secrets: dict[str, bytes] = {}
        self._roster: dict[str, pb.Member] = {}
        self._roster_digest, self._salt, self._attempt, self._shown = b"", b"", 0, ""
        self._read()

    def hello(self) -> pb.Hello:
        """For a new connection."""
        self._salt, self._attempt = secrets.token_bytes(masks.SEED_BYTES), 0
        pooled_with, shares = self._opened.get(masks.SUMMARY, ()), self._insists.share_figures
        return pb.Hello(key=self.public_key, salt=self._salt, shares_figures=shares, pooled_with=pooled_with)

    def meet(self, roster: Sequence[pb.Member], rows: int) -> None:
        told = {member.name: member for member in roster}
        own = pb.Member(name=self._site, key=self.public_key, rows=rows, shares_figures=self._insists.share_figures)
        if told.get(self._site) != own:
            raise BreachError("the coordinator's roster misstates this site's key, rows or consent. Do not go on.")
        distinct = {member.key for member in roster if len(member.key) == masks.KEY_BYTES and member.rows}
        if not len(distinct) == len(told) == len(roster):
            raise MalformedError("an impossible roster")
        keys = self._keys | {name: member.key for name, member in told.items()}
        mark, wanted = masks.fingerprint(keys), self._insists.roster
        if wanted and mark != wanted:
            raise BreachError(f"the roster is {mark}, and not the --roster that the site was given. Ask the others.")
        if not wanted and (changed := [shown(name) for name, key in self._keys.items() if keys[name] != key]):
            raise BreachError(
                f"the coordinator gives {some(changed)} another key than before. If that site confirms the roster "
                f"{mark} by another way, give it to join as --roster."
            )
        if keys != self._keys:
            self._keep({"keys": {name: key.hex() for name, key in keys.items() if self._keys.get(name) != key}})
            self._secrets.clear()
        if mark != self._shown:
            print(f"{'roster':<8} {mark}, of {counted(len(keys), 'site')}. Compare it with theirs.", flush=True)
        self._roster, self._roster_digest, self._shown = told, masks.roster_digest(roster), mark

    def share_in(self, instruction: Message[pb.Instruction], fewest: int = 0, weighs_alike: bool = False) -> float:
        """The site's part of the sum's weight, if it may take part."""
        sum = instruction.message.sum
        if not instruction.message.HasField("sum"):
            raise BreachError("the study has masks, and the coordinator asks for an answer without. Do not go on.")
        place = self._place_in(sum)
        if sum.salts[place] != self._salt or sum.attempt <= self._attempt or sum.roster != self._roster_digest:
            raise StaleError("the attempt is older than the site's connection")
        self._attempt = sum.attempt
        if (sum.question, sum.request) != masks.request_of(instruction.message, instruction.tensors):
            raise BreachError("the coordinator gives this site another request than the others. Do not go on.")
        if len(sum.members) < fewest:
            raise BreachError(f"the noise is shared by {fewest} sites, and the sum has only {len(sum.members)}.")
        sizes = [member.rows for member in self._roster.values()]
        widest = 1 if weighs_alike else 2 * max(sizes) / min(sizes)
        if not 0 < max(sum.weights) <= widest * min(sum.weights):
            raise BreachError("the sum weighs the sites less evenly than their sizes do, so it would show one of them.")
        return sum.weights[place] / math.fsum(sum.weights)

    def may_share_figures(self, sum: pb.Sum) -> bool:
        """Not if they would lay those of the others open, as the sum less all that is shared."""
        others = [name for name in sum.members if name not in self._roster or not self._roster[name].shares_figures]
        return self._insists.share_figures and not 0 < len(others) < masks.FEWEST_SITES

    def masked(self, clear: pb.Answer, addend: Addend, share: float, sum: pb.Sum) -> Message[pb.Answer]:
        is_sized = sum.cells % sparse.PARTS == 0 and addend.sizes(sum)[1] * NUMBER_BYTES <= MOST_TABLE_BYTES
        are_units = len(sum.exponents) == len(addend.floats) and all(abs(e) <= MOST_EXPONENT for e in sum.exponents)
        if not (is_sized and are_units and (sum.cells or not addend.entries)):
            raise MalformedError("a sum that does not fit the answer")
        pairs, seed = self._pairs(sum), secrets.token_bytes(masks.SEED_BYTES)
        signed = [(keys.mask, 1 if self._site < name else -1) for name, keys in pairs.items() if name != self._site]
        packed = Packed.of(addend, share, sum)
        packed.add_masks([(seed, 1), *signed])
        shares = Shamir.split(masks.threshold(len(pairs)), len(pairs), seed, False)
        for (name, keys), (_, part) in zip(pairs.items(), shares, strict=True):
            clear.sealed.append(AESGCM(keys.sending).encrypt(NONCE, seed if name == self._site else part, None))
        return Message(clear, packed.tensors())

    def unmask(self, request: pb.Unmask) -> pb.Seeds:
        sum, members = request.sum, tuple(request.sum.members)
        if not self._keys:
            raise StaleError("the site has lost its folder, and with it the others' keys")
        self._place_in(sum)
        if len(request.sealed) != len(members):
            raise BreachError("the coordinator wants a sum opened that some of its members have not answered.")
        parts = []
        for (name, keys), sealed in zip(self._pairs(sum).items(), request.sealed, strict=True):
            try:
                parts.append(AESGCM(keys.receiving).decrypt(NONCE, sealed, None))
            except InvalidTag:
                raise BreachError(
                    f"{shown(name)} has not sealed its part of {shown(sum.question)} as this site was told of it, so "
                    "the two were given other keys, members or requests. Compare the roster with that site."
                ) from None
        if sum.question not in self._opened:
            self._keep({"question": sum.question, "members": members})
        return pb.Seeds(parts=parts)

    def _place_in(self, sum: pb.Sum) -> int:
        members = tuple(sum.members)
        is_whole = members == tuple(sorted({*members})) and len(members) == len(sum.salts) == len(sum.weights)
        if not (is_whole and self._site in members and self._keys.keys() >= {*members}):
            raise MalformedError("a sum of sites that are not on the roster")
        if len(members) < (fewest := max(masks.FEWEST_SITES, self._insists.fewest_sites)):
            raise BreachError(f"the coordinator asks for a sum of {len(members)} sites, and the site wants {fewest}.")
        if (before := self._opened.get(sum.question, members)) != members:
            raise BreachError(
                f"{shown(sum.question)} has been opened as a sum of {some(map(shown, before))}, and a sum of other "
                "sites would show their difference. It needs the same sites, or a new study."
            )
        return members.index(self._site)

    def _pairs(self, sum: pb.Sum) -> dict[str, PairKeys]:
        context, pairs = hashlib.sha256(sum.SerializeToString()).digest(), {}
        for name in sum.members:
            if name not in self._secrets:
                self._secrets[name] = self._key.exchange(X25519PublicKey.from_public_bytes(self._keys[name]))
            keys = HKDF(SHA512(), 64, context, b"fedminimax masks").derive(self._secrets[name])
            up, down = keys[32:48], keys[48:]
            pairs[name] = PairKeys(keys[:32], up if self._site <= name else down, up if name <= self._site else down)
        return pairs

    def _keep(self, entry: dict[str, Any]) -> None:
        """On disk before anything that rests on it leaves."""
        with writing_to(self._path.parent):
            is_new = not self._path.exists()
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps({"format": migrations.MASKS.number, **entry}), file=file)
            make_durable(self._path)
            if is_new:
                make_durable(self._path.parent)
        self._note(entry)

    def _note(self, entry: Mapping[str, Any]) -> None:
        self._keys |= {name: bytes.fromhex(key) for name, key in entry.get("keys", {}).items()}
        if members := tuple(entry.get("members", ())):
            self._opened[entry["question"]] = self._sets.setdefault(members, members)

    def _read(self) -> None:
        if not self._path.exists():
            return
        *lines, unfinished = self._path.read_bytes().split(b"\n")
        try:
            for line in lines:
                self._note(migrations.MASKS.read(json.loads(line), self._path))
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self._path} is damaged, so it is unknown which sums were opened. Restore it.") from None
        with writing_to(self._path.parent), self._path.open("ab") as file:
            file.truncate(file.tell() - len(unfinished))  # A crash cut it short, so nothing rests on it.
