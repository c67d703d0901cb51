"""What the guides to one's own parts, and to compressed and personal updates, promise. All rows are synthetic."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from torch import nn

from fedminimax import Config, InputError, load, train
from fedminimax.cli import main
from fedminimax.config.code_digests import digest_of
from fedminimax.training.build import read_data
from tests.datasets import rows
from tests.distributed.test_patience import on_three_ranks  # noqa: F401 - a fixture
from tests.support import CHECKOUT, assert_same_run, build, play, write_clients

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short")

CLIENTS = {name: rows(size, size) for name, size in (("east", 30), ("north", 50), ("west", 80))}
QUICK = {"dataset": CLIENTS, "task": "classify", "algorithm": "FedAvg", "local_steps": 1, "primal_lr": 0.1, "rounds": 2}
PARTS = """
import torch

def rule(replies, f):
    return replies.mean(0)

def attack(honest, own, factor, rng):
    return torch.as_tensor(rng.normal(scale=1e-3, size=own.shape)).to(own)

def deal(labels, clients, rng):
    return rng.permutation(len(labels)) % clients
"""


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def test_the_draws_of_ones_own_parts_are_the_same_after_a_resume():
    Path("own.py").write_text(PARTS)
    settings = QUICK | {"attack": "own.py:attack", "byzantine": 1, "partition": "own.py:deal", "clients": 4}
    train(Config(**settings, eval_every=1, out="whole"))
    for rounds in (1, 2):
        train(Config(**settings | {"rounds": rounds}, eval_every=1, out="resumed"))
    assert_same_run("resumed", "whole")


@pytest.mark.parametrize(
    ("part", "name", "more"),
    [("aggregator", "rule", {"strata": False}), ("attack", "attack", {"byzantine": 1}), ("compress", "TopSigns", {})],
)
def test_a_run_is_not_resumed_once_such_a_part_has_changed(part, name, more):
    source = (CHECKOUT / "examples/compressor.py").read_text() + PARTS
    Path("own.py").write_text(source)
    settings = QUICK | more | {part: f"own.py:{name}", "out": "run"}
    train(Config(**settings))
    Path("own.py").write_text(f"{source}\nRATE = 2\n")
    with pytest.raises(InputError, match=f"the code of --{part} has changed"):
        train(Config(**settings | {"rounds": 3}))


def test_an_installed_library_is_no_part_of_ones_code(monkeypatch):
    digests = {}
    for folder in ("site-packages", "mine"):
        Path(folder).mkdir()
        file = Path(folder, f"layers_{len(folder)}.py")
        file.write_text("WIDTH = 1\n")
        monkeypatch.syspath_prepend(Path(folder).absolute())
        __import__(file.stem)
        before = digest_of(f"{file.stem}:WIDTH")
        file.write_text("WIDTH = 2\n")
        digests[folder] = before == digest_of(f"{file.stem}:WIDTH")
    assert digests == {"site-packages": True, "mine": False}


def test_the_ranks_of_a_node_share_plain_arrays_that_one_of_them_reads(on_three_ranks):  # noqa: F811
    dataset, calls = read_data(Config(dataset=write_clients())), []
    ranks = on_three_ranks(lambda: calls.append(1) or dataset)
    assert ([rank.result().digest() for rank in ranks], len(calls)) == ([dataset.digest()] * 3, 1)


def test_downloads_and_buffers_stay_whole():
    whole, small = (build(**QUICK | {"rounds": 1}, model=network(), compress=each) for each in ("", "topk:0.05"))
    play(whole), play(small)
    assert small.server.ledger.bytes_down == whole.server.ledger.bytes_down
    assert small.server.ledger.bytes_up < whole.server.ledger.bytes_up
    torch.testing.assert_close(small.server.buffers, whole.server.buffers)


def test_an_error_takes_as_much_memory_as_the_vector_and_none_is_kept_without_feedback():
    kept, none = (build(**QUICK, compress="topk:0.05", error_feedback=each) for each in (True, False))
    assert (kept.worker.store.blank.numel(), none.worker.store.blank.numel()) == (kept.engine.game.size, 0)


def test_compression_follows_the_noise_and_costs_no_epsilon():
    """Noise that came after it would move every weight."""
    private = QUICK | {"rounds": 1, "dp": "client", "epsilon": 3, "privacy_seed": "test", "statistics_epsilon": 0}
    whole, small = (build(**private, compress=each) for each in ("", "topk:0.05"))
    start = whole.engine.game.read()[0]
    assert (play(whole).z != start).all()
    assert 0 < (play(small).z != start).sum() <= len(CLIENTS) * np.ceil(0.05 * len(start))
    assert small.server.budget.multipliers == whole.server.budget.multipliers
    assert small.server.figures()["epsilon"] == whole.server.figures()["epsilon"]


def test_the_shared_model_has_the_mean_of_the_clients_layers_by_their_rows():
    settings = QUICK | {"model": network(), "personal": "head", "fine_tune_steps": 0}
    shared = train(Config(**settings, out="run")).model[3].weight
    heads, sizes = load_file("run/personal.safetensors")["3.weight"], torch.tensor(build(**settings).partition.sizes)
    assert not torch.allclose(heads[0], heads[1])
    torch.testing.assert_close(shared, torch.tensordot(sizes / sizes.sum(), heads, 1))


def test_twenty_last_steps_move_the_personal_layers_or_else_the_whole_model():
    assert Config(personal="head").fine_tune_steps == 20
    for out, how, moves_body in (("heads", {"personal": "head"}, False), ("whole", {"fine_tune_steps": 2}, True)):
        shared = train(Config(**QUICK, model=network(), out=out, **how)).model
        own = load(out, model=network(), client="east").network
        assert not torch.equal(own[3].weight, shared[3].weight)
        assert torch.equal(own[0].weight, shared[0].weight) != moves_body


def test_predict_and_evaluate_take_a_clients_model():
    """The client's labels are the reverse of the others', so its own head ranks its rows otherwise."""
    x, y = CLIENTS["east"]
    y = 1 - y
    train(Config(**QUICK | {"dataset": CLIENTS | {"east": (x, y)}}, personal="head", out="run"))
    np.savez("east.npz", x=x, y=y)
    assert main(["predict", "run", "east.npz", "--client", "east", "--out", "own.csv"]) == 0
    own = pl.read_csv("own.csv")
    scores = load("run", client="east").network(x).diff()[:, 0]
    assert own["score"].to_list() == pytest.approx(scores.tolist(), abs=1e-5)
    words = ["run", "east.npz", "--client", "east", "--rows", "all", "--resamples", "100", "--out", "judged"]
    assert main(["evaluate", *words]) == 0
    (figures,) = json.loads(Path("judged/evaluation.json").read_text())["figures"]
    assert figures["auc"] == pytest.approx(roc_auc_score(y, own["score"]))
