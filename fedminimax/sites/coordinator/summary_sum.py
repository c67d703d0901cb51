"""Which sites' summaries a masked study rests on, and the plan that their sum gives."""

from collections.abc import Callable, Mapping, Sequence

from fedminimax.data.schema import Summary
from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import partition_of
from fedminimax.sites.coordinator import planning
from fedminimax.sites.coordinator.client_manager import ClientManager
from fedminimax.sites.coordinator.kept_summary import KeptSummary, dead_end
from fedminimax.sites.terms import Terms
from fedminimax.utils.text import some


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
