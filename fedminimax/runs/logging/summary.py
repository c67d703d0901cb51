"""The sections that follow from a run's report.json. The terminal and the card print the same ones."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedminimax.runs.logging.limits import describe_limits, rates_table, threshold_origin
from fedminimax.runs.logging.rendering import for_terminal, shown, table
from fedminimax.runs.logging.sections import Block, Paragraph, Section, Table
from fedminimax.statistics.absence import TRAINING_ROWS, describe_absent
from fedminimax.utils.text import counted

__all__ = [
    "BASELINES",
    "ESTIMATED",
    "RESULT",
    "SITES",
    "describe_auc_range",
    "describe_bounds",
    "describe_report",
    "figures",
    "report_sections",
    "shown",
    "table",
]

RESULT, BASELINES, SITES = "Result", "Baselines", "Sites"
ESTIMATED = "estimated from the noisy spread of the scores and the positives' share, so only rough"
MOST_ROWS_ON_A_TERMINAL = 20
# The columns of a table of two-sided scores, by their keys in report.json.
SCORE_COLUMNS = {
    "rows": "rows",
    "positives": "positive",
    "auc": "AUC",
    "average_precision": "average precision",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
}
LABEL_COLUMNS = {
    "rows": "known",
    "positives": "positive",
    "auc": "AUC",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "precision": "precision",
}

Json = Mapping[str, Any]


def describe_report(report: Json) -> str:
    """Return the report as the terminal shows it."""
    return for_terminal(report_sections(report, MOST_ROWS_ON_A_TERMINAL))


def report_sections(report: Json, most_rows: int | None = None) -> list[Section]:
    """Return a section for each part of the report. A table of clients or groups is cut after `most_rows`."""
    return [
        Section(RESULT, _result(report)),
        Section(BASELINES, _earlier_model(report)),
        Section(SITES, _clients(report, most_rows)),
        Section("Periods", [_parts_table(report, "period")]),
        Section("Limits on rates", _limits(report)),
        Section("Groups", _groups(report, most_rows)),
    ]


def describe_bounds(bounds: Json) -> str:
    """Say how a private run has capped the numbers behind its figures, which may make a model look better."""
    spans = ", ".join(f"{name} from {low:g} to {high:g}" for name, (low, high) in bounds.items())
    return f"In the noisy figures, each row counts only within these bounds: {spans}."


def describe_auc_range(ends: Sequence[float]) -> str:
    return (
        f"The held-out rows are too few for the privacy noise, which leaves the AUC between "
        f"{ends[0]:.2f} and {ends[1]:.2f} (95%)."
    )


def figures(metrics: Mapping[str, float], scored_by: str = "") -> str:
    """Return the metrics on one line."""
    line = "  ".join(f"{name} {_figure(value)}" for name, value in metrics.items())
    return f"{line}  (by {scored_by})" if scored_by else line


def _figure(value: float) -> str:
    if math.isnan(value):
        return "undefined"
    return str(value) if isinstance(value, int) else f"{value:#.4g}"


def _result(report: Json) -> Iterator[Block]:
    if "labels" in report:
        yield from _several_labels(report)
    elif "test" in report:
        yield from _two_sides(report)
    yield from _own_threshold(report)
    if "figures" in report:
        yield from _own_figures(report["figures"]["test"])
    yield from _likeness(report)
    if lack := describe_absent(report.get("absent_sites", {})):
        yield Paragraph(f"Warning: not every site answered, so {lack}.", "warning")
    if report.get("may_flatter"):
        yield Paragraph(
            "Warning: the model that this run started from may have learnt from some of the test rows, so these "
            "figures may flatter it.",
            "warning",
        )
    if report.get("bounds"):
        yield Paragraph(describe_bounds(report["bounds"]))
    if attack := report.get("attack"):
        yield Paragraph(f"Under attack on all {attack['rows']:,} test rows: accuracy {attack['robust_accuracy']:.3f}.")
    if "test_fid" in (images := report.get("test_images", {})):
        yield Paragraph(f"FID against test images (test_fid): {shown(images['test_fid'])}, by {images['scored_with']}.")
    if final := report.get("final_scores"):
        yield _final_scores(final)
    if "memorised" in report:
        yield Paragraph(
            f"Memorisation: {report['memorised']:.1%} of the generated images are closer to a training image than 99% "
            "of the held-out ones are. The nearest pairs are in private/nearest.png."
        )


def _final_scores(final: Json) -> Paragraph:
    if "missing" in final:
        return Paragraph(f"Warning: {final['missing']}", "warning")
    scores = ", ".join(f"{name} {_figure(value)}" for name, value in final["metrics"].items())
    return Paragraph(f"Final scores: {scores}, by {final['scored_with']}.")


def _own_figures(test: Json) -> Iterator[Block]:
    """Yield the test figures of a task that has metrics of its own in the place of two-sided scores."""
    if test.get("rows") is not None:
        yield Paragraph(f"Test set: {counted(round(test['rows']), 'row')}.")
    yield Table(["figure", "value"], [[name, value] for name, value in test.items() if name != "rows"])


def _likeness(report: Json) -> Iterator[Block]:
    """Yield what a generator's figures are to be held against."""
    if likeness := report.get("likeness"):
        floors = " and ".join(f"{name} {shown(value)}" for name, value in likeness["by_chance"].items())
        generated = counted(likeness["generated"], "generated row")
        yield Paragraph(f"The figures are of {generated}. By chance alone, a perfect generator would have {floors}.")
        furthest = max(likeness["columns"], key=lambda column: column["distance"])
        yield Paragraph(f"The column that differs most is {shown(furthest['name'])}, at {shown(furthest['distance'])}.")
        if any(name.startswith("utility") and value is None for name, value in report["figures"]["test"].items()):
            yield Paragraph("Too few held-out rows show the label's values for a utility, or privacy noise hides them.")
    for name, value in report.get("trees_on_real_rows", {}).items():
        yield Paragraph(f"The same trees, trained on real rows, have {name} {shown(value)}.")


