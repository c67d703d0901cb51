import csv
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image
from scipy.special import expit, softmax
from sklearn.metrics import roc_auc_score

from benchmarks.can_traffic import traffic, write_log
from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.inference.trained import load
from fedminimax.inference.writing import write_csv
from tests.inference.runs import numbers, predicted, set_facts, trained, write_customers, write_pixels
from tests.support import NETWORKS, SHARED, needs_shared, write_clients


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_tables_scores_give_the_runs_auc_without_its_training_data(quantize, capsys):
    data, test = write_customers("train.csv", 300, seed=0), write_customers("test.csv", 200, seed=1)
    result = trained(dataset=data, test_data=test, quantize=quantize)
    Path(data).unlink()
    columns = predicted(test, run=shutil.move("run", "moved"))
    auc = roc_auc_score(np.array(columns["y"]) == "yes", numbers(columns["score"]))
    assert auc == pytest.approx(result.metrics[-1]["auc"], abs=1e-12)
    own = [",".join(row) for row in zip(*list(columns.values())[:4], strict=True)]
    assert [",".join(list(columns)[:4]), *own] == ["age,input_score,job,y", *Path(test).read_text().splitlines()[1:]]
    assert "'score' is written as 'input_score'" in capsys.readouterr().err


@needs_shared
def test_libsvm_rows_are_scored_in_order():
    lines = (SHARED / "tables/phishing.libsvm").read_text().splitlines(keepends=True)
    for name, part in (("train.libsvm", lines[:500]), ("test.libsvm", lines[500:800])):
        Path(name).write_text("".join(part))
    result = trained(dataset="train.libsvm", test_data="test.libsvm", positive=[1])
    auc = roc_auc_score([float(line.split()[0]) for line in lines[500:800]], numbers(predicted("test.libsvm")["score"]))
    assert auc == pytest.approx(result.metrics[-1]["auc"], abs=1e-12)


def test_scores_are_log_odds_that_do_not_tie_where_probabilities_would():
    layer = trained(dataset=write_clients(), model="linear", scale_inputs=False).model[1]
    x = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32) * 1e5
    np.savez("far.npz", x=x)
    outputs = x @ layer.weight.detach().numpy().T + layer.bias.detach().numpy()
    scores = numbers(predicted("far.npz")["score"])
    np.testing.assert_allclose(scores, outputs[:, 1] - outputs[:, 0], rtol=1e-4)
    assert len(set(expit(scores))) < 5 < len(set(scores)) == 50


@pytest.mark.parametrize(
    ("positive", "names"),
    [(["b"], ["not b", "b"]), (["a", "b", "c"], ["d", "not d"]), (["a", "b"], ["negative", "positive"])],
)
def test_a_decision_adds_a_probability_and_a_prediction(positive, names):
    write_pixels(labels="abcd")
    trained(dataset="pixels.npz", task="classify", positive=positive, model="linear")
    set_facts(decision=None)
    plain = predicted("pixels.npz")
    assert list(plain) == ["row", "score"]
    probability = expit(0.5 * numbers(plain["score"]) - 1)
    threshold = float(np.median(probability))
    set_facts(decision={"positive": positive, "slope": 0.5, "intercept": -1, "threshold": threshold})
    columns = predicted("pixels.npz")
    np.testing.assert_allclose(numbers(columns["probability"]), probability)
    assert columns["prediction"] == [names[int(each >= threshold)] for each in probability]


def test_many_classes_from_a_folder_of_images_and_from_an_archive():
    x, y = write_pixels()
    result = trained(dataset="pixels.npz", task="classify")
    Path("new/deeper").mkdir(parents=True)
    for index, image in enumerate(x):
        Image.fromarray(image.transpose(1, 2, 0)).save(f"new/deeper/{index:02}.png")
    expected = softmax(result.model(torch.from_numpy(x) / 127.5 - 1).detach().numpy(), axis=1)
    for file in ("pixels.npz", "new"):
        columns = predicted(file)
        found = numbers([columns[f"probability_{label}"] for label in ("=owl", "cat", "dog")]).T
        np.testing.assert_allclose(found, expected, atol=1e-6)
        np.testing.assert_allclose(numbers(columns["score"]), expected.max(1), atol=1e-6)
        assert np.mean(np.char.lstrip(columns["prediction"], "'") == y) == result.metrics[-1]["accuracy"]
    assert columns["file"][7] == "deeper/07.png"


def test_each_frame_gets_the_score_of_its_window_with_or_without_flags():
    write_log(traffic(4000), "log.csv")
    trained(dataset="log.csv", window=8, model_args="width=4")
    lines = Path("log.csv").read_text().splitlines()[:20]
    Path("new.csv").write_text("\n".join(lines))
    Path("end.csv").write_text("\n".join(line[:-2] for line in lines[-8:]))
    columns = predicted("new.csv")
    assert [",".join(row).replace(" ", ",") for row in zip(*list(columns.values())[:5], strict=True)] == lines
    assert columns["window"] == list("0" * 8 + "1" * 8 + "2" * 4)
    assert len(set(columns["score"])) == 3
    assert numbers(predicted("end.csv")["score"]) == pytest.approx(float(columns["score"][-1]), abs=1e-5)


def test_cells_that_a_spreadsheet_would_run_stay_text():
    dangerous = ["=1+1", "+A1", "-1+A1", "@SUM(A1)", "\tx", "\rx", " =1", "-2-3", "-1\n=1"]
    harmless = ["-1", "-1.5e-3", "-1,234.5", "+7", "-5%", "a=b", 'say "hi", then']
    cells = dangerous + harmless
    write_csv(pl.DataFrame({"=head": cells, "-1": -np.ones(len(cells)), "^a.*$": cells}), Path("out.csv"))
    with Path("out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=head", "-1", "^a.*$"]
    assert rows == [[cell, "-1.0", cell] for cell in ["'" + cell for cell in dangerous] + harmless]


