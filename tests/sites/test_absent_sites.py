"""Figures of unlike sets of sites are never compared, and whatever shows a figure names the sites that it lacks."""

import importlib
import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from fedminimax import Config, train
from fedminimax.cli import main
from fedminimax.errors import CollapsedError
from fedminimax.tasks.evaluator import LocalRows
from fedminimax.training.trainer import Trainer
from tests.sites.support import NAMES, UNMASKED, invite, log, start_study, write_sites
from tests.support import status

absences = importlib.import_module("absences")
FOUR = (*NAMES, "south")
QUICK = ["--eval-every", 1, "--local-steps", 1, "--model", "linear", "--quorum", 3]
LACKS_WEST = "the test and validation figures lack west"


def report():
    return json.loads(Path("run/report.json").read_text())


def card(run="run"):
    assert main(["card", run, "--out", "card.html"]) == 0
    return Path("card.html").read_text()


def test_a_masked_study_chooses_among_like_rounds_across_a_restart(programs):
    """Without the hard site, rounds 2 and 3 look best. The coordinator restarts just before that site returns."""
    scores = partial(absences.scoring, [0.5, 0.8, 0.99, 0.98, 0.85, 0.9, 0.88])
    changes, flags = [scores, partial(absences.leaving_out, "west", (2, 3))], [*QUICK, "--patience", 2]
    start_study(flags, programs, "--rounds", 3, sites=FOUR, changes=changes)
    programs.finish()
    assert (status("run")["best_round"], report()["absent_sites"]) == (2, {"held_out": ["west"]})
    last_lines = log("serve").partition("Test set")[2]
    assert last_lines.count(LACKS_WEST) == 2  # Below the report, and beside the final figures.
    assert LACKS_WEST in card()
    rows_without_west = report()["test"]["rows"]

    programs.serve(*flags, "--rounds", 6, changes=changes)
    for site in FOUR:
        programs.join(site)
    programs.finish()
    assert (status("run")["round"], status("run")["best_round"], report()["round"]) == (6, 5, 5)
    assert report()["test"]["rows"] > rows_without_west
    assert "lack" not in log("serve").partition("Test set")[2] + card()
    assert "The comparison began again" in log("serve")


def test_an_unmasked_study_names_the_site_that_its_limits_lack(programs):
    write_sites()
    invite(*NAMES)
    limits = ["--task", "constrained", "--constraint", "demographic_parity", "--protected", "ward"]
    limits += ["--rounds", 1, "--model", "linear"]
    programs.serve(*limits, "--quorum", 2, "--join-time", 0, *UNMASKED)
    for site in NAMES[:2]:
        programs.join(site)
    programs.finish()
    assert status("run")["absent_sites"] == {kind: ["west"] for kind in ("held_out", "training")}
    assert "the figures of the training rows lack west" in card()
    assert json.loads(Path("runs/east/report.json").read_text())["absent_sites"] == {"training": ["west"]}
    for text in (card(), card("runs/east"), " ".join(log("east").split())):
        assert "on the training rows of the sites other than west" in text
        assert "all the sites" not in text.partition("within 0.02:")[2]


def test_an_unmasked_study_names_the_site_that_its_own_models_lack(programs):
    write_sites()
    invite(*NAMES)
    own = ["--fine-tune-steps", 1, "--rounds", 1, "--model", "linear"]
    programs.serve(*own, "--quorum", 2, "--join-time", 0, *UNMASKED)
    for site in NAMES[:2]:
        programs.join(site)
    programs.finish()
    assert status("run")["absent_sites"] == {kind: ["west"] for kind in ("held_out", "own_models")}


@pytest.fixture
def scripted(monkeypatch):
    """Return a way to train in which each round has the given metrics, and lacks a site if it is `away`."""
    evaluate, evaluate_all, now = Trainer.evaluate, LocalRows.evaluate_all, {}

    def run(rounds, **settings):
        def noting_the_round(self, reports):
            now.clear()
            now.update(rounds[self.server.round])
            evaluate(self, reports)

        def as_scripted(self):
            evaluation = evaluate_all(self)
            metrics = evaluation.metrics | {name: value for name, value in now.items() if name != "away"}
            return replace(evaluation, metrics=metrics, undefined=tuple(metrics), collapse="")

        monkeypatch.setattr(Trainer, "evaluate", noting_the_round)
        monkeypatch.setattr(LocalRows, "evaluate_all", as_scripted)
        monkeypatch.setattr(LocalRows, "behind_linear", lambda _: "")  # A coordinator has no rows to fit one on.
        absent = lambda _: {"held_out": ["west"]} if now.get("away") else {}  # noqa: E731
        monkeypatch.setattr(LocalRows, "absent_sites", absent, raising=False)
        usual = {"task": "classify", "model": "linear", "clients": 2, "local_steps": 1, "validation_share": 0.2}
        train(Config(**usual | settings, rounds=len(rounds) - 1, eval_every=1, charts=False, out="run"))
        return status("run")

    return run


def validated(*accuracies, **more):
    return [{"val_accuracy": each, **more} for each in accuracies]


def test_patience_starts_again_with_other_sites(scripted):
    ended = scripted([*validated(0.1, 0.9, 0.8), *validated(0.6, 0.7, 0.6, 0.6, 0.6, away=True)], patience=2)
    assert (ended["best_round"], ended["round"]) == (4, 6)


def test_sites_that_can_judge_no_model_use_up_no_patience_and_get_the_last(scripted):
    ended = scripted([*validated(0.1, 0.9), *validated(math.nan, math.nan, math.nan, away=True)], patience=2)
    assert (ended["round"], ended["model"]) == (4, "model.safetensors")


@pytest.mark.parametrize("is_away_at_first", [False, True])
def test_a_model_falls_short_of_round_0_only_on_the_same_sites(is_away_at_first, scripted):
    ended = scripted([{"accuracy": 0.9, "away": is_away_at_first}, {"accuracy": 0.6}], validation_share=0)
    assert bool(ended["shortfall"]) != is_away_at_first


def test_a_model_is_not_held_to_the_commonest_class_of_other_sites(scripted):
    rounds = [{"accuracy": 0.01, "away": True}, {"accuracy": 0.05, "away": True}]
    assert not scripted(rounds, validation_share=0)["shortfall"]


def test_the_larger_loss_of_other_sites_is_no_collapse(scripted):
    rounds = [{"test_loss": 1, "away": True}, {"test_loss": 2e4}, {"test_loss": 1.5e4}]
    assert scripted(rounds)["state"] == "finished"


def test_a_change_of_sites_does_not_end_a_collapse(scripted):
    rounds = [*validated(0.1, 0.9, test_loss=1), {"test_loss": 1e9}, {"test_loss": 1e9, "away": True}]
    with pytest.raises(CollapsedError):
        scripted(rounds)
    assert (status("run")["best_round"], status("run")["model"]) == (1, "best.safetensors")


@pytest.mark.parametrize("has_quorum", [False, True])
def test_a_checkpoint_without_the_record_goes_on(has_quorum, scripted, monkeypatch):
    state_dict, rounds = Trainer.state_dict, validated(0.1, 0.9, 0.6, 0.7)
    with monkeypatch.context() as earlier:
        earlier.setattr(
            Trainer, "state_dict", lambda self: {k: x for k, x in state_dict(self).items() if k != "attendance"}
        )
        scripted(rounds[:2])
    monkeypatch.setattr(LocalRows, "has_quorum", has_quorum, raising=False)
    ended = scripted(rounds)
    assert ended["best_round"] == (3 if has_quorum else 1)
    assert ("did not record which sites" in str(ended["warnings"])) == has_quorum