def _two_sides(report: Json) -> Iterator[Block]:
    test = report["test"]
    in_groups = f" in {counted(test['groups'], 'group')}" if test.get("groups") else ""
    if "auc_range" in test:
        yield Paragraph(f"Test set: {counted(test['rows'], 'row')}. {describe_auc_range(test['auc_range'])}")
        if report["threshold"] is not None:
            yield Paragraph(
                f"A row is called from probability {report['threshold']:.3g} ({_threshold_origin(report)})."
            )
        return
    yield Paragraph(
        f"Test set: {counted(test['rows'], 'row')}{in_groups}, {shown(test['positives'])} positive. "
        f"AUC {_auc(test)}, average precision {shown(test['average_precision'])}."
    )
    yield from _why_no_interval(test)
    if "max_fpr" in test:
        recall = shown(test["recall_at_fpr"])
        yield Paragraph(f"Recall where {test['max_fpr']:g} of these negatives are called: {recall}.")
    if report["threshold"] is not None:
        yield Paragraph(f"At probability {report['threshold']:.3g} ({_threshold_origin(report)}): {_rates(test)}.")
    elif "max_fpr" in test:
        yield Paragraph("The validation rows gave no threshold for --max-fpr, so the model scores rows and calls none.")
    if "noise" in test:
        moved = (f"the {name} by {shown(margin)}" for name, margin in test["noise"].items())
        yield Paragraph(f"The privacy noise may have moved {' and '.join(moved)} (95%).")


def _rates(test: Json) -> str:
    return ", ".join(
        f"{name} {shown(test[name.lower()])}" for name in ("sensitivity", "specificity", "precision", "F1")
    )


def _own_threshold(report: Json) -> Iterator[Block]:
    own = report.get("own_threshold")
    if not own:
        return
    origin = f"fitted on {counted(own['fitted_on'], 'row')} here, and drawn towards the study's"
    if "labels" in own:
        yield Paragraph(f"With this site's own calibrations and thresholds ({origin}):")
        yield _figures_table("label", {name: each["test"] for name, each in own["labels"].items()}, LABEL_COLUMNS)
    else:
        threshold = f"{own['threshold']:.3g} on its own calibration"
        yield Paragraph(f"At this site's own threshold, {threshold} ({origin}): {_rates(own['test'])}.")


def _earlier_model(report: Json) -> Iterator[Block]:
    earlier = report.get("earlier_model")
    if not earlier:
        return
    now = report.get("test") or report["figures"]["test"]
    titles = SCORE_COLUMNS | {"precision": "precision", "brier_score": "Brier score"} if "test" in report else {}
    keys = [key for key in titles or earlier if key in earlier and key in now and key not in ("rows", "positives")]
    rows = [
        [
            titles.get(key, key),
            earlier[key],
            now[key],
            None if None in (earlier[key], now[key]) else now[key] - earlier[key],
        ]
        for key in keys
    ]
    yield Paragraph("The model that the run started from, on the same test rows and at its own threshold:")
    yield Table(["figure", "earlier model", "this model", "change"], rows)


