"""From the sums of a validation to what `evaluate` would have written of the pooled rows."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedminimax.config.specs import Spec
from fedminimax.inference import evaluating
from fedminimax.inference.drift import drift_of
from fedminimax.inference.evaluation_report import NOT_LEARNT, TRAINING, false_alerts_beyond
from fedminimax.inference.identity import model_digest
from fedminimax.inference.measures import LARGEST_ERROR, Asked, Record
from fedminimax.metrics.predictions import ALL
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.validation.sheet import PROFILE, ROWS, WHOLE, Sheet
from fedminimax.statistics.statistic import Values
from fedminimax.statistics.sums import Sums
from fedminimax.utils.text import counted, quoted, some

# Stands in the place of a column for the sites that tell their own figures.
SITE = "(site)"


@dataclass(frozen=True, kw_only=True)
class ReportSpec(Spec):
    secure_aggregation: bool
    group_column: str
    dp: str
    epsilon: float
    privacy_seed: str


class Heard(NamedTuple):
    total: Sums
    # The sites that have answered, with their rows. Those of a site that has left before a restart are not known.
    sites: Mapping[str, int | None]
    # The sums of those that tell their own.
    own: Mapping[str, Sums]
    rows: int


def evaluation_of(
    model: SavedModel,
    spec: ReportSpec,
    agreement: pb.Agreement,
    sheet: Sheet,
    heard: Heard,
    asked: Asked,
    invited: Collection[str],
) -> dict[str, Any]:
    """Return the content of evaluation.json."""

    def records(by: str, subgroup: str, values: Values, rows: int | None) -> list[Record]:
        rows = round(values[ROWS].rows) if ROWS in values else rows
        found = sheet.measure.records(values, asked) if rows != 0 else []
        return [
            _finished({"by": by, "subgroup": subgroup, "label": "", "rows": rows} | each, rows, spec) for each in found
        ]

    whole = sheet.values(heard.total, WHOLE)
    figures = records(ALL, ALL, whole, heard.rows)
    warnings = [*filter(None, [model.warning]), *agreement.warnings]
    for place, slicing in enumerate(agreement.validate.slicings):
        by_name = {name: sheet.values(heard.total, place, part) for part, name in enumerate(slicing.names)}
        for name, values in by_name.items():
            figures += records(slicing.column, name, values, None)
        if ROWS in whole:
            warnings += _of_slicing(
                slicing, {name: round(values[ROWS].rows) for name, values in by_name.items()}, heard.rows
            )
    for site, sums in heard.own.items():
        figures += records(SITE, site, sheet.values(sums, WHOLE), heard.sites[site])
    warnings += _caveats(spec, agreement, heard, invited, figures, sheet.measure.main_figure)
    warnings += false_alerts_beyond(model.settings.get("max_fpr", 0), figures)
    evaluation = {
        "format": evaluating.FORMAT,
        "model": str(model.path),
        "client": None,
        "against": None,
        "model_digest": model_digest(model.path),
        "data": counted(len(heard.sites), "site"),
        "sites": dict(heard.sites),
        "absent_sites": sorted(set(invited) - heard.sites.keys()),
        "has_masks": spec.secure_aggregation,
        "epsilon": spec.epsilon or None,
        "rows": "all",
        "group_column": None,
        **asked._asdict(),
        "main_figure": sheet.measure.main_figure,
        "own_metrics": [],
        "figures": figures,
        "calibration": sheet.measure.calibration(whole),
        "importance": {},
        "warnings": warnings,
    }
    if sheet.profile:
        evaluation["drift"] = drift_of(model, sheet.profile, sheet.values(heard.total, PROFILE)[PROFILE])
    return evaluation


def _finished(record: Record, rows: int | None, spec: ReportSpec) -> Record:
    """Counts do not show which rows are of one group, and an interval over the rows would be too narrow."""
    if spec.group_column:
        record |= {name: None for name in record if name.endswith(("_low", "_high"))}
    if spec.dp != "none" and rows and "positives" in record:
        record["rows"] = rows  # Noisy counts miss the number of rows, which is public.
    record["groups"] = None if spec.group_column else record["rows"]
    return {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in record.items()}


def _of_slicing(slicing: pb.Slicing, sizes: Mapping[str, int], rows: int) -> Iterator[str]:
    if slicing.column == TRAINING:
        learnt = sum(count for name, count in sizes.items() if name != NOT_LEARNT)
        advice = f" Go by the figures of those that are {NOT_LEARNT}." if sizes.get(NOT_LEARNT) else ""
        yield f"the model was, or may have been, trained on {learnt:,} of the {rows:,} rows, which flatter it.{advice}"
    if left_out := rows - sum(sizes.values()):
        yield (
            f"the figures by {quoted(slicing.column)} leave out {counted(left_out, 'row')}, whose slices are too small "
            "at a site, or under masks one site's alone, as where it lacks the column."
        )


def _caveats(
    spec: ReportSpec, agreement: pb.Agreement, heard: Heard, invited: Collection[str], figures: list[Record], main: str
) -> Iterator[str]:
    if absent := sorted(set(invited) - heard.sites.keys()):
        yield f"the figures lack the rows of {some(absent)}, which did not answer."
    lineage, is_sliced = agreement.study.start.lineage, any(each["by"] == TRAINING for each in figures)
    trainers = sorted({site for each in lineage for site in each.sites} & heard.sites.keys())
    if trainers and not is_sliced:
        how = "ε does not allow for counting them" if spec.dp != "none" else "no two sites report any"
        yield f"{some(trainers)} trained the model. Rows that it has learnt from would flatter it, and {how}."
    if not lineage:
        yield "the model is not from a study, so it is not known whether it has learnt from any of these rows."
    if spec.group_column:
        yield (
            f"there are no intervals, since sums do not show which rows share a {quoted(spec.group_column)}. Each "
            "site's own figures have them."
        )
    if spec.dp != "none":
        if hidden := [each["subgroup"] for each in figures if each.get(main, 0) is None]:
            yield f"the privacy noise hides the figures of {some(dict.fromkeys(hidden))}, which need more rows."
        if main == "rms_error":
            yield f"under the noise, an error counts up to {LARGEST_ERROR} deviations of the training targets."
        if spec.privacy_seed:
            yield "the figures are not private, since whoever knows --privacy-seed can take the noise off."
