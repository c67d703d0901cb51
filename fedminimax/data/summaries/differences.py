"""How one site's summary differs from those of the others."""

from collections.abc import Mapping
from dataclasses import replace

from fedminimax.data.schema import Summary
from fedminimax.data.summaries.columns import KINDS, ColumnSummary
from fedminimax.data.summaries.entries import entries_of, outline_of, summary_of, with_zeros, without
from fedminimax.data.summaries.pooling import OTHERS, Pooling, commonest
from fedminimax.data.tabular.units import MONEY, TIME, can_be_pooled, dimension_of, in_unit
from fedminimax.utils.text import as_typed, quoted

# Of a tally that this site alone has told, no more noise than this is left when its own is taken off the sum.
ROUNDING = 1e-3


def kind_mismatch(column: str, site: str, own: ColumnSummary, usual: str, kind: str, unit: str) -> str:
    """Say how a site's column differs from the kind and the unit that it has at `usual`, if it does."""
    if own.kind not in ("", kind):
        return (
            f"the column {quoted(column)} holds {KINDS[own.kind]} at {site}, and {KINDS[kind]} at {usual}. Write it "
            f"alike, or have the coordinator name {as_typed(column)} in --categorical, --numeric or --drop-columns."
        )
    if own.kind and not can_be_pooled(own.unit, unit):
        how = (
            "with its hours, as in 0:38:31," if dimension_of(unit) == dimension_of(own.unit) == TIME else "in one unit"
        )
        return (
            f"the column {quoted(column)} holds numbers {in_unit(own.unit)} at {site}, and {in_unit(unit)} at {usual}. "
            f"Write it {how} at every site, or have the coordinator give --drop-columns {as_typed(column)}."
        )
    return ""


def kind_mismatches(summaries: Mapping[str, Summary]) -> dict[str, str]:
    """Return, for each site that reads a column as another kind or unit than most do, the first such column."""
    found: dict[str, str] = {}
    for column in dict.fromkeys(column for summary in summaries.values() for column in summary.columns):
        told = {site: each.columns[column] for site, each in summaries.items() if column in each.columns}
        told = {site: own for site, own in told.items() if own.kind}
        # An identifier may be written in any way, since it is left out.
        if told and 2 * sum(x.present for x in told.values() if x.unfit) <= sum(x.present for x in told.values()):
            # Amounts without a currency go with any, so they cannot say which is the usual one.
            priced = {site: own for site, own in told.items() if dimension_of(own.unit) == MONEY}
            usual = commonest({site: (own.kind, own.unit) for site, own in (priced or told).items()})
            for site, own in told.items():
                if mismatch := kind_mismatch(column, site, own, usual, told[usual].kind, told[usual].unit):
                    found.setdefault(site, mismatch)
    return found


def without_own(total: Summary, own: Summary, sites: int, pooling: Pooling) -> Summary:
    """Take a site's summary off the sum over so many sites."""
    absent, has_fixed_columns = ColumnSummary(0, 0), pooling.has_fixed_columns
    columns = {name: with_zeros(own.columns.get(name, absent), own.sizes[0]) for name in total.columns}
    rest = without(entries_of(total), entries_of(replace(own, columns=columns)))
    return summary_of(rest, outline_of(own, has_fixed_columns), sites, has_fixed_columns)


def against_the_others(site: str, own: Summary, others: Summary, pooling: Pooling) -> list[str]:
    """Warn of other units, sentinels or labels, and refuse what a coordinator would without masks.

    Under masks, only the site itself can hold its summary against the sum of the others'.
    """
    if not pooling.has_fixed_columns:  # The others name no feature that is 0 in all their rows.
        named = {
            name: column
            for name, column in others.columns.items()
            if any(column.moments) or any(each.mean or each.deviation for each in column.bins)
        }
        noisy = {name: tally for name, tally in others.tallies.items() if tally.deviation > ROUNDING}
        others = replace(others, columns=named, tallies=noisy)
    return pooling.added_up({site: own, OTHERS: others}).warnings
