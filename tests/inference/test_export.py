import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from benchmarks.can_traffic import traffic, write_log
from fedminimax.cli import main
from fedminimax.inference.trained import load
from tests.inference.runs import numbers, predicted, set_facts, trained, write_customers, write_pixels
from tests.support import CHECKOUT, write_clients

OWN_MODELS = """
import torch
from torch import nn

class Residual(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)
        self.rows, self.head = nn.Linear(8, 2), nn.Linear(48, outputs)

    def forward(self, x):
        return self.head(self.rows(x + self.norm(self.conv(x))).relu().view(x.size(0), -1))

class Moody(nn.Linear):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape[0], outputs)

    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)

class TwoFaced(Moody):
    def forward(self, x):
        return nn.Linear.forward(self, x) * (2 if torch.compiler.is_exporting() else 1)
"""


def exported(run="run"):
    assert main(["export", run, "--out", f"{run}.onnx"]) == 0
    content = Path(f"{run}.onnx").read_bytes()
    onnx.checker.check_model(content, full_check=True)
    assert bytes(CHECKOUT) not in content
    session = onnxruntime.InferenceSession(content)
    names = [output.name for output in session.get_outputs()]
    return lambda **feed: dict(zip(names, session.run(None, feed), strict=True))


def test_a_table_model_takes_raw_columns_and_answers_as_predict_does(capfd):
    trained(dataset=write_customers("train.csv", 300, seed=0), primal_lr=1, dual_lr=1)
    set_facts(decision={"positive": ["yes"], "slope": 2.0, "intercept": 0.5, "threshold": 0.4})
    Path("new.csv").write_text("job,age,score\na,79,2.5\nunseen,18,-2\nb,40,\n,33,0.1\n")
    expected = predicted("new.csv")
    capfd.readouterr()
    answers = exported()(
        age=np.array([79.0, 18, 40, 33]),
        input_score=np.array([2.5, -2, np.nan, 0.1]),
        job=np.array(["a", "unseen", "b", ""]),
    )
    for name in ("score", "probability"):
        np.testing.assert_allclose(answers[name], numbers(expected[name]), atol=1e-4, rtol=0)
    assert answers["prediction"].tolist() == expected["prediction"]
    assert expected["prediction"][:2] == ["yes", "no"]
    output, errors = capfd.readouterr()
    assert output.startswith("Wrote")
    assert "job: string [rows]" in output
    assert not errors


@pytest.mark.slow
def test_the_int8_detector_runs_in_integer_kernels_and_is_a_third_of_the_size():
    write_log(frames := traffic(32 * 300), "log.csv")
    feed = {
        "id": frames["id"].to_numpy().astype(np.int32).reshape(-1, 32),
        "length": frames["length"].to_numpy().astype(np.uint8).reshape(-1, 32),
        "data": frames.select("^byte.$").to_numpy().astype(np.uint8).reshape(-1, 32, 8),
    }
    for kind in ("none", "int8"):
        trained(dataset="log.csv", quantize=kind, out=kind)
        expected = numbers(predicted("log.csv", run=kind)["score"][::32])
        np.testing.assert_allclose(exported(kind)(**feed)["score"], expected, atol=1e-4, rtol=0)
        assert expected.std() > 1e-2
    assert Path("int8.onnx").stat().st_size <= Path("none.onnx").stat().st_size / 3

    weights = [tensor for tensor in onnx.load("int8.onnx").graph.initializer if len(tensor.dims) > 1]
    assert [tensor.data_type for tensor in weights] == [onnx.TensorProto.INT8] * 4
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimised.onnx"
    onnxruntime.InferenceSession("int8.onnx", options)
    operators = [node.op_type for node in onnx.load("optimised.onnx").graph.node]
    assert (operators.count("QLinearConv"), operators.count("QGemm")) == (3, 1)


@pytest.mark.slow
def test_a_users_int8_model_takes_bytes_and_names_one_of_many_classes():
    Path("own.py").write_text(OWN_MODELS)
    x, _ = write_pixels(labels=("cat", "dog", "Émeu"))
    trained(dataset="pixels.npz", task="classify", model="own.py:Residual", quantize="int8")
    set_facts(input_dtype="uint8")
    expected, answers = load("run").predict("pixels.npz"), exported()(pixels=x)
    np.testing.assert_allclose(answers["probabilities"], expected.select("^probability_.*$"), atol=1e-5, rtol=0)
    assert answers["prediction"].tolist() == expected["prediction"].to_list()


@pytest.mark.slow
def test_a_generator_draws_the_images_that_pytorch_draws(capsys):
    write_pixels()
    settings = {"model": "narrow-dcgan", "width": 4, "latent_size": 5, "score_samples": 10}
    generator = trained(dataset="pixels.npz", task="gan", conditional=True, **settings).model["generator"]
    noise, classes = torch.rand(6, 5) * 2 - 1, torch.arange(6) % 3
    expected = generator(torch.cat([noise, torch.eye(3)[classes]], 1)).detach().numpy()
    pixels = exported()(noise=noise.numpy(), **{"class": classes.numpy()})["pixels"]
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels, (expected + 1) * 127.5, atol=0.501)
    assert main(["sample", "run/model.safetensors"]) == 0
    assert main(["predict", "run", "pixels.npz"]) == 2
    assert "fedminimax sample" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "missing", "message"),
    [
        ({"model": "own.py:Moody"}, "", "branch neither on values"),
        ({"quantize": "int8"}, "", "has no ranges"),
        ({}, "onnxscript", 'pip install ".[onnx]"'),
    ],
)
def test_what_cannot_be_exported_gets_one_message(settings, missing, message, capfd, monkeypatch):
    Path("own.py").write_text(OWN_MODELS)
    trained(dataset=write_clients(), rounds=0, **settings)
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    capfd.readouterr()
    assert main(["export", "run"]) == 2
    output, errors = capfd.readouterr()
    assert message in errors
    assert (output, errors.count("\n"), list(Path().glob("*.onnx*"))) == ("", 1, [])


def test_a_file_that_differs_from_pytorch_comes_with_a_warning(capfd):
    Path("own.py").write_text(OWN_MODELS)
    trained(dataset=write_clients(), model="own.py:TwoFaced", rounds=1)
    assert main(["export", "run"]) == 0
    assert "onnxruntime differs from PyTorch" in capfd.readouterr().err
