"""Which sites' summaries a masked study rests on, and the plan that their sum gives."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fedminimax.data.schema import Summary
from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import partition_of
from fedminimax.sites.coordinator import planning
from fedminimax.sites.coordinator.client_manager import ClientManager
from fedminimax.sites.coordinator.kept_summary import KeptSummary, dead_end
from fedminimax.sites.coordinator.secure_sum import Question, SecureSum
from fedminimax.sites.masks.census import shared_in
from fedminimax.sites.terms import Terms
from fedminimax.utils.text import some


def after_census(sums: SecureSum, summary: Question) -> Question:
    """Count the holders of each value, and return the question for what several sites hold.

    Every step has the members of the first, since a value could otherwise lose its other holder.
    """
    name = secrets.token_hex(16)
    opening = {"pool": pb.Pool(step=pb.Pool.KEY, census=name)}
    answers = sums.total(replace(summary, body=lambda _: opening, kind="key", cells=0)).answers
    members = list(answers)
    if len(sealed := answers[members[0]].census_keys) != len(members):
        raise InputError(f"{members[0]} has dealt no key for the summary. Use the same release at every site.")
    keys = dict(zip(members, sealed, strict=True))

    def asking(pool: pb.Pool) -> Question:
        def body(site: str) -> dict[str, pb.Pool]:
            own = pb.Pool(census=name, key=keys[site])
            own.MergeFrom(pool)
            return {"pool": own}

        return replace(summary, sites=members, members=members, body=body)

    presence = sums.total(asking(pb.Pool(step=pb.Pool.HOLDERS))).addend.entries
    return asking(pb.Pool(holders=shared_in(presence)))


def pooled_plan(
    draft: pb.Agreement,
    terms: Terms,
    manager: ClientManager,
    outlines: Mapping[str, Summary],
    before: Sequence[str],
    add_up: Callable[[], KeptSummary],
) -> pb.Agreement:
    """`outlines` are those of the sites that are here, and `before` are the members of a sum that they have opened."""
    absent = [name for name in before if name not in outlines]
    total = _earlier_sum(terms, manager, outlines, before, absent) if absent else None
    if not total:
        total = add_up()
        total.write(manager.federation().folder)

    invited = list(manager.invited())
    agreement = planning.with_pooled_plan(draft, invited, total.outlines, total.entries, terms)
    if revoked := [name for name in total.outlines if name not in invited]:
        _leave_out(agreement, revoked)
        manager.journal.say(
            f"the encoding and the labels' shares still rest on the rows of {some(revoked)} too, whose statistics a "
            "second sum would give away.",
            warning=True,
        )
    if others := [name for name in invited if name not in total.outlines]:
        why = "a second sum would give away" if before else "came too late for the sum"
        manager.journal.say(
            f"the encoding and the labels' shares do not rest on the rows of {some(others)}, whose statistics {why}. "
            "Those rows are trained on all the same.",
            warning=True,
        )
    return agreement


def _earlier_sum(
    terms: Terms, manager: ClientManager, outlines: Mapping[str, Summary], members: Sequence[str], absent: Sequence[str]
) -> KeptSummary | None:
    """Return the sum of these members if it still serves, or None if the absent ones can be waited for."""
    kept, to_restore = KeptSummary.read(manager.federation().folder), list[str]()
    if kept and set(kept.outlines) == set(members) and not (to_restore := kept.what_to_restore(terms, outlines)):
        return kept
    if revoked := [name for name in absent if name not in manager.invited()]:
        raise InputError(dead_end(revoked, to_restore))
    manager.journal.say(f"Waiting for {some(absent)}, since {dead_end(absent, to_restore)}")
    return None


def _leave_out(agreement: pb.Agreement, revoked: Sequence[str]) -> None:
    plan = agreement.plan
    plan.sites[:] = [name for name in plan.sites if name not in revoked]
    for name in revoked:
        del agreement.founders[name]
    if plan.sizes:
        plan.sizes[:] = partition_of(agreement).sizes.tolist()
