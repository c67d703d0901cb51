"""A site's last steps: it keeps the final model, and compares it with one trained on its own rows alone."""

import csv
import io
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.config.model_files import LAST
from fedminimax.metrics.binary import Decision
from fedminimax.metrics.memorisation import copying
from fedminimax.runs.logging.pictures import keep_nearest_pairs
from fedminimax.runs.logging.summary import describe_report, table
from fedminimax.runs.storage.logged import FORMAT
from fedminimax.runs.storage.row_record import record_rows
from fedminimax.runs.storage.saved import correction_in, model_file, read_model_file
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.site.folder import SiteFolder
from fedminimax.sites.site.work import Work
from fedminimax.sites.wire import check_like, out_of, without
from fedminimax.tasks.constrained import Constrained
from fedminimax.tasks.gan import Gan
from fedminimax.tasks.two_classes import TwoClasses
from fedminimax.utils.meter import warn
from fedminimax.utils.text import shown


def keep_model(work: Work, folder: SiteFolder, finish: pb.Finish, weights: Mapping[str, Tensor]) -> None:
    task = work.task
    if correction := out_of("correction", weights):
        check_like(correction, task.correction)
        task.correction = correction
    weights = without("correction", weights)
    work.components.engine.game.unmerge()
    own = {name: value for name, value in task.model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    # The coordinator may leave frozen weights out, which the site has had to match in order to join.
    frozen = {name for name, value in own.items() if isinstance(value, nn.Parameter) and not value.requires_grad}
    check_like(weights, {name: value for name, value in own.items() if name in weights or name not in frozen})
    task.model.load_state_dict(weights, strict=False)
    facts: dict[str, Any] = {"round": finish.round}
    if task.config.conditional and folder.agreement:  # The generator draws classes as all the sites have them.
        facts["class_sizes"] = [label.train for label in folder.agreement.plan.classes]
    if finish.HasField("decision"):
        facts["decision"] = {name: getattr(finish.decision, name) for name in Decision._fields}
        facts["decision"]["positive"] = list(finish.decision.positive)
    if isinstance(task, TwoClasses) and task.multilabel:
        told = (finish.decisions.get(name) for name in task.multilabel.names)
        facts |= task.facts_of(
            [Decision(each.slope, each.intercept, each.threshold) if each else None for each in told]
        )
    if finish.shortfall:
        facts["shortfall"] = shown(finish.shortfall, 1000)
    folder.private.forget_results()
    record_rows(folder.private, work.dataset)
    folder.write(LAST, model_file(task, facts))
    folder.note("running", round=finish.round, concluding=True)


def conclude(work: Work, folder: SiteFolder, train_alone: Callable[[], Mapping[str, float]] | None) -> None:
    """None of this leaves the site."""
    metric, federated = _judge_final(work, folder)
    copied = _check_memorisation(work, folder)
    if train_alone:
        row = [folder.status["site"], federated, train_alone().get(metric, math.nan)]
        print(f"{metric} on this site's test rows:\n{table(['site', 'federated', 'alone'], [row])}")
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([["client", "federated", "alone"], row])
        folder.private.write("baselines.csv", text.getvalue().encode())
    shortfall = copied or read_model_file(folder.path / LAST)[1].get("shortfall")
    folder.note("finished", concluding=False, shortfall=shortfall)
    print(f"The final model is in {folder.path}, and all that left this site is listed in its sent.jsonl.", flush=True)
    if shortfall:
        warn(shortfall)


@torch.no_grad()
def _check_memorisation(work: Work, folder: SiteFolder) -> str:
    """Only a site can tell whether the generator copies its images. Returns a sentence if it does."""
    task = work.task
    if not (isinstance(task, Gan) and (report := task.report()) and task.nearest_pairs is not None):
        return ""
    _keep_report({"round": folder.status["round"]} | report, folder)
    keep_nearest_pairs(folder.private, task.nearest_pairs)
    return (how := copying(report["memorised"])) and f"the model falls short at this site: {how}."


def _keep_report(report: Mapping[str, Any], folder: SiteFolder) -> None:
    folder.private.write("report.json", json.dumps({"format": FORMAT, **report}, indent=2).encode() + b"\n")
    print(describe_report(report))


@torch.no_grad()
def _judge_final(work: Work, folder: SiteFolder) -> tuple[str, float]:
    """The main metric's name and value."""
    task = work.task
    weights, facts = read_model_file(folder.path / LAST)
    with work.components.engine.game.unmerged():
        task.model.load_state_dict(weights, strict=False)
    task.correction = correction_in(facts) or task.correction
    if not (isinstance(task, TwoClasses) and task.label_count):
        return next(iter(task.evaluate_all().metrics.items()))
    saved = facts["findings"]["labels"].values() if task.multilabel else [facts.get("decision")]
    fitted = [Decision(*(each[name] for name in Decision._fields)) if each else None for each in saved]
    report = task.report_of(task.scores(task.dataset.test), fitted, len(task.dataset.test))
    if isinstance(task, Constrained):
        report |= task.report_of_groups(task.standings(task.dataset.test))
    _keep_report({"round": facts["round"]} | report, folder)
    return "auc", math.nan if report["test"]["auc"] is None else report["test"]["auc"]
