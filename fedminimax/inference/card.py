"""`card`: one page about a finished model, for a reviewer. It has no script, and loads nothing."""

import base64
import csv
import html
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fedminimax.config.model_files import model_of
from fedminimax.errors import InputError
from fedminimax.inference.identity import check_evaluation
from fedminimax.inference.protection import protection
from fedminimax.runs.logging import summary
from fedminimax.runs.logging.limits import describe_limits, rates_table
from fedminimax.runs.storage.resume import is_private_part, status_of, stored_settings
from fedminimax.runs.storage.saved import read_model_file

OPENING = '<!doctype html>\n<html lang="en"><head><meta name="generator" content="fedminimax card">'
HEAD = """<meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>body{font:15px/1.5 system-ui,sans-serif;max-width:56em;margin:2em auto;padding:0 1em;color:#222}
table{border-collapse:collapse;margin:.6em 0}td,th{padding:.2em 1.2em .2em 0;text-align:left;vertical-align:top}
th{border-bottom:1px solid #888}h2{margin:1.4em 0 .2em}img{max-width:100%}</style>"""
TRAINING = ("task", "loss", "algorithm", "model", "clients", "clients_per_round", "rounds", "seed")
SPLITTING = ("label", "positive", "client_column", "group_column", "time_column", "split_column", "protected")

COSTS = ("round", "seconds", "bytes_up", "bytes_down", "gradients", "primal_lr", "undone_rounds")

Json = Mapping[str, Any]


def page(run: Path, evaluation: Path | None) -> str:
    """`evaluation` is a folder that `evaluate` has written."""
    if status_of(run).get("state") != "finished":
        raise InputError(f"{run} holds no finished run. Give the folder of one.")
    settings, report, facts = stored_settings(run), _json(run / "report.json"), read_model_file(model_of(run))[1]
    if evaluation and not (evaluation / "evaluation.json").exists():
        raise InputError(f"{evaluation} has no evaluation.json. Give the --out of `fedminimax evaluate`.")
    judged = _json(evaluation / "evaluation.json") if evaluation else {}
    if evaluation:
        judged["warnings"] += check_evaluation(judged, evaluation, run)
    rounds = _rows(run / "metrics.csv")
    sections = {
        "Result": _result(report, facts, rounds),
        "Data": _data(settings, facts),
        "Curves": _curves(report.get("curves", {})),
        "Limits on rates": _limits(report.get("constraint", {})),
        "Subgroups": _subgroups(report, judged),
        "Columns that matter": [_table(["column", "AUC lost if it is shuffled"], judged.get("importance", {}).items())],
        "Periods": [_table(*summary.periods_table(report))] if "periods" in report else [],
        "Sites": _sites(run, report),
        "Baselines": [_csv(run / name) for name in ("references.csv", "baselines.csv")],
        "Privacy": [_text(_privacy(run, settings, rounds, judged))],
        "Training": [_table(["setting", "value"], [*_named(settings, TRAINING), ["chosen round", facts["round"]]])],
    }
    title = html.escape(f"The model {run.resolve().name}")
    body = (f"<h2>{name}</h2>\n{content}" for name, parts in sections.items() if (content := "".join(parts)))
    return "\n".join([OPENING, HEAD, f"<title>{title}</title></head><body><h1>{title}</h1>", *body, "</body></html>\n"])


def _result(report: Json, facts: Json, rounds: Sequence[Json]) -> Iterator[str]:
    yield from (_text(f"Warning: {facts[name]}") for name in ("collapse", "shortfall") if name in facts)
    if "test" in report:
        plain = {key: value for key, value in report.items() if key not in ("periods", "constraint", "groups")}
        lines = summary.describe_report(plain | {"clients": {}, "worst_client": None}).splitlines()
        yield from map(_text, lines) if "labels" not in report else [f"<pre>{html.escape(chr(10).join(lines))}</pre>"]
    else:
        # Validation may have chosen an earlier model than the last.
        chosen = next((row for row in rounds if int(row["round"]) == facts["round"]), {})
        yield _table(
            [f"figure of round {facts['round']}", "value"],
            ([name, _number(value)] for name, value in chosen.items() if name not in COSTS),
        )


