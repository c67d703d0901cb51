"""The defaults and automatic rates that the guides state."""

import itertools
import math
from pathlib import Path

import pytest
import torch

from fedminimax import Config
from fedminimax.cli import main
from fedminimax.config.catalog import TASKS
from fedminimax.config.settings import SETTINGS
from fedminimax.federation.auto_rate import RATES_PER_DOUBLING, AutoRate
from fedminimax.federation.outcome import Verdict
from tests.sites.support import write_sites
from tests.support import CHECKOUT, build, gap

OWN_TASK = f"{CHECKOUT}/examples/task.py:HardestClasses"
PUBLISHED = {"recipe": "published"}
PAPERS_RULES = {"primal_lr": 0.1, "weighting": "equal", "scaling": "standard", "strata": False, "score": "sigmoid"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"primal_lr": "auto", "ema": 0.99, "weighting": "pooled"}),
        ({"task": "saddle"}, {"primal_lr": 0.02, "dual_lr": 0.02}),
        ({"task": OWN_TASK}, {"primal_lr": 0.1, "dual_lr": 0.1}),
        (PUBLISHED, PAPERS_RULES),
        ({"recipe": "guerraoui"}, {"weighting": "equal", "scaling": "standard", "strata": False}),
        (PUBLISHED | {"optimiser": "adam"}, {"primal_lr": 0.001}),
        (PUBLISHED | {"task": "robust"}, {"primal_lr": 0.01, "radius": 0}),
        (PUBLISHED | {"task": "gan"}, {"primal_lr": 0.05}),
        *(
            (PUBLISHED | {"algorithm": algorithm}, {"weighting": "samples"})
            for algorithm in ("FedAvg", "FedProx", "FedAdam", "FedGAN")
        ),
        ({"dp": "example", "epsilon": 1}, {"algorithm": "Local_SGDA", "clip": 1}),
        ({"dp": "client", "epsilon": 1}, {"algorithm": "Local_SGDA", "clip": 0.1}),
        ({"max_delay": 2}, {"algorithm": "Local_SGDA", "clients": 20, "partition": "iid"}),
        ({"max_delay": 2}, {"local_steps": 1, "batch_size": 128, "rounds": 4000}),
    ],
    ids=str,
)
def test_a_default_is_as_stated(given, expected):
    config = Config(**given)
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize("recipe", ["tuned", "published"])
@pytest.mark.parametrize("task", [*TASKS.names, OWN_TASK])
def test_a_rate_changes_no_other_setting_but_those_of_adams_scale(task, recipe):
    Path("table.csv").write_text("x,y\n1,0\n")
    for algorithm, dataset in itertools.product(("CODASCA", "FedAvg", "FedGAN"), ("mnist", "table.csv")):
        config = Config(task=task, recipe=recipe, algorithm=algorithm, dataset=dataset)
        automatic, fixed = (config.replace(primal_lr=rate) for rate in ("auto", 0.1))
        changed = {name for name in SETTINGS if getattr(automatic, name) != getattr(fixed, name)}
        assert changed <= {"primal_lr", "dual_lr", *["adam_epsilon"] * (algorithm == "FedGAN")}


def test_a_tables_penalty_and_early_stop_do_not_go_by_the_rate():
    write_sites()
    automatic, fixed = (build(dataset="data", primal_lr=rate).config for rate in ("auto", 0.1))
    assert (fixed.l2, fixed.patience) == (automatic.l2, automatic.patience)
    assert fixed.l2 > 1e-3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"task": "auc"}, 0.03),
        ({"task": "auc", "score": "sigmoid"}, 0.1),
        ({"task": "fair", "local_steps": 4}, 1.2 / (4 * 10**2)),
        ({"task": "robust", "perturbation_penalty": 0.01}, 0.5 / 0.01),
        ({"task": "robust", "perturbation_penalty": 0.01, "radius": 0}, 20 * 0.01),
        ({"task": "gan"}, 0.007),
    ],
    ids=str,
)
def test_the_automatic_dual_rate_is_as_stated(settings, expected):
    assert build(**settings).server.rates_at(0.007).dual == pytest.approx(expected)


def test_a_gans_automatic_rate_stops_at_its_bound_however_low_the_load():
    rule = AutoRate.starting(Config(), is_adversarial=True)
    for _ in range(100):
        rule.observe(load=1e-9, verdict=Verdict(), schedule=1)
    assert abs(math.log2(rule.rate / 0.05)) <= 0.5 / RATES_PER_DOUBLING


def test_the_seed_sets_a_gans_starting_weights():
    first, again, other = (build(task="gan", seed=seed).server.game.read()[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert gap(other, first) > 0


def test_a_flag_of_the_cdma_code_without_a_counterpart_is_refused(capsys):
    assert main(["--task", "robust", "--model_step_size_eval", "1", "--dry-run"]) == 2
    assert "eval" in capsys.readouterr().err
