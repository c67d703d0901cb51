import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from fedminimax import Config, train
from fedminimax.cli import main
from fedminimax.data import read_dataset
from fedminimax.data.specs import DataSpec

pytestmark = pytest.mark.usefixtures("shared_cache")
QUICK = {"task": "gan", "rounds": 2, "score_samples": 200, "device": "cpu", "out": "run"}


def pixels(path):
    return np.asarray(Image.open(path))


def score(capsys, *words):
    capsys.readouterr()
    assert main(["score", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("conditional", [False, True])
def test_samples_as_a_grid_a_folder_and_an_archive_need_no_data(conditional):
    data = read_dataset(DataSpec.of(Config())).train
    np.savez("data.npz", x=data.values, y=data.labels)
    train(Config(**QUICK, dataset="data.npz", model="small-gan", conditional=conditional))
    Path("data.npz").unlink()
    shutil.move("run", "moved")

    for out in ("grid.png", "images", "images.npz"):
        assert main(["sample", "moved", "--count", "100", "--out", out, "--device", "cpu"]) == 0
    assert (pixels("grid.png") == pixels("moved/samples-000002.png")).all()
    archive = np.load("images.npz")
    assert (archive["x"][:, 0] == np.stack([pixels(path) for path in sorted(Path("images").iterdir())])).all()
    assert (archive["x"][12, 0] == pixels("grid.png")[9:17, 18:26]).all()
    assert archive["y"][12] == 2 * conditional
    assert main(["sample", "moved", "--seed", "1"]) == 0
    assert (pixels("samples.png") != pixels("grid.png")).any()


def test_a_run_its_samples_and_its_log_score_alike(capsys, monkeypatch):
    logged = train(Config(**QUICK)).metrics[-1]
    assert main(["sample", "run", "--count", "200", "--out", "images"]) == 0
    for words in (["run", "digits"], ["images", "digits", "--score-samples", "200"]):
        scores = score(capsys, *words)
        for name in ("fid", "inception_score", "precision", "recall"):
            assert scores[name] == pytest.approx(logged[name], rel=1e-3)
    assert 0 < score(capsys, "run", "run")["fid"] < logged["fid"] / 10
    monkeypatch.setattr("fedminimax.inference.image_comparison.read_dataset", reader := Mock(wraps=read_dataset))
    assert main(["score", "digits:test", "run"]) == 0
    assert "Scored with: classifier" in capsys.readouterr().out
    assert reader.call_count == 1


@pytest.mark.slow
def test_a_conditional_generator_draws_the_class_it_is_asked_for(capsys):
    train(Config(**{**QUICK, "rounds": 250, "conditional": True, "eval_every": 250}))
    assert main(["sample", "run", "--out", "images.npz"]) == 0
    archive, real = np.load("images.npz"), read_dataset(DataSpec.of(Config())).train
    distances = np.linalg.norm(
        archive["x"].reshape(100, 1, 64) / 127.5 - 1 - real.values.view(1, -1, 64).numpy(), axis=2
    )
    assert (real.labels.numpy()[distances.argmin(1)] == archive["y"]).mean() > 0.8


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sample run --count 0", "--count: expected"),
        ("sample run --count 20000", "a grid holds at most"),
        ("sample run --out a.jpg", ".png file"),
        ("sample run --out run", "is not empty"),
        ("sample auc", "has no generator"),
        ("sample cut", "is damaged"),
        ("sample unfinished", "when it finishes"),
        ("score run nowhere/", "does not exist"),
        ("score large.npz run", "Make --image-size fit both"),
        ("score . digits", "holds a run's own pictures"),
        ("score run:test digits", "holds a run's own pictures"),
        ("score run/partition.png digits", "a single file"),
        ("score large.npz large.npz --feature-network classifier", "two or more classes"),
    ],
)
def test_bad_input_gets_one_message(words, message, capsys):
    train(Config(**{**QUICK, "rounds": 0}))
    if "auc" in words:
        train(Config(rounds=0, out="auc"))
    for copy in ("cut", "unfinished"):
        shutil.copytree("run", copy)
    Path("cut/model.safetensors").write_bytes(b"\0" * 50)
    Path("unfinished/model.safetensors").unlink()
    np.savez("large.npz", x=np.zeros((20, 1, 16, 16)))
    capsys.readouterr()
    assert main(words.split()) == 2
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1
