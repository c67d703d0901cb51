"""The coordinator's part in secure aggregation. `sites/masks/` describes the protocol."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from fedminimax.errors import InputError
from fedminimax.sites import masks
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator.client_proxy import ClientProxy, instruction
from fedminimax.sites.coordinator.dispatcher import Dispatcher, Poll
from fedminimax.sites.coordinator.sum_store import SumStore
from fedminimax.sites.masks import shamir, sparse
from fedminimax.sites.masks.ring import MOST_TABLE_BYTES, MOST_UNITS, NUMBER_BYTES, Addend, Packed, exponent_for
from fedminimax.sites.wire import MalformedError, Message, check_like, room_for
from fedminimax.utils.text import shown

# A tensor takes its scale from the sum before. If it has grown too much for that, the same sites are asked again.
FIRST_BOUND, SMALLEST_BOUND, LARGEST_BOUND = 1.0, 2.0**-90, 2.0**140
FASTEST_SHRINKING, FASTEST_GROWTH = 2, 16


@dataclass(frozen=True)
class Question:
    """What the sites are to add up. For a vector of counts, `like` is `Addend(numbers=[0] * length)`."""

    title: str
    round: int
    # Who may be asked.
    sites: Sequence[str]
    tensors: Mapping[str, Tensor]
    # The instruction for a site, but for the sum and the roster.
    body: Callable[[str], Mapping[str, object]]
    like: Addend = field(default_factory=Addend)
    # What the sizes of its answers are remembered under.
    kind: str = ""
    # Of the first try at a table for entries, if there are any.
    cells: int = 0
    fewest: int = masks.FEWEST_SITES
    # If these are given, the sum is of exactly them.
    members: Sequence[str] = ()
    # If the answers depend on the sites' states: the training rows of all the sites, from which each has its weight.
    rows: Mapping[str, int] = field(default_factory=dict)


class Total(NamedTuple):
    addend: Addend
    # What each member said in the clear.
    answers: dict[str, pb.Answer]


class SecureSum:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._manager = dispatcher, dispatcher.manager
        self.store: SumStore | None = None
        # A digest of what the sites have been told of the study.
        self.agreement = ""
        # From earlier sums: the bound on each tensor, and the size of each table.
        self.sizes: dict[str, float] = {}
        self._attempts = count(1)

    def total(self, question: Question) -> Total:
        first = instruction(question.tensors, **question.body(question.sites[0]))
        name, request = masks.request_of(first.message, first.tensors)
        stored, members = self.store and self.store.read(name), question.members
        if stored:
            # The sites open a question once, so the stored sum stands even if a restart has changed the request.
            pending, packed = stored
            members = pending.sum.members
            if (len(packed.words), packed.count) != question.like.sizes(pending.sum):  # An earlier release stored it.
                stored = None
        asked = pb.Sum(question=name, request=request, agreement=self.agreement, round=question.round)
        usual = dict(self.sizes)
        while True:
            pending, packed = stored or self._collect(question, asked, members)
            if self.store and not stored:
                self.store.write(question.round, pending, packed)
            packed.add_masks((seed, -1) for seed in self._seeds(question.title, pending))
            if addend := self._opened(question, packed, pending.sum):
                self._forget_outliers(question, usual)
                return Total(addend, dict(zip(pending.sum.members, pending.answers, strict=True)))
            stored, members = None, pending.sum.members

    def _forget_outliers(self, question: Question, usual: Mapping[str, float]) -> None:
        """At the scale of a round that ran away, later updates would round to zero. An overflow only costs a try."""
        for key in self.sizes.keys() & {f"{question.kind}: {name}" for name in question.like.floats}:
            self.sizes[key] = min(self.sizes[key], FASTEST_GROWTH * usual.get(key, FIRST_BOUND))

    def _collect(self, question: Question, asked: pb.Sum, fixed: Sequence[str]) -> tuple[pb.Pending, Packed]:
        """Attempts, until all the members of one have answered."""
        unwilling: dict[str, str] = {}
        while True:
            members, needed = self._members(question, fixed, unwilling)
            roster = self._manager.roster()
            sum = self._attempt(question, asked, members, roster)
            packed = Packed.zero(*question.like.sizes(sum))
            instructions = {name: instruction(question.tensors, sum=sum, **question.body(name)) for name in members}
            for name, proxy in members.items():
                if proxy.roster != sum.roster:
                    instructions[name].message.roster.extend(roster)
            size = room_for(packed.tensors())
            poll = Poll(question.title, instructions, partial(_add, sum, packed), size, is_for_one_connection=True)
            self._dispatcher.gather(poll, needed)
            if len(poll.answers) == len(members):
                return pb.Pending(sum=sum, answers=[poll.answers[name] for name in members]), packed
            present = self._manager.proxies()
            # A site that has connected anew refuses an attempt that began before, and is asked again.
            unwilling |= {name: why for name, why in poll.refusals.items() if present.get(name) is members[name]}
            unwilling |= dict.fromkeys(poll.malformed, "")

    def _members(
        self, question: Question, fixed: Sequence[str], unwilling: Mapping[str, str]
    ) -> tuple[dict[str, ClientProxy], int]:
        """Waits until enough are here. Also returns how many of them are waited for, however slow."""
        manager, found, needed = self._manager, dict[str, ClientProxy](), 0

        def awaited(_: float) -> list[str]:
            nonlocal found, needed
            invited, proxies = manager.invited(), manager.proxies()
            able = [name for name in sorted(fixed or question.sites) if name in invited and name not in unwilling]
            least = len(fixed) or max(question.fewest, min(manager.rules.quorum, len(question.sites)))
            if len(able) < least:
                said = (f"{name} says: {shown(why, 400)}" for name, why in unwilling.items() if why)
                why = next(said, "Some are revoked, or send what is not a sum's part.")
                raise InputError(
                    f"{question.title} needs {least} sites for its sum, and only {len(able)} can come. {why}"
                )
            needed = least if manager.rules.quorum else len(able)
            found = {name: proxies[name] for name in able if name in proxies and proxies[name].member}
            if len(prompt := {name: proxy for name, proxy in found.items() if not proxy.overdue}) >= needed:
                found = prompt
            return [] if len(found) >= needed else [name for name in able if name not in found]

        self._dispatcher.wait_while(question.title, awaited)
        return found, needed

    def _attempt(
        self, question: Question, asked: pb.Sum, members: Mapping[str, ClientProxy], roster: Sequence[pb.Member]
    ) -> pb.Sum:
        kind, sizes = question.kind, self.sizes
        bounds = {name: sizes.get(f"{kind}: {name}", FIRST_BOUND) for name in question.like.floats}
        bounds |= question.like.public_bounds
        sum = pb.Sum(
            roster=masks.roster_digest(roster),
            attempt=next(self._attempts),
            members=members,
            connection_keys=[proxy.greeting.connection_key for proxy in members.values()],
            exponents=map(exponent_for, bounds.values()),
            cells=int(sizes.get(f"{kind}, cells", question.cells)),
            key_numbers=int(sizes.get(f"{kind}, key_numbers", 2)),
        )
        if sparse.size(sum.cells, sum.key_numbers) * NUMBER_BYTES > MOST_TABLE_BYTES:
            raise InputError(f"{question.title} has too many different values to add up. Drop some columns.")
        if question.rows:
            own_rows = {member.name: member.rows for member in roster if member.name in members}
            sum.sizes.extend({**question.rows, **own_rows}.values())
            sum.states.extend(masks.state_in(instruction({}, **question.body(name)).message) for name in members)
        sum.MergeFrom(asked)
        return sum

    def _seeds(self, title: str, pending: pb.Pending) -> list[bytes]:
        members, needed = list(pending.sum.members), masks.threshold(len(pending.sum.members))
        instructions = {
            name: instruction(unmask=pb.Unmask(sum=pending.sum, sealed=[each.sealed[n] for each in pending.answers]))
            for n, name in enumerate(members)
        }
        poll = self._dispatcher.gather(Poll(f"the opening of {title}", instructions, partial(_parts, members)), needed)
        if len(poll.answers) < needed:
            why = poll.why_too_few
            raise InputError(f"it takes {needed} sites to open {title}, and only {len(poll.answers)} can. {why}")
        seeds = {name: parts[members.index(name)] for name, parts in poll.answers.items()}
        if absent := {name: place for place, name in enumerate(members) if name not in seeds}:
            shares = {
                members.index(name) + 1: [parts[place] for place in absent.values()]
                for name, parts in list(poll.answers.items())[:needed]
            }
            seeds |= zip(absent, shamir.combine(shares), strict=True)
        return list(seeds.values())

    def _opened(self, question: Question, packed: Packed, sum: pb.Sum) -> Addend | None:
        """None if it did not fit. The next attempt then has room."""
        tensors, numbers, bounds, table = packed.opened(question.like, sum)
        fits = True
        for (name, bound), exponent in zip(bounds.items(), sum.exponents, strict=True):
            if not -1 < bound < LARGEST_BOUND:
                tensors[name].fill_(math.nan)
            elif bound > 0:
                before = self.sizes.get(key := f"{question.kind}: {name}", FIRST_BOUND)
                self.sizes[key] = max(bound, before / FASTEST_SHRINKING, SMALLEST_BOUND)
                fits &= bound < math.ldexp(MOST_UNITS, exponent)
        try:
            entries = sparse.entries_in(table, sum.cells, sum.key_numbers)
        except sparse.TooSmallError as error:
            self.sizes[f"{question.kind}, {error.args[0]}"] = 2 * getattr(sum, error.args[0])
            return None
        return Addend(tensors, numbers, entries) if fits else None


def _add(sum: pb.Sum, total: Packed, proxy: ClientProxy, answer: Message[pb.Answer]) -> pb.Answer:
    """Each answer is added as it comes, so memory does not grow with the sites."""
    words = torch.empty(len(total.words), dtype=torch.int32, device="meta")
    numbers = torch.empty(NUMBER_BYTES * total.count, dtype=torch.uint8, device="meta")
    check_like(answer.tensors, {"words": words, "numbers": numbers})
    if list(map(len, answer.message.sealed)) != [masks.SEALED_BYTES] * len(sum.members):
        raise MalformedError("no sealed share for each site")
    total.add(Packed.read(answer.tensors))
    proxy.roster = sum.roster
    return answer.message


def _parts(members: Sequence[str], _: ClientProxy, answer: Message[pb.Answer]) -> Sequence[bytes]:
    if list(map(len, parts := answer.message.seeds.parts)) != [masks.SEED_BYTES] * len(members):
        raise MalformedError("no share for each site")
    return parts
