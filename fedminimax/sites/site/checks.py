"""Under masks, only a site can hold its own summary against those of the others."""

from dataclasses import replace

from fedminimax.data.pooling import added_up
from fedminimax.data.schema import Summary
from fedminimax.data.specs import DataSpec
from fedminimax.data.tabular.purposes import purposes_of
from fedminimax.data.tabular.summaries import ColumnSummary
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import layout_of
from fedminimax.sites.masks.summaries import entries_of, outline_of, summary_of, with_zeros, without
from fedminimax.sites.summaries import unchecked_summary_in

OTHERS = "the rest of the study"
# Of a tally that this site alone has told, no more noise than this is left when its own is taken off the sum.
ROUNDING = 1e-3
NOT_POOLED = (
    "the study's encoding rests on the other sites' rows alone, since their statistics were added up without this "
    "site's. A category that only this site has counts as none of the known ones."
)


def against_the_others(site: str, own: Summary, agreement: pb.Agreement, spec: DataSpec) -> list[str]:
    """Warnings of other units, sentinels or labels. What the coordinator would refuse without masks is refused."""
    plan, survey, is_table = agreement.plan, agreement.survey, agreement.kind == "table"
    others = unchecked_summary_in(plan.pooled, is_noisy=spec.noise is not None)
    if site in plan.pooled_sites:
        absent = ColumnSummary(0, 0)
        columns = {name: with_zeros(own.columns.get(name, absent), own.sizes[0]) for name in others.columns}
        rest = without(entries_of(others), entries_of(replace(own, columns=columns)))
        others = summary_of(rest, outline_of(own, is_table), len(plan.pooled_sites), is_table)
    if not is_table:  # The others have no LIBSVM index that is 0 in all their rows.
        named = {
            name: each
            for name, each in others.columns.items()
            if any(each.moments) or any(x.mean or x.deviation for x in each.bins)
        }
        noisy = {name: tally for name, tally in others.tallies.items() if tally.deviation > ROUNDING}
        others = replace(others, columns=named, tallies=noisy)
    layout = layout_of(survey.layout)
    purposes = purposes_of(spec.columns, list(layout.names), survey.elsewhere) if is_table else None
    warnings = added_up({site: own, OTHERS: others}, agreement.kind, layout, purposes, spec).warnings
    return warnings if site in plan.pooled_sites else [NOT_POOLED, *warnings]