def test_a_second_model_file_opens_from_python():
    result = trained(dataset=write_clients(), model="mlp")
    set_facts(decision=None)
    shutil.move("run/model.safetensors", "run/best.safetensors")
    state = torch.random.get_rng_state()
    model = load("run/best.safetensors")
    assert torch.equal(torch.random.get_rng_state(), state)
    torch.testing.assert_close(model.network.state_dict(), result.model.state_dict(), rtol=0, atol=0)
    assert (model.classes, model.settings["rounds"], model.network.training) == (("0", "1"), 3, False)
    assert model.predict("clients.npz").shape == (43, 2)
    with pytest.raises(InputError, match="Did you mean delimiter"):
        model.predict("clients.npz", delimeter=";")


def test_bad_input_gets_one_message_and_harms_no_file(capsys):
    x, _ = write_pixels()
    trained(dataset="pixels.npz", rounds=0)
    set_facts(input_dtype="uint8")
    trained(task="saddle", rounds=0, out="saddle")
    for copy in ("future", "changed"):
        shutil.copytree("run", copy)
    set_facts("future/model.safetensors", format=99)
    config = Path("changed/config.toml")
    config.write_text(config.read_text().replace('"mlp"', f'"{NETWORKS}:gone"'))
    np.savez("floats.npz", x=x / 1.0)
    np.savez("small.npz", x=x[..., :5])
    os.link(write_customers("rows.csv", 5, seed=0), "same.csv")
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for words, message in {
        "predict nowhere pixels.npz": "is not a run folder",
        "predict run/best.safetensors pixels.npz": "if its validation rows",
        "predict saddle pixels.npz": "has no network",
        "predict future pixels.npz": "Upgrade fedminimax",
        "predict changed pixels.npz": "defines no 'gone'",
        "predict run missing.npz": "does not exist",
        "predict run rows.csv": "trained on images or arrays",
        "predict run floats.npz": "trained on uint8",
        "predict run small.npz": "has shape (3, 8, 5)",
        "predict run rows.csv --out same.csv": "would replace the input",
        "predict run pixels.npz --out run/metrics.csv": "a file of the run",
        "predict run pixels.npz --out rows.csv/scores.csv": "cannot write",
        "export run --out run/model.safetensors": "ends in .onnx",
    }.items():
        capsys.readouterr()
        assert main(words.split()) == 2
        error = capsys.readouterr().err
        assert message in error
        assert re.fullmatch("(warning: the model of round 0 falls short.*\n)?error: .*\n", error)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == files


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_neither_a_model_nor_its_rows_are_unpickled():
    trained(dataset=write_clients(), rounds=1)
    np.savez("objects.npz", x=np.array([MakesAFolder()]))
    assert main(["predict", "run", "objects.npz"]) == 2
    torch.save(MakesAFolder(), "run/model.safetensors")
    assert main(["predict", "run", "clients.npz"]) == main(["export", "run"]) == 2
    assert not Path("unpickled").exists()


def test_a_linear_models_reason_is_its_weight_times_the_distance_from_the_mean():
    x = np.random.default_rng(0).normal(size=(200, 2)) * [1, 30] + [5, 100]
    pl.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": x[:, 0] > 5}).write_csv("train.csv")
    pl.DataFrame({"a": [5.0, 6], "b": [100.0, 90], "y": [True, False]}).write_csv("test.csv")
    trained(dataset="train.csv", test_data="test.csv", validation_share=0, model="linear", scaling="standard")
    a, b = x.mean(0)
    pl.DataFrame({"a": [a, a + 2, a, a + 2], "b": [b, b, b - 9, b - 9]}).write_csv("new.csv")
    columns = predicted("new.csv", "--reasons", "2")
    scores = numbers(columns["score"])
    effects = {columns[f"reason_{place}"][-1]: float(columns[f"effect_{place}"][-1]) for place in (1, 2)}
    assert effects == pytest.approx({"a": scores[1] - scores[0], "b": scores[2] - scores[0]}, abs=1e-5)
    assert abs(float(columns["effect_1"][-1])) >= abs(float(columns["effect_2"][-1]))


@pytest.mark.parametrize("task", ["classify", "fair"])
def test_a_model_without_a_calibration_makes_the_calls_that_its_report_has(task):
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = (x[:, 0] + x[:, 1] > 0).astype(int)
    rows = {"train": {"x": x[:100], "y": y[:100]}, "test": {"x": x[100:], "y": y[100:]}}
    settings = {"dataset": rows, "task": task, "model": "linear", "clients": 2, "rounds": 2, "validation_share": 0}
    train(Config(**settings, out="run"))
    called = load("run").predict(x[100:])["prediction"].cast(int).to_numpy()
    report = json.loads(Path("run/report.json").read_text())
    assert report["test"]["sensitivity"] == pytest.approx(called[y[100:] == 1].mean())
    assert report["test"]["specificity"] == pytest.approx(1 - called[y[100:] == 0].mean())

    # A threshold of one half might break this limit, so a private run estimates one.
    noisy = {"validation_share": 0.2, "dp": "example", "epsilon": 0.5, "privacy_seed": "1"}
    train(Config(**settings | noisy, max_fpr=0.01, out="limited"))
    called = load("limited").predict(x[100:])["prediction"].cast(int).to_numpy()
    assert called[y[100:] == 0].mean() < 0.1
    assert json.loads(Path("limited/report.json").read_text())["estimated"]
