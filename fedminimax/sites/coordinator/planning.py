"""From the sites' summaries to the plan, and whether a site that comes later fits it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedminimax.data.partition import are_even
from fedminimax.data.schema import Summary
from fedminimax.data.summaries.classes import by_class, other_labels
from fedminimax.data.summaries.differences import kind_mismatch
from fedminimax.data.summaries.entries import shares_in, summary_of
from fedminimax.data.summaries.pooling import Pooling
from fedminimax.data.summaries.shared_summary import AFTER_CENSUS
from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import MOST_ROWS, as_labels, counts_of, partition_of, pooling_of
from fedminimax.sites.summaries import as_message
from fedminimax.sites.terms import Terms
from fedminimax.utils.entries import Entries
from fedminimax.utils.text import quoted, some


def with_plan(
    draft: pb.Agreement, invited: Sequence[str], summaries: Mapping[str, Summary], terms: Terms
) -> tuple[pb.Agreement, list[str]]:
    """Also returns warnings of sites that seem to differ by mistake."""
    if (rows := sum(sum(summary.sizes) for summary in summaries.values())) > MOST_ROWS:
        raise InputError(f"the sites have {rows:,} rows, and the limit is {MOST_ROWS:,}. Have them keep fewer.")
    pooling = pooling_of(draft, terms.data)
    pooled = pooling.added_up(summaries)
    if terms.has_census:
        pooled = replace(pooled, dropped={name: AFTER_CENSUS.get(why, why) for name, why in pooled.dropped.items()})
    pooled = pooling.with_inputs_of_init(pooled)
    counts = np.stack([pooled.counts[name] for name in sorted(summaries)])
    plan = pb.Plan(
        sites=sorted({*invited, *summaries}),
        classes=as_labels(pooled.classes, counts.sum(0)),
        features=[pb.Feature(**column) for column in pooled.columns],
        label=pooling.label,
        labels=pooled.labels,
        image=pooling.image,
        shape=pooled.shape,
        subgroups=pooled.subgroups,
        targets=[pb.Moments(**moments._asdict()) for moments in pooled.target_moments],
    )
    founders = {name: pb.Summary(labels=as_labels(pooled.classes, own)) for name, own in pooled.counts.items()}
    agreement = pb.Agreement(plan=plan, founders=founders, dropped=pooling.withheld | pooled.dropped)
    agreement.MergeFrom(draft)
    if not terms.has_masks:
        agreement.pooled.columns.extend(_summed(column["name"], summaries) for column in pooled.columns)
    train = counts[:, 0]
    if terms.needs_mean_shares and not are_even(train.sum(1)):
        agreement.plan.mean_shares.extend((train / train.sum(1, keepdims=True)).mean(0))
    if terms.data.columns.needs.client_sizes:
        agreement.plan.sizes.extend(partition_of(agreement).sizes.tolist())
    return agreement, pooled.warnings


def _summed(name: str, summaries: Mapping[str, Summary]) -> pb.Column:
    """Return the sum of a column's categories, bins and gaps."""
    told = [each.columns[name] for each in summaries.values() if name in each.columns]
    present, missing = sum(each.present for each in told), sum(each.missing for each in told)
    categories = sum((Counter(each.categories) for each in told), Counter[str]())
    bins = [own._asdict() for each in told for own in each.bins]
    return pb.Column(name=name, present=present, missing=missing, categories=categories, bins=bins)


def with_pooled_plan(
    draft: pb.Agreement, invited: Sequence[str], outlines: Mapping[str, Summary], entries: Entries, terms: Terms
) -> pb.Agreement:
    """From the sum of the summaries. The warnings of sites that differ are then for each site to find."""
    first, pooling = next(iter(outlines.values())), pooling_of(draft, terms.data)
    for name, outline in outlines.items():
        if mismatch := other_labels(name, outline, first.labels if first.is_multilabel else ()):
            raise InputError(mismatch)
    try:
        pooled = summary_of(entries, first, len(outlines), pooling.has_fixed_columns)
        told = as_message(pooled)
    except (ValueError, KeyError, TypeError, OverflowError):
        raise InputError("the sites' summaries add up to none that rows can have. Check their releases.") from None
    pooled = replace(pooled, shape=pooling.common_shape(list(outlines.values())))
    agreement, _ = with_plan(draft, invited, {"the sites": pooled}, terms._replace(needs_mean_shares=False))
    plan, sizes = agreement.plan, np.array([outline.sizes for outline in outlines.values()])
    plan.sites[:], plan.pooled_sites[:] = sorted({*invited, *outlines}), sorted(outlines)
    plan.pooled.CopyFrom(told)
    agreement.ClearField("founders")
    for name, own in zip(outlines, sizes, strict=True):
        agreement.founders[name].labels.extend(as_labels([""], own[:, None]))
    if terms.needs_mean_shares and not are_even(sizes[:, 0]):
        shares = shares_in(entries, pooled)
        if pooled.is_multilabel:  # The shares may need combinations of labels that the counts do not.
            more = sorted({*by_class(shares).labels} - {label.name for label in plan.classes})
            plan.classes.extend(pb.Label(name=name) for name in more)
        train = pooling.counts_in(shares, [label.name for label in plan.classes])[0]
        plan.mean_shares.extend(train / train.sum())
    if plan.sizes:
        plan.sizes[:] = partition_of(agreement).sizes.tolist()
    return agreement


def plan_mismatch(name: str, summary: Summary, plan: pb.Plan, founder: pb.Summary | None, pooling: Pooling) -> str:
    """Say how a site that comes late, or comes back, does not fit. `founder` is what it told at the start."""
    if mismatch := other_labels(name, summary, plan.labels):
        return mismatch
    classes = [label.name for label in plan.classes]
    has_masks = plan.HasField("pooled")
    if not (plan.labels or has_masks) and None in (places := pooling.places_of(summary.labels, classes)):
        label, known = quoted(summary.labels[places.index(None)]), some(map(quoted, classes))
        return f"{name} has the label {label}, and the study began with {known}. Write its labels as these."
    counts = np.array(summary.sizes)[:, None] if has_masks else pooling.counts_in(summary, classes)
    if founder and not np.array_equal(counts_of(founder.labels), counts):
        return f"{name} has other rows than when the study began. Give it the same file as then."
    for feature in plan.features:
        own = summary.columns.get(feature.name)
        if own and (mismatch := kind_mismatch(feature.name, name, own, "the other sites", feature.kind, feature.unit)):
            return mismatch
    return ""