def _data(settings: Json, facts: Json) -> Iterator[str]:
    rows = [["data", Path(str(settings.get("dataset"))).name], *_named(settings, SPLITTING)]
    for kind in ("number", "date", "category"):
        if names := [each["name"] for each in (facts.get("encoding") or {}).get("columns", ()) if each["kind"] == kind]:
            rows.append([f"inputs: {kind}", ", ".join(names)])
    yield _table(["", "what the model was trained on"], rows)


def _curves(curves: Json) -> Iterator[str]:
    if not curves:
        return
    labels = {"roc": ("false-positive rate", "true-positive rate"), "calibration": ("predicted", "observed")}
    figure = Figure(figsize=(4 * len(curves), 3.7), layout="constrained")
    for place, (name, points) in enumerate(curves.items(), 1):
        axes, top = figure.add_subplot(1, len(curves), place), min(1, 1.1 * max(0.01, *map(max, points)))
        axes.plot([0, top], [0, top], color="0.7", linestyle="--")
        axes.plot(*zip(*points, strict=True), marker="o" if name == "calibration" else "", clip_on=False)
        title = "ROC curve" if name == "roc" else "Positive share in each tenth of the rows"
        axes.set(xlabel=labels[name][0], ylabel=labels[name][1], title=title, xlim=(0, top), ylim=(0, top))
    figure.savefig(content := io.BytesIO(), format="png", dpi=110)
    encoded = base64.b64encode(content.getvalue()).decode()
    yield f'<img alt="The ROC curve and the calibration on the test rows" src="data:image/png;base64,{encoded}">'


def _sites(run: Path, report: Json) -> Iterator[str]:
    agreement = _json(run / "agreement.json")
    if site := status_of(run).get("site"):
        yield _text(f"The result is that of the test rows of {site} alone.")
    if names := agreement.get("plan", {}).get("sites"):
        yield _text(f"The study's sites are {', '.join(names)}.")
    founders = sorted(agreement.get("founders", {}).items())
    sizes = ([name, sum(label.get("train", 0) for label in own["labels"])] for name, own in founders)
    yield _table(["site", "training rows"], sizes)
    if "threshold" in report:
        yield _table(*summary.periods_table(report, "clients"))


def _limits(limits: Json) -> list[str]:
    return [_text(describe_limits(limits)), _table(*rates_table(limits))] if limits else []


def _subgroups(report: Json, judged: Json) -> Iterator[str]:
    groups = report.get("groups", {}).items()
    yield _table(["group", "rows", "accuracy"], ([name, own["rows"], own["accuracy"]] for name, own in groups))
    if judged:
        yield _text(f"On {Path(judged['data']).name}, rows: {judged['rows']}. The intervals are of 95%.")
        keys = ("by", "subgroup", "label", "rows", "positives", "auc", "auc_low", "auc_high")
        yield _table([key.replace("_", " ") for key in keys], (list(map(x.get, keys)) for x in judged["figures"]))
        yield from (_text(f"Warning: {warning}") for warning in judged["warnings"])


def _privacy(run: Path, settings: Json, rounds: Sequence[Json], judged: Json) -> str:
    spent = _number(rounds[-1].get("epsilon", "")) if rounds else None
    return " ".join(protection(settings, spent, has_exact_figures=bool(judged) or is_private_part(run.resolve())))


def _named(settings: Json, names: Sequence[str]) -> list[list[Any]]:
    found = ((name, settings[name]) for name in names if settings.get(name) not in (None, "", []))
    return [[name.replace("_", " "), ", ".join(map(str, x)) if isinstance(x, list) else x] for name, x in found]


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError):
        raise InputError(f"{path} is damaged. Restore it.") from None


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8")))) if path.exists() else []


def _csv(path: Path) -> str:
    rows = _rows(path)
    cells = ([name, *map(_number, figures)] for name, *figures in map(dict.values, rows))
    return _table([name.replace("_", " ") for name in rows[0]], cells) if rows else ""


def _number(cell: str) -> float | None:
    return float(cell) if cell else None


def _text(line: str) -> str:
    return f"<p>{html.escape(line)}</p>\n"


def _table(header: Sequence[str], rows: Any) -> str:
    def row(tag: str, cells: Sequence[Any]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(summary.shown(cell))}</{tag}>' for cell in cells)}</tr>\n"

    body = "".join(row("td", cells) for cells in rows)
    return body and f"<table>{row('th', header)}{body}</table>\n"
