import numpy as np
import pytest
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

from fedminimax import Config, InputError, train
from fedminimax.models.classifiers import mlp
from fedminimax.training.build import read_data
from tests.support import metrics, status


def validation_auc(config, file):
    network, rows = mlp((1, 8, 8), 2, hidden=64), read_data(config).validation
    network.load_state_dict(load_file(file))
    return roc_auc_score(rows.labels == 8, network(rows.values).diff().detach())


@pytest.mark.slow
def test_training_stops_when_validation_stops_improving_and_keeps_the_best():
    config = Config(partition="iid", validation_share=0.2, patience=2, eval_every=3, rounds=500, out="run")
    curve = [row["val_auc"] for row in train(config).metrics]
    best = int(np.argmax(curve))
    assert len(curve) == best + 3
    assert {"state": "finished", "best_round": 3 * best, "round": 3 * best + 6}.items() <= status("run").items()
    assert validation_auc(config, "run/best.safetensors") == pytest.approx(curve[best])
    assert validation_auc(config, "run/model.safetensors") == pytest.approx(curve[-1])
    assert len(train(config).metrics) == len(curve) < len(train(config.replace(patience=3)).metrics)


def test_a_gans_best_is_its_lowest_validation_fid(shared_cache, monkeypatch):
    # So early, the classes that a generator seems to cover are a matter of chance, and with them a collapse.
    monkeypatch.setattr("fedminimax.tasks.gan.Gan.relapse", lambda *_: "")
    train(Config(task="gan", validation_share=0.1, rounds=20, eval_every=10, score_samples=100, out="run"))
    rows = metrics("run")
    assert status("run")["best_round"] == min(rows, key=lambda row: row["val_fid"])["round"]
    assert len({row["val_fid"] for row in rows}) == 3
    assert all(row["val_fid"] != row["fid"] for row in rows)


def test_patience_needs_validation_rows():
    with pytest.raises(InputError, match="--validation-share"):
        train(Config(patience=3))
