"""A site's part in secure aggregation, and all that it refuses there."""

import hashlib
import secrets
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA512
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedminimax.sites import masks
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.masks import shamir, sparse
from fedminimax.sites.masks.ring import MOST_TABLE_BYTES, NUMBER_BYTES, Addend, Packed, exponent_for
from fedminimax.sites.site.consent import Insistence, RefusalError
from fedminimax.sites.site.openings import Opening, Openings
from fedminimax.sites.wire import MalformedError, Message
from fedminimax.utils.text import counted, shown, some

MOST_EXPONENT = 120
# A sum that overflows shows what scale it needs, so one more try is enough. More would show the sites' roundings.
MOST_SCALES = 2
# The two ends calibrate the noise each for itself, so their public scales may differ by this power of two.
SCALE_TOLERANCE = 1
# Each key seals one message.
NONCE = bytes(12)


class BreachError(RefusalError):
    """What the coordinator asks for could lay a site's answer open, so the site leaves."""


class StaleError(RefusalError):
    """The attempt began before this connection did. The coordinator makes a new one."""


class KeyPair:
    """A key for X25519, and the secrets that it shares with others."""

    def __init__(self, key: X25519PrivateKey) -> None:
        self._key, self.public = key, key.public_key().public_bytes_raw()
        self._secrets: dict[bytes, bytes] = {}

    def shared_with(self, other: bytes) -> bytes:
        if other not in self._secrets:
            self._secrets[other] = self._key.exchange(X25519PublicKey.from_public_bytes(other))
        return self._secrets[other]


