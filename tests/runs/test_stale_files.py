"""No file of a run's folder describes an earlier model, after the run has gone on or been overwritten."""

import json
import re
import shutil
from pathlib import Path

import pytest

from fedminimax.cli import main
from tests.inference.runs import write_customers
from tests.support import CHECKOUT, status

QUICK = "--rounds 1 --local-steps 1 --clients 2 --device cpu --out run"
TABLE = f"{QUICK} --dataset rows.csv"
GAN = f"{QUICK} --task gan --model small-gan --width 4 --score-samples 20"
PRIVATE = f"{TABLE} --dp example --epsilon 8"
# The first round is played, and the run then stops without a further model.
STOPPED = "--out run --rounds 9 --time-limit 0.001"


def run(words):
    assert main(words.split()) == 0


def files(folder="run"):
    """Without the parts of their names that differ from launch to launch."""
    return {re.sub(r"\d{10}", "", str(path.relative_to(folder))) for path in Path(folder).rglob("*")}


@pytest.fixture(autouse=True)
def rows(shared_cache):
    write_customers("rows.csv", 200, seed=0)


@pytest.mark.parametrize("resumption", ["--rounds 2", "--patience 3"])
def test_the_baselines_go_when_the_run_may_deliver_another_model(resumption):
    run(f"{TABLE} --baselines true")
    run("--out run --baselines false")
    assert {"references.csv", "baselines.csv"} <= files()
    run(f"--out run {resumption}")
    run("card run")
    assert not {"references.csv", "baselines.csv"} & files()
    assert "boosted trees" not in Path("card.html").read_text()


def test_the_clients_own_models_go_when_the_run_no_longer_makes_them():
    run(f"{TABLE} --fine-tune-steps 1")
    assert {"personal.csv", "personal.safetensors"} <= files()
    run("--out run --fine-tune-steps 0")
    assert not {"personal.csv", "personal.safetensors"} & files()


def test_a_gans_pictures_of_its_last_generator_go_when_it_trains_on():
    run(GAN)
    assert {"classes.png", "private/nearest.png"} <= files()
    run(f"{STOPPED} --charts false")
    assert "classes.png" not in files()


def test_a_private_runs_shared_report_goes_when_it_trains_on():
    run(PRIVATE)
    assert "report.json" in files()
    run(f"{STOPPED} --epsilon 30")
    assert status("run")["state"] == "interrupted"
    assert "report.json" not in files()


def test_a_card_refuses_the_evaluation_of_an_earlier_model(capsys):
    write_customers("new.csv", 60, seed=1)
    evaluate, card = "evaluate run new.csv --resamples 100", "card run --evaluation evaluation"
    for words in (TABLE, evaluate, "--out run", card, "--out run --rounds 2"):
        run(words)
    assert main(card.split()) == 2
    assert "is of another model" in capsys.readouterr().err
    run(evaluate)
    run(card)

    # An earlier release wrote no digest.
    judged = json.loads((path := Path("evaluation/evaluation.json")).read_text())
    del judged["model_digest"]
    path.write_text(json.dumps(judged))
    run(card)
    assert "may be of an earlier round" in Path("card.html").read_text()


def test_each_kind_of_run_overwrites_the_others_and_leaves_nothing_of_them():
    fresh = {}
    for words in (TABLE, PRIVATE):
        run(words)
        fresh[words] = files()
        shutil.rmtree("run")
    run(GAN)
    for words in (TABLE, PRIVATE, PRIVATE, TABLE):
        run(f"{words} --overwrite")
        assert files() == fresh[words]


def test_a_private_run_is_overwritten_where_the_manifest_still_claims_its_part():
    """An earlier release left that line behind when it cleared a GAN's folder."""
    run(PRIVATE)
    with Path("run/.fedminimax-train").open("a") as manifest:
        manifest.write('\n["private", "folder"]')
    run(f"{PRIVATE} --overwrite")


@pytest.mark.parametrize("end", ["run", "runs/east"])
def test_overwriting_either_end_of_a_study_removes_its_tensors(end):
    shutil.copytree(CHECKOUT / "tests/sites/format-2" / end, "run")
    assert {"sums", "states"} & files()
    run(f"{TABLE} --overwrite")
    assert not {"sums", "states"} & files()


def test_status_does_not_call_a_shortfall_an_error(capsys):
    run(f"status {CHECKOUT}/tests/sites/format-2/runs/east")
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["state"] == "finished"
    assert "error" not in lines
    assert "falls short" in lines["shortfall"]
