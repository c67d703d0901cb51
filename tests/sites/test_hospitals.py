"""The four heart-disease hospitals, each a process in a network namespace of its own, with a cable to the server."""

import csv
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedminimax.cli import main
from fedminimax.config.model_files import model_of
from tests.sites.support import UNMASKED, children, invite, log, simulate
from tests.support import SHARED, TO_ROUNDING, assert_same_run, gap, metrics, needs_shared, wait_until, weights

pytestmark = [
    pytest.mark.slow,
    needs_shared,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
]
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
SPACES = {name: f"fedminimax-{os.getpid()}-{name}" for name in ("serve", *HOSPITALS)}
FLAGS = ["--positive", "1,2,3,4", "--primal-lr", 0.3, "--dual-lr", 0.3]


def ip(space, words):
    subprocess.run(["ip", "-n", SPACES[space], *words.split()], check=True)


@pytest.fixture(autouse=True)
def cables():
    for space in SPACES.values():
        subprocess.run(["ip", "netns", "add", space], check=True)
    for number, name in enumerate(HOSPITALS):
        ip(name, f"link add cable type veth peer name {name} netns {SPACES['serve']}")
        for space, device, host in (("serve", name, 1), (name, "cable", 2)):
            ip(space, f"address add 10.98.{number}.{host}/24 dev {device}")
            ip(space, f"link set {device} up")
    invite(*reversed(HOSPITALS))
    yield
    for space in SPACES.values():
        subprocess.run(["ip", "netns", "delete", space], check=True)


def serve(programs, *words, **options):
    programs.serve(*FLAGS, *words, listen="0.0.0.0:7433", namespace=SPACES["serve"], **options)


def join(programs, name, *words, **options):
    file, address = SHARED / f"heart/processed.{name}.data", f"10.98.{HOSPITALS.index(name)}.1"
    programs.join(name, "--share-figures", *words, file=file, address=address, namespace=SPACES[name], **options)


def rows_of(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("algorithm", ["CODASCA", "CDMA_ONE", "FedAvg"])
def test_a_run_equals_its_simulation(algorithm, programs):
    # Between two trained models, bucketed scores might choose another than exact ones do.
    compare, words = algorithm == "CODASCA", ["--algorithm", algorithm, "--rounds", 10, "--eval-every", 10]
    words += ["--model", "table-net"]  # Over so many steps, rounding would flip some of an ensemble's many ReLUs.
    serve(programs, *words, *UNMASKED)  # Masks would leave out the gaps that one hospital alone has.
    for name in HOSPITALS:
        join(programs, name, compare=compare)
    simulated = simulate(*FLAGS, *words, "--baselines", compare, dataset=SHARED / "heart")
    programs.finish()

    assert gap(weights("run"), weights(simulated)) < 2 * TO_ROUNDING  # Which is for five rounds.
    for real, expected in zip(metrics("run"), metrics(simulated), strict=True):
        assert real["auc"] == pytest.approx(expected["auc"], abs=0.005)  # From buckets.
        for name in ("round", "bytes_up", "bytes_down", "gradients", "test_loss", "val_loss"):
            assert real[name] == pytest.approx(expected[name], abs=1e-5)
        # Each site rounds its loss, which is below 1, to one row's worth of its batches.
        assert real["train_loss"] == pytest.approx(expected["train_loss"], abs=0.5 / 32)
    expected = json.loads(Path(simulated, "report.json").read_text())["clients"]
    assert list(json.loads(Path("run/report.json").read_text())["clients"]) == list(HOSPITALS)
    last = {row["site"]: float(row["auc"]) for row in rows_of("run/sites.csv") if row["round"] == "10"}
    assert last == pytest.approx({name: expected[name]["auc"] for name in HOSPITALS})
    for name in HOSPITALS:
        torch.testing.assert_close(*(load_file(model_of(Path(run))) for run in (f"runs/{name}", "run")), rtol=0, atol=0)
        assert [row["round"] for row in metrics(f"runs/{name}")] == [0, 10]
    if compare:
        for row in rows_of(f"{simulated}/baselines.csv")[:-1]:
            (own,) = rows_of(f"runs/{row['client']}/baselines.csv")
            assert float(own["federated"]) == pytest.approx(float(row["federated"]))
        for run in ("runs/va", "run", simulated):
            assert (
                main(["predict", run, str(SHARED / "heart/processed.va.data"), "--out", f"{Path(run).name}.csv"]) == 0
            )
        scores = [[float(row["score"]) for row in rows_of(f"{name}.csv")] for name in ("va", "run", simulated)]
        assert scores[0] == scores[1] == pytest.approx(scores[2], abs=1e-4)


def test_killed_processes_and_a_cut_link_leave_the_model_as_it_would_have_been(programs):
    words = ["--algorithm", "CODASCA", "--rounds", 16, "--eval-every", 2, "--checkpoint-every", 4]
    words += ["--checkpoint-time", 0]
    serve(programs, *words, out="unbroken")
    for name in HOSPITALS:
        join(programs, name, "--out", f"unbroken-{name}")
    programs.finish()

    def run_until(round):
        Path("hold").write_text(str(round))
        wait_until(Path(f"held-at-{round}").exists)

    quick = [children.quick_to_give_up]
    Path("hold").write_text("0")
    serve(programs, *words, changes=quick)
    for name in HOSPITALS:
        join(programs, name, changes=quick + [children.holding] * (name == "va"))
    run_until(3)
    programs.kill("hungarian")
    join(programs, "hungarian", changes=quick)
    run_until(7)  # Three rounds past the checkpoint, which the sites must take back.
    programs.kill("serve")
    serve(programs, *words, changes=quick)
    run_until(10)
    assert "Resuming from round 4" in log("serve")
    losses = log("cleveland").count("Lost the connection")
    ip("serve", "link set cleveland down")
    Path("hold").write_text("99")
    wait_until(lambda: log("cleveland").count("Lost the connection") > losses)
    ip("serve", "link set cleveland up")
    programs.finish()

    assert_same_run("run", "unbroken")
    assert Path("run/sites.csv").read_text() == Path("unbroken/sites.csv").read_text()
    assert metrics("runs/va") == metrics("unbroken-va")
    assert len(list(Path("runs/va/states").iterdir())) <= 4
