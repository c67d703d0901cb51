"""A task's report, and other tables, as text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fedminimax.runs.logging.limits import describe_limits, rates_table
from fedminimax.utils.text import counted

MOST_CLIENTS_SHOWN = 20


def describe_report(report: Mapping[str, Any]) -> str:
    if "labels" in report:
        return _describe_labels(report)
    if "memorised" in report:
        return (
            f"Memorisation: {report['memorised']:.1%} of the generated images are closer to a training image than 99% "
            "of the held-out ones are. The nearest pairs are in private/nearest.png."
        )
    parts = [_describe_scores(report)] if "test" in report else []
    if "periods" in report:
        parts.append(table(*periods_table(report)))
    if limits := report.get("constraint"):
        parts += [describe_limits(limits), table(*rates_table(limits))]
    if attack := report.get("attack"):
        parts.append(f"Under attack on all {attack['rows']:,} test rows: accuracy {attack['robust_accuracy']:.3f}.")
    return "\n".join([*parts, _describe_groups(report["groups"])] if "groups" in report else parts)


Table = tuple[list[str], list[list[Any]]]


def periods_table(report: Mapping[str, Any], key: str = "periods") -> Table:
    rates = ("average_precision", "sensitivity", "specificity")
    rows = [[name, own["rows"], own["positives"], _auc(own), *map(own.get, rates)] for name, own in report[key].items()]
    return [key.removesuffix("s"), "rows", "positive", "AUC", *(rate.replace("_", " ") for rate in rates)], rows


def _describe_groups(groups: Mapping[str, Mapping[str, Any]]) -> str:
    accuracies = {name: math.inf if own["accuracy"] is None else own["accuracy"] for name, own in groups.items()}
    worst = sorted(groups, key=accuracies.__getitem__)[:MOST_CLIENTS_SHOWN]
    is_counted = any(own["rows"] for own in groups.values())
    columns = ["rows", "accuracy", "weight"] if is_counted else ["accuracy", "weight"]
    lines = [
        f"Groups on the test set, worst first{'' if is_counted else '; each is judged in its own mix of classes'}:",
        table(["group", *columns], [[name, *map(groups[name].get, columns)] for name in worst]),
    ]
    if len(groups) > len(worst):
        lines.append(f"({len(worst)} of {len(groups):,} groups; report.json has them all)")
    return "\n".join(lines)


def _describe_scores(report: Mapping[str, Any]) -> str:
    test, clients = report["test"], report["clients"]
    lines = [
        f"Test set: {counted(test['rows'], 'row')}{_in_groups(test)}, {shown(test['positives'])} positive. "
        f"AUC {_auc(test)}, average precision {shown(test['average_precision'])}."
    ]
    lines += _why_no_interval(test)
    if "max_fpr" in test:
        lines.append(f"Recall where {test['max_fpr']:g} of these negatives are called: {shown(test['recall_at_fpr'])}.")
    if report["threshold"] is not None:
        origin = "calibrated and chosen on validation rows" if report["calibrated"] else "uncalibrated"
        if report.get("threshold_by") == "limits":
            origin = "where the limits hold" + ("" if report["calibrated"] else ", uncalibrated")
        rates = ", ".join(
            f"{name} {shown(test[name.lower()])}" for name in ("sensitivity", "specificity", "precision", "F1")
        )
        lines.append(f"At probability {report['threshold']:.3g} ({origin}): {rates}.")
    if clients:
        rows = [
            [name, own["rows"], own["positives"], _auc(own), own["average_precision"]]
            for name, own in list(clients.items())[:MOST_CLIENTS_SHOWN]
        ]
        lines.append(table(["client", "rows", "positive", "AUC", "average precision"], rows))
        if len(clients) > len(rows):
            lines.append(f"({len(rows)} of {len(clients):,} clients; report.json has them all)")
    if (worst := report["worst_client"]) is not None:
        lines.append(f"Worst client: {shown(worst)}, AUC {_auc(clients[worst])}.")
    return "\n".join(lines)


def _describe_labels(report: Mapping[str, Any]) -> str:
    test, rates = report["test"], ("sensitivity", "specificity", "precision")
    rows = [
        [name, own["test"]["rows"], own["test"]["positives"], _auc(own["test"]), *map(own["test"].get, rates)]
        for name, own in report["labels"].items()
    ]
    lines = [
        f"Test set: {test['rows']:,} rows. Macro AUC {shown(test['auc'])}.",
        table(["label", "known", "positive", "AUC", *rates], rows),
        *_why_no_interval(next(iter(report["labels"].values()))["test"]),
    ]
    if (worst := report["worst_client"]) is not None:
        lines.append(f"Worst client: {shown(worst)}, macro AUC {shown(report['clients'][worst]['auc'])}.")
    return "\n".join(lines)


def _in_groups(test: Mapping[str, Any]) -> str:
    return f" in {counted(test['groups'], 'group')}" if test.get("groups") else ""


def _why_no_interval(test: Mapping[str, Any]) -> list[str]:
    if "groups" not in test or test["groups"] is not None:
        return []
    return ["The pooled AUC has no interval, since counts of scores do not show which rows are of one group."]


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [list(header), *([shown(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def shown(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "undefined"
    if isinstance(value, str):
        return value if value.isprintable() else repr(value)  # A name from a file must not steer the terminal.
    return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def figures(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {_figure(value)}" for name, value in metrics.items())


def _figure(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:{'d' if isinstance(value, int) else '#.4g'}}"


def _auc(figures: Mapping[str, Any]) -> str:
    interval = figures["auc_interval"]
    return shown(figures["auc"]) + (f" (95%: {interval[0]:.3f} to {interval[1]:.3f})" if interval else "")
