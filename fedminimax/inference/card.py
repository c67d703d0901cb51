"""`card`: one page about a finished model, for a reviewer."""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fedminimax.config.data_kinds import AT_SITES
from fedminimax.config.model_files import model_of
from fedminimax.config.privacy import PRIVATE
from fedminimax.errors import InputError
from fedminimax.inference.card_for_boards import Stored, at_a_glance, by_chance, shortfalls, withheld
from fedminimax.inference.evaluation_report import calibration_picture, evaluation_sections
from fedminimax.inference.identity import check_evaluation
from fedminimax.inference.protection import protection
from fedminimax.runs.logging.likeness import pictures_of
from fedminimax.runs.logging.rendering import as_page
from fedminimax.runs.logging.sections import Block, Cell, Gallery, Paragraph, Picture, Section, Table, merged
from fedminimax.runs.logging.sent import sent_sections
from fedminimax.runs.logging.summary import BASELINES, RESULT, SITES, report_sections
from fedminimax.runs.storage.resume import is_private_part, status_of, stored_settings
from fedminimax.runs.storage.saved import own_models_in, read_model_file
from fedminimax.statistics.absence import describe_absent

# Every card begins in this way, which tells it from a user's own file.
OPENING = '<!doctype html>\n<html lang="en"><head><meta name="generator" content="fedminimax card">'
AS_RECEIVED = "The card of the study that trained this model says how it is protected. Any figure here is exact."
TRAINING = ("task", "loss", "algorithm", "model", "clients", "clients_per_round", "rounds", "seed")
SPLITTING = ("label", "positive", "client_column", "group_column", "time_column", "split_column", "protected")
COSTS = ("round", "seconds", "bytes_up", "bytes_down", "gradients", "primal_lr", "undone_rounds")
# Each curve's title, and the labels of its axes.
CURVES = {
    "roc": ("ROC curve", "false-positive rate", "true-positive rate"),
    "calibration": ("Positive share in each tenth of the rows", "predicted", "observed"),
}

Json = Mapping[str, Any]


def page(run: Path, evaluation: Path | None) -> str:
    """Return the card of a run. `evaluation` is a folder that `evaluate` has written."""
    status = status_of(run)
    if status.get("state") != "finished":
        raise InputError(f"{run} holds no finished run. Give the folder of one.")
    if "validates" in status and not evaluation:  # A coordinator's folder of a validation stands for its model.
        return page(Path(status["validates"]).parent, run)
    if status.get("site") and not evaluation and (run / "evaluation.json").exists():
        evaluation = run
    # A site's private part has its exact figures of the model in the folder above.
    home = run.resolve().parent if status.get("site") and is_private_part(run.resolve()) else run
    settings = stored_settings(home)
    # A site's report names the site, unless an earlier release wrote it.
    report = {"site": status.get("site", "")} | _json(run / "report.json")
    _, facts = read_model_file(model_of(home))
    rounds = _rows(run / "metrics.csv")
    judged = _checked_evaluation(evaluation, home) if evaluation else {}
    training = Table(["setting", "value"], [*_named(settings, TRAINING), ["chosen round", facts["round"]]])
    stored = Stored(settings, facts, status, report, _json(home / "agreement.json"), judged)
    sections = [
        Section("At a glance", [at_a_glance(stored)]),
        Section("Shortfalls", shortfalls(stored)),
        Section(RESULT, _result(report, facts, rounds, status)),
        Section("Data", [_data(settings, facts)]),
        Section("Curves", _curves(report.get("curves", {}))),
        Section("Real beside generated", _likeness(report)),
        Section(SITES, _study(home, shows_results=bool(rounds))),
        *report_sections(report),
        *_evaluation(judged),
        Section(BASELINES, [*by_chance(report), *_baselines(run, settings, report)]),
        Section("What was withheld", [withheld(stored)]),
        Section(
            "Privacy",
            [Paragraph(AS_RECEIVED) if stored.is_of_a_validation else _privacy(run, settings, rounds, judged)],
        ),
        Section("Training", [training]),
        *sent_sections(home),
    ]
    name = f"{run.resolve().parent.name}/{PRIVATE}" if is_private_part(run.resolve()) else run.resolve().name
    return as_page(f"The model {name}", merged(sections), "card")


def _checked_evaluation(folder: Path, run: Path) -> Json:
    if not (folder / "evaluation.json").exists():
        raise InputError(f"{folder} has no evaluation.json. Give the --out of `fedminimax evaluate`.")
    judged = _json(folder / "evaluation.json")
    judged["warnings"] += check_evaluation(judged, folder, run)
    return judged


def _result(report: Json, facts: Json, rounds: Sequence[Json], status: Json) -> Iterator[Block]:
    """Yield the model's logged figures, if the report has none."""
    if "test" not in report and "figures" not in report:
        # Validation may have chosen an earlier model than the last.
        chosen = next((row for row in rounds if int(row["round"]) == facts["round"]), {})
        logged: list[list[Cell]] = [[name, _number(value)] for name, value in chosen.items() if name not in COSTS]
        yield Table([f"figure of round {facts['round']}", "value"], logged)
        if lack := describe_absent(status.get("absent_sites", {})):
            yield Paragraph(f"Warning: not every site answered in round {facts['round']}, so {lack}.", "warning")
    if rounds and status.get("scored_with"):
        yield Paragraph(f"Each round was scored with: {status['scored_with']}.")