class Masker:
    def __init__(self, site: str, key: X25519PrivateKey, folder: Path, insists: Insistence) -> None:
        self._site, self._insists, self._openings = site, insists, Openings(folder)
        self._long_term, self._of_connection = KeyPair(key), KeyPair(X25519PrivateKey.generate())
        self.public_key = self._long_term.public
        self._roster: dict[str, pb.Member] = {}
        self._roster_digest, self._attempt, self._shown = b"", 0, ""

    def hello(self) -> pb.Hello:
        """Begin a new connection, and forget the key of the last."""
        self._of_connection, self._attempt = KeyPair(X25519PrivateKey.generate()), 0
        pooled = self._openings.of(masks.SUMMARY)
        return pb.Hello(
            key=self.public_key,
            connection_key=self._of_connection.public,
            shares_figures=self._insists.share_figures,
            pooled_with=pooled[0].members if pooled else (),
        )

    def meet(self, roster: Sequence[pb.Member], rows: int) -> None:
        told, known = {member.name: member for member in roster}, self._openings.keys
        own = pb.Member(name=self._site, key=self.public_key, rows=rows, shares_figures=self._insists.share_figures)
        if told.get(self._site) != own:
            raise BreachError("the coordinator's roster misstates this site's key, rows or consent. Do not go on.")
        distinct = {member.key for member in roster if len(member.key) == masks.KEY_BYTES and member.rows}
        if not len(distinct) == len(told) == len(roster):
            raise MalformedError("an impossible roster")
        keys = known | {name: member.key for name, member in told.items()}
        mark, wanted = masks.fingerprint(keys), self._insists.roster
        if wanted and mark != wanted:
            raise BreachError(f"the roster is {mark}, and not the --roster that the site was given. Ask the others.")
        if not wanted and (changed := [shown(name) for name, key in known.items() if keys[name] != key]):
            raise BreachError(
                f"the coordinator gives {some(changed)} another key than before. If that site confirms the roster "
                f"{mark} by another way, give it to join as --roster."
            )
        if keys != known:
            self._openings.keep_keys(keys)
        if mark != self._shown:
            print(f"{'roster':<8} {mark}, of {counted(len(keys), 'site')}. Compare it with theirs.", flush=True)
        self._roster, self._roster_digest, self._shown = told, masks.roster_digest(roster), mark

    def check(self, instruction: Message[pb.Instruction], agreement: str) -> None:
        """Refuse a sum that the site must not be a part of. `agreement` is a digest of what the site was told."""
        message, sum = instruction.message, instruction.message.sum
        if not message.HasField("sum"):
            raise BreachError("the study has masks, and the coordinator asks for an answer without. Do not go on.")
        is_current = sum.connection_keys[self._place_in(sum)] == self._of_connection.public
        if not (is_current and sum.attempt > self._attempt and sum.roster == self._roster_digest):
            raise StaleError("the attempt is older than the site's connection")
        self._attempt = sum.attempt
        if not self._roster.keys() >= {*sum.members}:
            raise MalformedError("a sum of sites that are not on the roster")
        if sum.weights:
            raise BreachError("the coordinator chooses the sites' weights, which could show one of them. Do not go on.")
        if sum.agreement != agreement:
            raise BreachError("the coordinator gives this site other settings than the others. Do not go on.")
        is_alike = (sum.question, sum.request) == masks.request_of(message, instruction.tensors)
        if not is_alike or (message.HasField("evaluate") and message.evaluate.round != sum.round):
            raise BreachError("the coordinator gives this site another request than the others. Do not go on.")

    def check_round(self, instruction: pb.Instruction, sites: Sequence[str], has_state: bool) -> None:
        """Refuse a sum whose sizes or states are wrong. `sites` are all those of the study."""
        sum = instruction.sum
        if len(sum.states) != len(sum.members) or len(sum.sizes) != len(sites) or not all(sum.sizes):
            raise MalformedError("a sum without its sites' states and sizes")
        if list(map(dict(zip(sites, sum.sizes, strict=True)).get, sum.members)) != self.rows_in(sum):
            raise BreachError("the sum misstates a site's rows, and so its weight. Do not go on.")
        if sum.states[self._place_in(sum)] != masks.state_in(instruction):
            raise BreachError("the coordinator names another state to this site than to the others. Do not go on.")
        if self._insists.fewest_sites < len(sites):
            return
        # Sites that are in every sum have the same name for their states. Before masks named them, all were odd.
        if len({*sum.states}) > 1 and not all(state % 2 for state in sum.states):
            raise BreachError("the sites are to start from unlike states, which could show one of them. Do not go on.")
        if not has_state:
            raise BreachError(
                "the site lacks the state that it is to start from, and a sum in which it alone starts anew could show "
                "it. If its states/ was lost, restore that, or join without --fewest-sites."
            )

    def rows_in(self, sum: pb.Sum) -> list[int]:
        """Return the members' numbers of training rows."""
        return [self._roster[name].rows for name in sum.members]

    def secret_draws(self, purpose: str) -> np.random.Generator:
        """Return a generator that is the same after a reboot, so that asking again cannot average its draws away."""
        seed = HKDF(SHA512(), 32, purpose.encode(), b"fedminimax draws").derive(self._secret_with(self._site))
        return np.random.default_rng(int.from_bytes(seed))

    def deal_census_key(self, census: str, sum: pb.Sum) -> list[bytes]:
        """Return the census's key as sealed for each member, if this site is the first of them."""
        if sum.members[0] != self._site:
            return []
        # Another attempt deals the same key, since a seal may hold only one message.
        context = _census_context(census)
        key = HKDF(SHA512(), masks.SEED_BYTES, context, b"fedminimax census").derive(self._secret_with(self._site))
        seals = (self._seal(context, sender=self._site, receiver=name) for name in sum.members)
        return [seal.encrypt(NONCE, key, None) for seal in seals]

    def census_key(self, pool: pb.Pool, sum: pb.Sum) -> bytes:
        seal = self._seal(_census_context(pool.census), sender=sum.members[0], receiver=self._site)
        try:
            return seal.decrypt(NONCE, pool.key, None)
        except InvalidTag:
            raise BreachError(
                f"the key that hides the site's values from the coordinator is not from {shown(sum.members[0])}. "
                "Do not go on."
            ) from None

    def may_share_figures(self, sum: pb.Sum) -> bool:
        """Not if they would lay those of the others open, as the sum less all that is shared."""
        others = [name for name in sum.members if not self._roster[name].shares_figures]
        return self._insists.share_figures and not 0 < len(others) < masks.FEWEST_SITES

    def masked(self, clear: pb.Answer, addend: Addend, share: float, sum: pb.Sum) -> Message[pb.Answer]:
        _check_fit(addend, sum)
        context, seed = _context(sum), secrets.token_bytes(masks.SEED_BYTES)
        signed = [(seed, 1)]
        for name, connection_key in zip(sum.members, sum.connection_keys, strict=True):
            if name != self._site:
                secret = self._secret_with(name) + self._of_connection.shared_with(connection_key)
                key = HKDF(SHA512(), 32, context, b"fedminimax pair masks").derive(secret)
                signed.append((key, 1 if self._site < name else -1))
        packed = Packed.of(addend, share, sum)
        packed.add_masks(signed)
        parts = shamir.split(seed, masks.threshold(len(sum.members)), len(sum.members))
        for name, part in zip(sum.members, parts, strict=True):
            seal = self._seal(context, sender=self._site, receiver=name)
            clear.sealed.append(seal.encrypt(NONCE, seed if name == self._site else part, None))
        return Message(clear, packed.tensors())

    def unmask(self, request: pb.Unmask) -> pb.Seeds:
        sum = request.sum
        if not self._openings.keys:
            raise StaleError("the site has lost its folder, and with it the others' keys")
        self._place_in(sum)
        if len(request.sealed) != len(sum.members):
            raise BreachError("the coordinator wants a sum opened that some of its members have not answered.")
        context, parts = _context(sum), []
        for name, sealed in zip(sum.members, request.sealed, strict=True):
            try:
                parts.append(self._seal(context, sender=name, receiver=self._site).decrypt(NONCE, sealed, None))
            except InvalidTag:
                raise BreachError(
                    f"{shown(name)} has not sealed its part of {shown(sum.question)} as this site was told of it, so "
                    "the two were given other keys, members or requests. Compare the roster with that site."
                ) from None
        self._openings.keep(sum)
        return pb.Seeds(parts=parts)

    def _place_in(self, sum: pb.Sum) -> int:
        members = tuple(sum.members)
        is_whole = members == tuple(sorted({*members})) and len(members) == len(sum.connection_keys)
        if not (is_whole and self._site in members and self._openings.keys.keys() >= {*members}):
            raise MalformedError("a sum of sites that are not on the roster")
        if len(members) < (fewest := max(masks.FEWEST_SITES, self._insists.fewest_sites)):
            raise BreachError(f"the coordinator asks for a sum of {len(members)} sites, and the site wants {fewest}.")
        self._check_opened_once(sum)
        return members.index(self._site)

    def _check_opened_once(self, sum: pb.Sum) -> None:
        now, earlier, question = Opening.of(sum), self._openings.of(sum.question), shown(sum.question)
        for before in earlier:
            if before.members != now.members:
                raise BreachError(
                    f"{question} has been opened as a sum of {some(map(shown, before.members))}, and a sum of other "
                    "sites would show their difference. It needs the same sites, or a new study."
                )
            if before.request not in ("", now.request):
                raise BreachError(
                    f"{question} has been opened for another model, state or weights, and the difference could show "
                    "one site's part. It needs the same request, or a new study."
                )
        if len({each.exponents for each in (*earlier, now) if each.request}) > MOST_SCALES:
            raise BreachError(f"{question} has been opened at {MOST_SCALES} scales, which is enough. Do not go on.")

    def _secret_with(self, name: str) -> bytes:
        return self._long_term.shared_with(self._openings.keys[name])

    def _seal(self, context: bytes, sender: str, receiver: str) -> AESGCM:
        secret = self._secret_with(receiver if sender == self._site else sender)
        # Stored sums were sealed with these bytes of the derived ones.
        keys = HKDF(SHA512(), 64, context, b"fedminimax masks").derive(secret)
        return AESGCM(keys[32:48] if sender <= receiver else keys[48:])


def _context(sum: pb.Sum) -> bytes:
    return hashlib.sha256(sum.SerializeToString()).digest()


def _census_context(census: str) -> bytes:
    return b"census " + hashlib.sha256(census.encode()).digest()


def _check_fit(addend: Addend, sum: pb.Sum) -> None:
    is_sized = sum.cells % sparse.PARTS == 0 and addend.sizes(sum)[1] * NUMBER_BYTES <= MOST_TABLE_BYTES
    are_units = len(sum.exponents) == len(addend.floats) and all(abs(e) <= MOST_EXPONENT for e in sum.exponents)
    if not (is_sized and are_units and (sum.cells or not addend.entries)):
        raise MalformedError("a sum that does not fit the answer")
    for name, exponent in zip(addend.floats, sum.exponents, strict=True):
        if name in addend.public_bounds and abs(exponent - exponent_for(addend.public_bounds[name])) > SCALE_TOLERANCE:
            raise BreachError("the sum's scale does not follow from --clip and the noise, so ε would not cover it.")
