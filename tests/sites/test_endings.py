"""What the coordinator refuses before it waits, what its sites hear when it ends, and what it reports of them."""

import json
import os
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest

from fedminimax import Config
from fedminimax.cli import main
from fedminimax.config.catalog import GANS, MODELS
from fedminimax.distributed.rank import Launch
from fedminimax.privacy import accounting
from fedminimax.runs.storage.contents import FolderSpec
from fedminimax.runs.storage.folder import RunFolder
from tests.sites.support import NAMES, children, invite, log, write_sites
from tests.support import wait_until

SITES = NAMES[:2]
OWN_CODE = """
from torch import nn

class Faint(nn.Linear):
    '''Its scores rank the rows, but fall into a bucket or two.'''

    def __init__(self, input_shape, outputs):
        assert len(input_shape) == 1
        super().__init__(input_shape[0], 1)

    def forward(self, x):
        return 0.002 * super().forward(x)
"""


class ListeningError(Exception):
    pass


@pytest.fixture(autouse=True)
def federation(monkeypatch):
    def listening(*_):
        raise ListeningError

    monkeypatch.setattr("fedminimax.sites.coordinator.listening.listening", listening)  # Only in this process.
    write_sites(SITES)
    invite(*SITES)
    Path("own.py").write_text(OWN_CODE)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model own.py:Feint", "Did you mean Faint?"),
        ("--model own.py:Faint --model-args depth=3", "unexpected keyword argument 'depth'"),
        ("--model dcgan", "cannot use --model dcgan"),
        ("--model-args hidden=many", "hidden"),
        ("--model timm/resnet18.a1_in1", "Did you mean resnet18.a1_in1k?"),
        ("--algorithm own.py:Faint", "must be a subclass of fedminimax.Algorithm"),
        ("--algorithm-args beta=2", "Check --algorithm-args"),
        ("--algorithm DRFA --task auc", "DRFA"),
        ("--task own.py:Faint", "must be a subclass of fedminimax.Task"),
        ("--task classify --loss hinge", "has no --loss hinge"),
        ("--task robust --threat pgd --radius 0", "Give a --radius"),
        ("--model four-conv --dp example --epsilon 3", "BatchNorm"),
        ("--init cut.safetensors", "is damaged"),
        ("--out busy --overwrite", "another run"),
    ],
)
def test_what_no_data_could_make_work_is_refused_before_listening(words, message, capsys, monkeypatch):
    monkeypatch.setattr("fedminimax.runs.storage.folder.SECONDS_TO_WAIT_FOR_LOCK", 0)
    Path("cut.safetensors").write_bytes(b"cut short")
    with closing(RunFolder(FolderSpec.of(Config(out="busy")), Launch())):
        assert main(["serve", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_extra_is_refused_before_listening(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    for cached in filter(lambda each: hasattr(each, "cache_clear"), vars(accounting).values()):
        cached.cache_clear()
    assert main(["serve", "--dp", "example", "--epsilon", "3"]) == 2
    assert "needs dp-accounting" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        *(f"--model {name}" for name in MODELS.names if name not in ("resnet34", "resnet50", "densenet121")),
        *(f"--task gan --model {name}" for name in GANS.names),
        "--model own.py:Faint --freeze bias",
        "--positive yes,maybe --patience 3 --augment true",
        "--task robust --model timm/vit_base_patch16_384",
    ],
)
def test_what_some_data_would_make_work_is_let_through(words):
    with pytest.raises(ListeningError):
        main(["serve", *words.split()])


def test_a_refusal_after_the_summaries_ends_the_sites_with_its_reason(programs):
    programs.serve("--positive", "maybe")
    for site in SITES:
        programs.join(site)
    assert [programs.status(name) for name in ("serve", *SITES)] == [2, 2, 2]
    reason = log("serve").rpartition("error: ")[2]
    assert "maybe" in reason
    assert all(f"the study has ended, since {reason}" in log(site) for site in SITES)


@pytest.mark.slow
def test_sites_hear_why_the_coordinator_stops_even_in_mid_round_and_go_on_when_it_is_back(programs):
    words = ["--rounds", 3, "--model", "own.py:Faint", "--primal-lr", 0.01, "--algorithm", "Local_SGDA"]
    Path("hold").write_text("1")
    programs.serve(*words)
    for site, changes in zip(SITES, ([children.holding], []), strict=True):
        programs.join(site, "--model", "own.py:Faint", changes=changes)
    wait_until(Path("held-at-1").exists)
    os.kill(programs.running["serve"].pid, signal.SIGTERM)
    assert programs.status("serve") == 128 + signal.SIGTERM
    Path("hold").write_text("99")
    for site in SITES:
        programs.wait_for(site, "The coordinator has stopped: it got SIGTERM. Waiting for it to go on")

    programs.serve(*words, "--time-limit", 0.001, listen=programs.address)
    assert programs.status("serve") == 0
    for site in SITES:
        programs.wait_for(site, "The coordinator has stopped: it has reached its --time-limit")
    programs.serve(*words, "--time-limit", 0, listen=programs.address)
    programs.finish()


@pytest.mark.slow
def test_a_sites_auc_and_interval_are_its_own_also_where_buckets_cannot_tell_its_rows_apart(programs):
    programs.serve("--rounds", 1, "--model", "own.py:Faint", "--primal-lr", 0.01)
    for site in SITES:
        programs.join(site, "--model", "own.py:Faint")
    programs.finish()
    report = json.loads(Path("run/report.json").read_text())
    for site in SITES:
        own = json.loads(Path(f"runs/{site}/report.json").read_text())["test"]
        assert all(report["clients"][site][name] == own[name] for name in ("auc", "auc_interval"))
    for figures in (report["test"], *report["clients"].values()):
        assert figures["auc_interval"][0] <= figures["auc"] <= figures["auc_interval"][1]
