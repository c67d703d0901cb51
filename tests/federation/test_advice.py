"""Whoever follows the advice in a refusal of some settings gets a run that works."""

import functools
import itertools
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax import Config, DivergedError, InputError, train
from fedminimax.config.catalog import ALGORITHMS
from fedminimax.config.data_kinds import kind_of
from fedminimax.federation import compatibility
from fedminimax.federation.capabilities import Feature
from fedminimax.privacy.accounting import Exposure
from fedminimax.sites.coordinator.preflight import preflight
from tests.advice import followed, remedies
from tests.support import build, play

PLAIN = {"dataset": "rows.csv", "model": "mlp", "rounds": 1}
SITES = [f"site-{number}" for number in range(5)]
# Each refusal comes from one of these, beside one of FEATURES.
LIMITING = [
    {"dp": "example", "epsilon": 50},
    {"dp": "client", "epsilon": 50},
    {"dataset": "table-at-sites"},
    {"dataset": "table-at-sites", "secure_aggregation": True},
    {"algorithm": "DRFA"},
    {"algorithm": "Scaffold_S"},
    {"max_delay": 2},
    {"quantize": "int8"},
    {"compress": "topk:0.5"},
]
FEATURES = [
    {"task": "classify"},
    {"task": "saddle"},
    {"task": "regress", "label": "amount"},
    {"task": "fair", "fair_groups": "ward"},
    {"task": "constrained", "protected": "ward", "constraint": "demographic_parity"},
    {"algorithm": "CODASCA"},
    {"algorithm": "Fed_Norm_SGDA", "local_steps": "1:2"},
    {"precision": "bf16"},
    {"weighting": "samples"},
    {"local_steps": "1:2"},
    {"local_epochs": 1},
    {"positive_share": 0.3},
    {"step_epsilon": 1, "clip": 1},
    {"study": True},
    {"baselines": True},
    {"folds": 3},
    {"only_client": "0"},
    {"patience": 2},
    {"max_fpr": 0.1},
    {"choose_by": "average_precision"},
    {"metrics": "own.py:zero"},
    {"partition": "shared"},
    {"partition": "dirichlet"},
    {"imratio": 0.2},
    {"time_column": "day"},
    {"client_column": "ward"},
    {"personal": "head"},
    {"fine_tune_steps": 2},
    {"reply_precision": "bf16"},
    {"aggregator": "median"},
    {"pre_aggregator": "nnm"},
    {"byzantine": 1},
    {"byzantine": 1, "attack": "little"},
    {"byzantine": 1, "attack_factor": "search"},
    # These are refused as they stand.
    {"filter": "kardam"},
    {"max_delay": 2, "filter": "zeno++", "optimiser": "adam"},
    {"max_delay": 2, "filter": "zeno++", "dp": "example", "epsilon": 50},
]
# Advice that names no flag, and the settings that it comes to.
IN_WORDS = {
    "Simulate it": {"dataset": "rows.csv", "secure_aggregation": None},
}


@pytest.fixture
def table():
    """Synthetic patients."""
    rng, rows = np.random.default_rng(0), np.arange(600)
    age = rng.normal(size=len(rows))
    columns = {"age": age, "amount": age + rng.normal(size=len(rows)), "day": rows % 50, "ward": rows % 7}
    pl.DataFrame(columns | {"ill": (age > 0).astype(int)}).write_csv("rows.csv")
    Path("own.py").write_text("def zero(outputs, targets):\n    return 0.0\n")


def refusal_of(settings):
    """The message with which features that do not combine are refused, or nothing."""
    try:
        config = Config(**settings)
    except InputError:
        return ""
    features = [Feature(config.algorithm, needs=ALGORITHMS.load(config.algorithm).needs)]
    if config.dataset.endswith("-at-sites"):
        features.append(compatibility.REAL_SITES)
    if config.algorithm == "CODASCA":
        features.append(compatibility.SEVERAL_VECTORS)
    try:
        compatibility.check(config, *features)
    except InputError as error:
        return str(error)
    return ""


def refused_pairs():
    """For each refusal, the settings that meet it. A feature that is refused by itself is not paired with others."""
    found, features = {}, [each for each in LIMITING + FEATURES if not refusal_of(PLAIN | each)]
    alone = [({}, each) for each in FEATURES if each not in features]
    for one, other in [*alone, *itertools.product(LIMITING, features)]:
        if not one.keys() & other.keys() and (refusal := refusal_of(PLAIN | one | other)):
            found.setdefault(refusal, []).append(PLAIN | one | other)
    return found


