"""Images without classes are scored cheaply during training, and by Inception once."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fedminimax import Config, train
from fedminimax.cli import main
from fedminimax.metrics import inception
from fedminimax.metrics.image_scores import INCEPTION_CLASSES, FeatureSpec
from fedminimax.training.trainer import Trainer
from tests.support import metrics, status

RUN = {"task": "gan", "model": "small-gan", "width": 4, "dataset": "images.npz", "clients": 2, "partition": "iid"}
RUN |= {"rounds": 2, "eval_every": 1, "local_steps": 1, "score_samples": 20, "charts": False, "out": "run"}


@pytest.fixture(autouse=True)
def images():
    pixels = np.random.default_rng(0).integers(256, size=(100, 1, 8, 8), dtype=np.uint8)
    np.savez("images.npz", x=pixels[:60], y=np.zeros(60), x_test=pixels[60:], y_test=np.zeros(40))


@pytest.fixture
def passes(monkeypatch):
    """Puts a quick network in Inception's place, and has the size of each batch that it sees."""
    sizes = []

    class StandIn(nn.Module):
        def forward(self, pixels):
            sizes.append(len(pixels))
            # Its FIDs are so low that no later one by another network would beat them.
            return pixels.flatten(1)[:, :4] / 1e6, torch.zeros(len(pixels), INCEPTION_CLASSES)

    monkeypatch.setattr(inception, "Inception", lambda path: StandIn())
    monkeypatch.setattr(inception, "weights_path", lambda given, cache_dir: Path(given))
    return sizes


def report(folder="run"):
    return json.loads(Path(folder, "report.json").read_text())


def test_inception_is_announced_and_sees_only_the_finished_model_and_every_score_names_its_network(passes, capsys):
    train(Config(**RUN, baselines=True))
    assert sum(passes) == 20 + 20
    shown = capsys.readouterr().out
    assert shown.index("which takes about 1 minute for 40 images") < shown.index("round 0/2")
    scores = [line for line in shown.splitlines() if "fid " in line]
    assert [line for line in scores if "by random network" not in line] == [s for s in scores if "by Inception" in s]
    assert {line.split()[0] for line in scores} >= {"round", "Finished", "Final", "pooled:", "test_fid"}

    assert main(["card", "run", "--out", "card.html"]) == 0
    page = Path("card.html").read_text()
    assert report()["final_scores"]["scored_with"] in page
    assert "They are by random network" in page

    train(Config(out="run"))
    assert sum(passes) == 20 + 20


def test_a_run_that_is_stopped_early_does_not_wait_for_inception(passes):
    train(Config(**RUN, time_limit=1e-6))
    assert (status("run")["state"], passes) == ("interrupted", [])


def test_a_machine_without_inceptions_weights_keeps_its_run(capsys):
    train(Config(**RUN))
    assert status("run")["state"] == "finished"
    assert Path("run/model.safetensors").exists()
    assert "the model has no final scores" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("choice", "network"),
    [
        ({"feature_network": "random"}, "random network"),
        ({"feature_network": "inception"}, "Inception-v3"),
        ({"inception_weights": "images.npz"}, "Inception-v3"),
        ({"recipe": "published"}, "Inception-v3"),
    ],
)
def test_a_network_that_is_chosen_gives_all_the_scores(choice, network, passes, capsys):
    train(Config(**RUN | choice | {"rounds": 1}))
    assert status("run")["scored_with"].startswith(network)
    assert "final_scores" not in report()
    assert bool(passes) == ("Inception-v3 scores each evaluation" in capsys.readouterr().err)


def test_a_run_that_inception_has_scored_so_far_goes_on_and_compares_no_scores_across_the_change(passes, monkeypatch):
    with monkeypatch.context() as earlier_release:
        state_of = Trainer.state_dict
        earlier_release.setattr(FeatureSpec, "falls_to_inception", lambda *_, **__: False)
        earlier_release.setattr(Trainer, "state_dict", lambda self: _without(state_of(self), "yardstick"))
        train(Config(**RUN, validation_share=0.3))
    judged = []
    monkeypatch.setattr("fedminimax.tasks.Gan.relapse", lambda _, history: judged.append(history[0]["round"]) or "")
    for rounds in (3, 4):
        train(Config(out="run", rounds=rounds))
        if rounds == 3:
            assert "From round 3 on, the scores are by random network" in " ".join(status("run")["warnings"])
    assert metrics("run")[0]["val_fid"] < metrics("run")[-1]["val_fid"]
    assert judged == [3, 3]
    assert status("run")["best_round"] >= 3
    assert "before round 3, another network" in status("run")["scored_with"]
    assert "in round 0" not in (status("run")["shortfall"] or "")


def _without(state, name):
    return {key: value for key, value in state.items() if key != name}