def _threshold_origin(report: Json) -> str:
    if report.get("threshold_by") == "limits":
        origin = threshold_origin(report.get("constraint", {}))
        return origin if report["calibrated"] else f"{origin}, uncalibrated"
    if report.get("threshold_by") == "groups":
        return "where the groups are judged" + ("" if report["calibrated"] else ", uncalibrated")
    if report.get("estimated"):
        return ESTIMATED
    return "calibrated and chosen on validation rows" if report["calibrated"] else "uncalibrated"


def _several_labels(report: Json) -> Iterator[Block]:
    test = report["test"]
    by_label = {name: own["test"] for name, own in report["labels"].items()}
    yield Paragraph(f"Test set: {counted(test['rows'], 'row')}. Macro AUC {shown(test['auc'])}.")
    yield _figures_table("label", by_label, LABEL_COLUMNS)
    yield from _why_no_interval(next(iter(by_label.values())))


def _why_no_interval(test: Json) -> Iterator[Block]:
    if "groups" in test and test["groups"] is None:
        yield Paragraph(
            "The pooled AUC has no interval, since counts of scores do not show which rows are of one group."
        )


def _clients(report: Json, most_rows: int | None) -> Iterator[Block]:
    yield from _abridged(_parts_table(report, "client"), most_rows)
    worst = report.get("worst_client")
    if worst is not None:
        metric = "macro AUC" if "labels" in report else "AUC"
        yield Paragraph(f"Worst client: {shown(worst)}, {metric} {_auc(report['clients'][worst])}.")


def _parts_table(report: Json, part: str) -> Table:
    """Return the figures of each `part` of the test rows, which is a client or a period."""
    key = f"{part}s"
    if report.get(key):
        macro = {"auc": "macro AUC", "average_precision": "macro average precision"} if "labels" in report else {}
        return _figures_table(part, report[key], SCORE_COLUMNS | macro)
    by_name = report.get("figures", {}).get(key, {})
    return _figures_table(part, by_name, {metric: metric for own in by_name.values() for metric in own})


def _figures_table(kind: str, by_name: Mapping[str, Json], titles: Mapping[str, str]) -> Table:
    """Return a row for each name, with those of the titled figures that any row has."""
    keys = [key for key in titles if any(key in own for own in by_name.values())]
    rows = [[name, *(_auc(own) if key == "auc" else own.get(key) for key in keys)] for name, own in by_name.items()]
    return Table([kind, *(titles[key] for key in keys)], rows)


def _limits(report: Json) -> Iterator[Block]:
    if limits := report.get("constraint"):
        site, uncounted = report.get("site", ""), report.get("absent_sites", {}).get(TRAINING_ROWS, ())
        yield Paragraph(describe_limits(limits, site, uncounted))
        yield rates_table(limits, site)


def _groups(report: Json, most_rows: int | None) -> Iterator[Block]:
    groups = report.get("groups")
    if not groups:
        return
    # With --max-fpr, and in a run of an earlier release, the model has another threshold than the game.
    if report.get("calibrated") and report.get("threshold_by") != "groups":
        yield Paragraph("The groups' accuracies are at a score of 0, and not at the model's threshold.", "note")
    if any(own["rows"] for own in groups.values()):
        keys = ["rows", "accuracy", "weight"]
        yield Paragraph("Groups on the test set, worst first:")
    else:
        keys = ["accuracy", "weight"]
        yield Paragraph("Groups on the test set, worst first; each is judged in its own mix of classes:")
    if any("noise" in own for own in groups.values()):
        keys.insert(-1, "noise")
        yield Paragraph("The noise is the deviation of that which privacy adds to an accuracy.", "note")
    accuracies = {name: math.inf if own["accuracy"] is None else own["accuracy"] for name, own in groups.items()}
    rows = [[name, *map(groups[name].get, keys)] for name in sorted(groups, key=accuracies.__getitem__)]
    yield from _abridged(Table(["group", *keys], rows), most_rows)


def _abridged(whole: Table, most_rows: int | None) -> Iterator[Block]:
    rows = whole.rows[:most_rows]
    yield Table(whole.header, rows)
    if len(rows) < len(whole.rows):
        yield Paragraph(f"({len(rows)} of {len(whole.rows):,} {whole.header[0]}s; report.json has them all)", "note")


def _auc(own: Json) -> str:
    interval = own.get("auc_interval")
    if "auc_range" in own:
        return "{:.2f} to {:.2f}".format(*own["auc_range"])
    return shown(own.get("auc")) + (f" (95%: {interval[0]:.3f} to {interval[1]:.3f})" if interval else "")
