"""What evaluation.json says, as the sections that the terminal and the card print, and as a plot."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedminimax.metrics.predictions import ALL
from fedminimax.runs.logging.rendering import shown
from fedminimax.runs.logging.sections import Block, Cell, Paragraph, Section, Table
from fedminimax.utils.text import counted, quoted, some

MOST_PANELS, PANELS_A_ROW = 20, 4
# Stands in the place of a column for the subgroups by what the model has learnt from.
TRAINING = "(training)"
LEARNT, NOT_LEARNT, IN_DOUBT = "trained on", "not known to be trained on", "perhaps trained on"
# The figures of each table. Its rows are the records that have the first.
TABLES = (
    ("accuracy", "balanced_accuracy", "log_loss"),
    ("auc", "sensitivity_at_specificity", "ppv"),
    ("rms_error", "absolute_error", "r2"),
)
TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "log_loss": "log loss",
    "auc": "AUC",
    "ppv": "PPV",
    "rms_error": "RMS error",
    "absolute_error": "absolute error",
    "r2": "R²",
}
IMPORTANCE = {"auc": "AUC lost", "accuracy": "accuracy lost", "rms_error": "RMS error added"}

Json = Mapping[str, Any]


def evaluation_sections(evaluation: Json, most_columns: int | None = None) -> list[Section]:
    """Return the figures by subgroup, and the `most_columns` that matter most."""
    importance = list(evaluation.get("importance", {}).items())[:most_columns]
    main = _main_figure(evaluation)
    header = ["column", f"{IMPORTANCE.get(main, f'worsening of {main}')} if it is shuffled"]
    return [
        Section("Validation across sites" if "sites" in evaluation else "Subgroups", _subgroups(evaluation)),
        Section("Drift since training", _drift(evaluation.get("drift", {}))),
        Section("Columns that matter", [Table(header, importance)]),
    ]


def _drift(drift: Json) -> Iterator[Block]:
    if not drift:
        return
    found, compared = drift["columns"], drift["checked"] - len(drift["not_compared"])
    if compared:
        drifted = f"{len(found) or 'none'} {'have' if len(found) > 1 else 'has'} clearly drifted since training"
        yield Paragraph(f"Of {counted(compared, 'compared column')}, {drifted}.")
    yield Table(["column", "against the training rows"], list(found.items()))
    yield Table(["column", "and perhaps as in training"], list(drift["without_input"].items()))
    if drift["not_compared"]:
        names = some(map(shown, drift["not_compared"]))
        yield Paragraph(f"The model's run has kept nothing to compare these with: {names}.", "note")
    if drift["dates"]:
        yield Paragraph(f"Dates are not compared: {some(map(shown, drift['dates']))}.", "note")


def false_alerts_beyond(max_fpr: float, records: Sequence[Json]) -> list[str]:
    """Warn of each label that clearly has more false alerts than its run allowed. Learnt rows would hide some."""
    unseen = [each for each in records if (each["by"], each["subgroup"]) == (TRAINING, NOT_LEARNT)]
    judged, warnings = unseen or [each for each in records if each["by"] == ALL], []
    for record in judged:
        highest = record.get("specificity_high") or record.get("specificity")
        if max_fpr and highest is not None and 1 - highest > max_fpr:
            which = f" of {quoted(record['label'])}" * (len(judged) > 1) + f" that are {NOT_LEARNT}" * bool(unseen)
            share = 1 - record["specificity"]
            warnings.append(f"{share:.1%} of the negatives{which} raise an alert, where --max-fpr was {max_fpr:g}.")
    return warnings


def _main_figure(evaluation: Json) -> str:
    return evaluation.get("main_figure", "auc")  # An earlier release judged by nothing else.


def _subgroups(evaluation: Json) -> Iterator[Block]:
    records, own = evaluation["figures"], evaluation.get("own_metrics")
    main = None if own else _main_figure(evaluation)
    opening = f"Rows of {Path(evaluation['data']).name}: {evaluation['rows']}."
    if _have_one_label(records):
        opening += f" {'Positive' if main == 'auc' else 'Label'}: {shown(records[0]['label'])}."
    yield Paragraph(opening)
    for figure, *beside in [own] if own else TABLES:
        yield _table(evaluation, figure, beside)

    overall: Json = next(iter(records), {})
    if _have_one_label(records) and not own and overall.get("specificity") is not None:
        rates = (f"{name} {_with_interval(overall, name)}" for name in ("sensitivity", "specificity"))
        yield Paragraph(f"All the rows at the threshold: {', '.join(rates)}.")
    group = evaluation["group_column"]
    drawn = f"the groups of {shown(group)}" if group else "the rows"
    if evaluation.get("epsilon"):
        yield Paragraph(
            f"The figures have privacy noise, at ε = {evaluation['epsilon']:g}. In brackets: 95% intervals.", "note"
        )
    elif "sites" in evaluation:
        yield Paragraph("The figures follow from sums over the sites. In brackets: 95% intervals.", "note")
    else:
        yield Paragraph(f"In brackets: 95% intervals from {evaluation['resamples']:,} resamples of {drawn}.", "note")
    if main == "accuracy":
        yield Paragraph("Each class stands against the rest. PPV is among the rows where it is the likeliest.", "note")
    elif _any_has(records, "ppv") and evaluation.get("client"):
        yield Paragraph("PPV is at this model's own threshold, or at a score of 0 if it has none.", "note")
    elif _any_has(records, "ppv") and evaluation.get("own_threshold"):
        yield Paragraph("PPV is at this site's own threshold.", "note")
    elif _any_has(records, "ppv"):
        yield Paragraph("PPV is at the run's threshold.", "note")
    elif main == "auc" and not evaluation.get("epsilon"):
        yield Paragraph("No PPV: the run had too few validation rows to choose a threshold.", "note")
    if evaluation["against"]:
        other = Path(evaluation["against"]).parent
        yield Paragraph(f"The difference is this run's figure minus that of {other}, paired.", "note")


def _table(evaluation: Json, figure: str, beside: Sequence[str]) -> Table:
    records = [record for record in evaluation["figures"] if figure in record]
    wanted = {"label": not _have_one_label(records), "rows": True, "groups": evaluation["group_column"]}
    counts = [key for key in ("label", "rows", "groups", "positives") if wanted.get(key, _any_has(records, key))]
    titles = TITLES | {
        "sensitivity_at_specificity": f"sensitivity at {100 * evaluation['specificity']:g}% specificity",
        f"other_{figure}": f"other's {TITLES.get(figure, figure)}",
        f"{figure}_difference": "difference",
    }
    keys = (figure, *beside, f"other_{figure}", f"{figure}_difference")
    figures = [key for key in keys if _any_has(records, key)]
    rows: list[list[Cell]] = [
        [
            ALL if record["by"] == ALL else f"{record['by']} = {record['subgroup']}",
            *(record.get(key, "") for key in counts),
            *(_with_interval(record, key) for key in figures),
        ]
        for record in records
    ]
    return Table(["subgroup", *counts, *(titles.get(key, key) for key in figures)], rows)


def _have_one_label(records: Sequence[Json]) -> bool:
    return len({record["label"] for record in records}) == 1


def _any_has(records: Sequence[Json], key: str) -> bool:
    return any(key in record for record in records)


def _with_interval(record: Json, key: str) -> str:
    if key not in record:
        return ""
    low, high = record[f"{key}_low"], record[f"{key}_high"]
    if low is None or key.startswith("other_"):
        return shown(record[key])
    return f"{shown(record[key])} ({shown(low)} to {shown(high)})"


def calibration_picture(curves: Json) -> bytes:
    """Return a PNG with a panel for each label, of what was observed against what was predicted."""
    labels = list(curves)[:MOST_PANELS]
    across, down = min(len(labels), PANELS_A_ROW), math.ceil(len(labels) / PANELS_A_ROW)
    figure = Figure(figsize=(4 * across, 4 * down), layout="constrained")
    for place, label in enumerate(labels, 1):
        _draw_calibration(figure.add_subplot(down, across, place), shown(label)[:36], curves[label])
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=120)
    return png.getvalue()


def _draw_calibration(axes: Axes, label: str, curve: Json) -> None:
    bins, are_shares = curve["bins"], "has_probability" in curve
    predicted = [each["probability" if are_shares else "estimate"] for each in bins]
    observed = [each["positive_share" if are_shares else "observed"] for each in bins]
    ends = [min([*predicted, *observed], default=0), max([*predicted, *observed], default=0)]
    if are_shares:
        ends = [0, min(1, 1.15 * max(0.01, ends[1]))]  # A rare finding would fill only a corner of 0 to 1.
        given = "predicted probability" if curve["has_probability"] else "sigmoid of the score (not calibrated)"
        axes.set(xlim=ends, ylim=ends, xlabel=given, ylabel="observed positive share")
    else:
        axes.set(xlabel="mean estimate", ylabel="observed mean")
        axes.locator_params(nbins=5)
    rows = sum(each["rows"] for each in bins)
    axes.plot(ends, ends, color="0.7", linestyle="--", label="perfect")
    axes.plot(predicted, observed, marker="o", clip_on=False, label=f"{rows:,} rows in {len(bins)} bins")
    axes.set_title(f"positive: {label}" if are_shares else label, parse_math=False)
    axes.legend(loc="upper left")