@functools.cache
def obstacle(*items):
    """What keeps these settings from a first round, or at real sites from the wait for them."""
    settings = dict(items)
    try:
        if refusal := refusal_of(settings):
            return refusal
        if settings["dataset"].endswith("-at-sites"):
            preflight(Config(**settings), SITES)
        else:
            play(build(**{"local_steps": 1} | settings))
    except InputError as error:
        return str(error)
    return ""


def test_each_way_out_of_a_refused_pair_leads_to_a_run(table, monkeypatch):
    monkeypatch.setattr("fedminimax.config.recipes.kind_of", functools.cache(kind_of))  # It reads the file.
    monkeypatch.setattr(Exposure, "multiplier", lambda *_: 1.0)  # Calibrating would take most of the time.
    dead_ends = []
    for refusal, pairs in refused_pairs().items():
        ways = remedies(refusal)
        if not ways:
            dead_ends.append(f"{refusal} It names no way out.")
        for (way, changes), settings in itertools.product(ways.items(), pairs[:2]):
            changed = followed(settings, changes or IN_WORDS.get(way, {}))
            if found := obstacle(*sorted(changed.items())):
                dead_ends.append(f"{refusal} {changed} leads to: {found}")
    assert not dead_ends, "\n".join(dead_ends)


@pytest.mark.parametrize("threat", [{"dp": "example", "epsilon": 50}, {"max_delay": 2}], ids=["private", "late"])
def test_the_algorithm_that_stands_in_for_drfa_plays_its_game(threat):
    settings = {"algorithm": "DRFA", **threat}
    (changes,) = remedies(refusal_of(settings)).values()
    config = Config(**followed(settings, changes))
    assert (config.algorithm, config.task, config.fair_groups) == ("Local_SGDA", "fair", "clients")


@pytest.mark.parametrize(
    "settings",
    [
        {"aggregator": "median", "tolerate": 4},
        {"aggregator": "median", "tolerate": 3, "drop_ratio": 0.5},
        {"aggregator": "median", "tolerate": 6, "drop_ratio": 0.5, "clients": 10},
        {"aggregator": "median", "tolerate": 2, "pre_aggregator": "bucketing"},
        {"aggregator": "krum", "clients": 2},
        {"aggregator": "krum", "pre_aggregator": "nnm", "clients": 2},
        {"max_delay": 2, "filter": "kardam", "byzantine": 7},
        {"patience": 2},
        {"patience": 2, "task": "saddle", "partition": "natural"},
    ],
    ids=str,
)
def test_each_way_out_of_a_shortage_leads_to_a_run(settings):
    settings = {"partition": "iid", "rounds": 1, "local_steps": 1} | settings
    with pytest.raises(InputError) as refusal:
        build(**settings)
    ways = remedies(str(refusal.value))
    assert ways
    for changes in ways.values():
        play(build(**followed(settings, changes)))


def test_both_ends_of_the_range_that_is_offered_for_imratio_work():
    with pytest.raises(InputError) as refusal:
        build(imratio=0.5)
    for share in re.search(r"from (\S+) to (\S+)\.$", str(refusal.value)).groups():
        build(imratio=share)


@pytest.mark.parametrize(
    "settings",
    [
        {"byzantine": 1},
        {"byzantine": 4},
        {"byzantine": 4, "partition": "iid"},
        {"byzantine": 1, "max_delay": 2},
        {"byzantine": 1, "max_delay": 2, "optimiser": "adam"},
        {"byzantine": 1, "max_delay": 2, "task": "saddle"},
    ],
    ids=str,
)
def test_the_defence_that_a_failed_run_is_offered_can_be_had(settings):
    # At this rate, the first round overflows.
    settings = {"rounds": 3, "primal_lr": 1e30, "server_lr": 1e30, "study": False} | settings
    with pytest.raises(DivergedError) as failure:
        train(Config(**settings))
    offer = str(failure.value).partition("Nothing holds the attack off")[2]
    name, defence = re.search(r"--(\w+) ([\w+]+)", offer).groups()
    further_changes = remedies(offer).values() if "further change" in offer else [{}]
    for changes in further_changes:
        build(**followed(settings | {name: defence}, changes))
