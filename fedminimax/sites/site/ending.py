"""A site's last steps: it keeps the final model, and compares it with one trained on its own rows alone."""

import csv
import io
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.config.model_files import LAST, PERSONAL_FIGURES
from fedminimax.metrics.binary import Decision, decisions_in
from fedminimax.metrics.reversal import at_chance
from fedminimax.models.fine_tuning import read_init
from fedminimax.runs.logging.headline import compared_metric, compared_title, headline_of, why_no_comparison
from fedminimax.runs.logging.pictures import keep_private_images
from fedminimax.runs.logging.sent import sent_page
from fedminimax.runs.logging.summary import describe_report, table
from fedminimax.runs.storage.contents import SENT, SENT_PAGE
from fedminimax.runs.storage.logged import FORMAT
from fedminimax.runs.storage.private_part import keep_apart
from fedminimax.runs.storage.row_record import record_rows
from fedminimax.runs.storage.saved import correction_in, model_file, own_models_in, read_model_file
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.site.folder import SiteFolder
from fedminimax.sites.site.own_model import OwnModel
from fedminimax.sites.site.own_threshold import keep_own_threshold
from fedminimax.sites.site.work import Work
from fedminimax.sites.wire import Message, check_like, out_of, under, without
from fedminimax.statistics.absence import TRAINING_ROWS
from fedminimax.statistics.statistic import HeldOut
from fedminimax.tasks.evaluator import figures_of_start, report_of
from fedminimax.tasks.task import Inspection
from fedminimax.training.advice import is_comparable
from fedminimax.utils.meter import warn
from fedminimax.utils.text import csv_file, shown