def _data(settings: Json, facts: Json) -> Table:
    data = str(settings.get("dataset"))
    rows = [
        ["data", f"each site's own {AT_SITES[data]} data" if data in AT_SITES else Path(data).name],
        *_named(settings, SPLITTING),
    ]
    columns = (facts.get("encoding") or {}).get("columns", ())
    for kind in ("number", "date", "category"):
        own = [column for column in columns if column["kind"] == kind]
        names = [each["name"] + (f" ({each['unit']})" if "unit" in each else "") for each in own]
        if names:
            rows.append([f"{'generated' if 'generates' in facts else 'inputs'}: {kind}", ", ".join(names)])
    return Table(["", "what the model was trained on"], rows)


def _curves(curves: Json) -> Iterator[Block]:
    if not curves:
        return
    figure = Figure(figsize=(4 * len(curves), 3.7), layout="constrained")
    for place, (name, points) in enumerate(curves.items(), 1):
        title, x_label, y_label = CURVES[name]
        top = min(1, 1.1 * max(0.01, *map(max, points)))
        axes = figure.add_subplot(1, len(curves), place)
        axes.plot([0, top], [0, top], color="0.7", linestyle="--")
        axes.plot(*zip(*points, strict=True), marker="o" if name == "calibration" else "", clip_on=False)
        axes.set(xlabel=x_label, ylabel=y_label, title=title, xlim=(0, top), ylim=(0, top))
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=140)
    yield Gallery([Picture("The ROC curve and the calibration on the test rows", png.getvalue())])


def _likeness(report: Json) -> Iterator[Block]:
    if "likeness" in report:
        for name, png in pictures_of(report["likeness"]).items():
            yield Gallery([Picture(f"The {name} of the test rows beside those of generated rows", png)])


def _study(run: Path, shows_results: bool) -> Iterator[Block]:
    """Yield what a run at real sites knows of them."""
    agreement = _json(run / "agreement.json")
    if site := status_of(run).get("site"):
        yield Paragraph(f"Any result on this page is of the rows of {site} alone.")
        if not shows_results and is_private_part(run / PRIVATE):
            yield Paragraph(f"ε does not cover the figures of {site}, so only the card of its {PRIVATE}/ has them.")
        if own_models_in(run):
            yield Paragraph(f"This page is of the study's shared model. {site} also has a model of its own.")
    if names := agreement.get("plan", {}).get("sites"):
        yield Paragraph(f"The study's sites are {', '.join(names)}.")
    founders = sorted(agreement.get("founders", {}).items())
    sizes = [[name, sum(label.get("train", 0) for label in own["labels"])] for name, own in founders]
    yield Table(["site", "training rows"], sizes)


def _baselines(run: Path, settings: Json, report: Json) -> Iterator[Block]:
    yield _csv_table(run / "references.csv")
    compared = _csv_table(run / "baselines.csv")
    if compared.rows and "test_images" in report:
        method = report["test_images"]["scored_with"]
        yield Paragraph(f"Each figure is a test_fid, and all are against the same test images. They are by {method}.")
    elif compared.rows and "latent_size" in settings:  # An earlier release compared these generators.
        yield Paragraph("Each figure is an FID against training images, which favours a model trained on those alone.")
    yield compared


def _evaluation(judged: Json) -> list[Section]:
    if not judged:
        return []
    subgroups, drift, columns = evaluation_sections(judged)
    warnings = [Paragraph(f"Warning: {warning}", "warning") for warning in judged["warnings"]]
    title, curves = f"The calibration on {Path(judged['data']).name}", judged["calibration"]
    plots = [Gallery([Picture(title, calibration_picture(curves))])] if curves else []
    return [subgroups, Section(subgroups.title, warnings), Section(title, plots), drift, columns]


def _privacy(run: Path, settings: Json, rounds: Sequence[Json], judged: Json) -> Paragraph:
    spent = _number(rounds[-1].get("epsilon", "")) if rounds else None
    has_exact_figures = bool(judged and not judged.get("epsilon")) or is_private_part(run.resolve())
    sentences = [*protection(settings, spent, has_exact_figures)]
    if judged.get("epsilon"):
        sentences.append(f"The validation has spent a further ε = {judged['epsilon']:g} of each of its rows.")
    return Paragraph(" ".join(sentences))


def _named(settings: Json, names: Sequence[str]) -> list[list[Any]]:
    """Return a row for each of these settings that has a value."""
    rows = []
    for name in names:
        value = settings.get(name)
        if value not in (None, "", []):
            rows.append([name.replace("_", " "), ", ".join(map(str, value)) if isinstance(value, list) else value])
    return rows


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError):
        raise InputError(f"{path} is damaged. Restore it.") from None


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8")))) if path.exists() else []


def _csv_table(path: Path) -> Table:
    """Return a file whose first column holds names and whose others hold figures. It has no rows if it is absent."""
    rows = _rows(path)
    header = [name.replace("_", " ") for name in rows[0]] if rows else []
    return Table(header, [[name, *map(_number, figures)] for name, *figures in map(dict.values, rows)])


def _number(cell: str) -> float | None:
    return float(cell) if cell else None