def keep_model(work: Work, folder: SiteFolder, instruction: Message[pb.Instruction]) -> None:
    task, finish, tensors = work.task, instruction.message.finish, instruction.tensors
    correction = out_of("correction", tensors)
    if correction:
        check_like(correction, task.correction.like(correction))
        task.correction.found = correction
    own_files = {}
    if work.components.is_personalised:
        start = out_of("own", tensors) | under("correction", task.correction.found)
        own_files = OwnModel(work, finish.own, instruction.message.state, start).files()
    weights = without("own", without("correction", tensors))
    work.components.engine.game.unmerge()
    own = {name: value for name, value in task.model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    # The coordinator may leave frozen weights out, which the site has had to match in order to join.
    frozen = {name for name, value in own.items() if isinstance(value, nn.Parameter) and not value.requires_grad}
    check_like(weights, {name: value for name, value in own.items() if name in weights or name not in frozen})
    task.model.load_state_dict(weights, strict=False)
    facts: dict[str, Any] = {"round": finish.round}
    told = (finish.decisions.get(label) for label in range(len(task.decisions_from(None))))
    facts |= task.facts_of([Decision(each.slope, each.intercept, each.threshold) if each else None for each in told])
    if finish.shortfall:
        facts["shortfall"] = shown(finish.shortfall, 1000)
    if finish.estimated:
        facts["estimated"] = True
    if work.dataset.may_flatter:
        facts["may_flatter"] = True
    if finish.uncounted:
        facts["absent_sites"] = {TRAINING_ROWS: [shown(name) for name in finish.uncounted]}
    folder.private.forget_results()
    record_rows(folder.private, work.dataset)
    for name, content in own_files.items():
        if task.config.dp == "none":
            folder.write(name, content)
        else:
            keep_apart(folder.private, name, content)
    folder.write(LAST, model_file(task, facts))
    folder.note("running", round=finish.round, concluding=True)


def conclude(
    work: Work, folder: SiteFolder, train_alone: Callable[[], Mapping[str, float]] | None, screen: str
) -> None:
    """None of this leaves the site. `screen` is what it was told would."""
    inspection = _inspect_final_model(work, folder)
    evaluation = work.rows.evaluate_all()
    folder.scored_with = evaluation.method
    if evaluation.method:
        print(f"Each round was scored with: {evaluation.method}")
    if train_alone:
        _compare(evaluation.metrics, inspection.report, folder, train_alone)
    if inspection.shortfall:  # Only the site's own rows can show it.
        shortfall = f"the model falls short at this site: {inspection.shortfall}."
    else:
        shortfall = read_model_file(folder.path / LAST)[1].get("shortfall", "")
    if not shortfall and is_comparable(work.task.config) and (how := work.rows.behind_linear()):
        shortfall = f"the model falls short at this site: {how}. Try a study with more --rounds, or with --personal."
    with torch.no_grad():
        folder.findings = work.task.reversals() or at_chance(inspection.report)
    for warning in folder.findings:
        warn(warning)
    own_model = own_models_in(folder.path)
    if own_model:
        print(_describe_own(own_model))
    finish(folder, screen, shortfall=shortfall or None)
    if shortfall:
        warn(f"of the shared model: {shortfall}" if own_model else shortfall)


def finish(folder: SiteFolder, screen: str, **status: Any) -> None:
    folder.write(SENT_PAGE, sent_page(folder.path, folder.status["site"], screen).encode())
    folder.note("finished", concluding=False, **status)
    print(
        f"The final model is in {folder.path}. All that left this site is listed in its {SENT}, and summed up in "
        f"{SENT_PAGE}.",
        flush=True,
    )


def _compare(
    metrics: Mapping[str, float],
    report: Mapping[str, Any],
    folder: SiteFolder,
    train_alone: Callable[[], Mapping[str, float]],
) -> None:
    if reason := why_no_comparison(report):
        print(reason)
        return
    headline = headline_of(metrics, report)
    metric = compared_metric(headline, report)
    row = [folder.status["site"], headline[metric], train_alone().get(metric, math.nan)]
    title = compared_title(headline, report)
    print(f"{title} on this site's test rows:\n{table(['site', 'federated', 'alone'], [row])}")
    folder.private.write("baselines.csv", csv_file([["client", "federated", "alone"], row]))


def _describe_own(file: Path) -> str:
    (_, *names), (site, rows, *figures) = csv.reader(io.StringIO(file.with_name(PERSONAL_FIGURES).read_text("utf-8")))
    beside = table(["site", *names], [[site, int(rows), *map(float, figures)]])
    return (
        f"The figures above are the shared model's. This site's own model is {file}, which `predict`, `evaluate` and "
        f"`export` use when they are given the site's folder. On its test rows:\n{beside}"
    )


def _of_earlier_model(work: Work) -> dict[str, Any]:
    """Return the figures that the model of --init has on the site's test rows."""
    task = work.task
    if not task.network_builder.tuning.start_as_trained:
        return {}
    with work.components.engine.game.unmerged():
        task.model.load_state_dict(read_init(task.config.init)[0], strict=False)
    work.components.engine.game.evaluate()
    return figures_of_start(task, HeldOut(work.rows.held_out().test))


@torch.no_grad()
def _inspect_final_model(work: Work, folder: SiteFolder) -> Inspection:
    """Judge the final model on the site's own test rows, and keep the report."""
    task = work.task
    weights, facts = read_model_file(folder.path / LAST)
    earlier = _of_earlier_model(work)
    with work.components.engine.game.unmerged():
        task.model.load_state_dict(weights, strict=False)
    task.correction.found = correction_in(facts) or task.correction.found
    report = report_of(task, HeldOut(work.rows.held_out().test), decisions_in(facts))
    inspection = task.inspect()
    report.update(inspection.report)
    if not work.components.is_personalised:  # A model of its own has its own calibration.
        report |= keep_own_threshold(work, folder, decisions_in(facts), facts["round"])
    if earlier:
        report["earlier_model"] = earlier
    if report:
        report["site"] = work.site
        report |= {name: facts[name] for name in ("absent_sites", "estimated", "may_flatter") if name in facts}
        content = json.dumps({"format": FORMAT, "round": facts["round"], **report}, indent=2)
        folder.private.write("report.json", content.encode() + b"\n")
        print(describe_report(report))
    keep_private_images(folder.private, inspection.private_images, inspection.private_arrays)
    return inspection._replace(report=report)
