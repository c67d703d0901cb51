"""A short run of each task on a GPU, on synthetic rows, beside the same run on the processor."""

import numpy as np
import pytest
import torch

import fedminimax
from fedminimax import Config, train
from fedminimax.compute import graphs
from fedminimax.config.catalog import TASKS
from fedminimax.models.ensemble import table_ensemble
from fedminimax.models.tabular import table_net
from fedminimax.tasks import adversary
from tests.support import TO_ROUNDING, build, gap, needs_gpus, play_without_waiting, weights

pytestmark = [needs_gpus(1), pytest.mark.filterwarnings("error:.*does not have a deterministic implementation")]

SHORT = {"rounds": 2, "local_steps": 2, "clients": 2, "batch_size": 8, "charts": False}
# So few rows would get no knots by default.
EMBEDDED = {"model_args": {"knots": 4}}
# Their passes may weigh rows by the client that has them, which a graph cannot.
BY_CLIENT = {"fair", "constrained"}


def arrays(real_valued=False):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 4)).astype(np.float32)
    y = x[:, 0] + x[:, 2] + rng.normal(size=80)
    np.savez("rows.npz", x=x, y=y if real_valued else y > 0)
    return "rows.npz"


def images():
    pytest.importorskip("torch_fidelity")
    rng = np.random.default_rng(0)
    np.savez("images.npz", x=rng.integers(256, size=(40, 1, 8, 8), dtype=np.uint8), y=np.arange(40) % 2)
    return "images.npz"


def table():
    polars = pytest.importorskip("polars")
    rng = np.random.default_rng(0)
    income, age = rng.normal(size=(2, 200))
    columns = {"income": income, "group": rng.choice(["a", "b"], 200), "age": age}
    polars.DataFrame(columns | {"good": (income > rng.normal(size=200)).astype(int)}).write_csv("table.csv")
    return "table.csv"


def embedding(input_shape, outputs):
    """The network for tables, on a machine that may have no table reader."""
    return table_net(input_shape, outputs, hidden=8, knots=4, numbers=[0, 2, 3])


def ensemble(input_shape, outputs):
    return table_ensemble(input_shape, outputs, hidden=8, knots=4, pieces=8, numbers=[0, 2, 3])


SETTINGS_OF = {
    "auc": lambda: {"dataset": table(), **EMBEDDED},
    "gan": lambda: {"dataset": images(), "model": "small-gan", "width": 4, "score_samples": 20},
    "robust": lambda: {"dataset": arrays(), "radius": 0.1},
    "fair": lambda: {"dataset": arrays()},
    "constrained": lambda: {"dataset": table(), "constraint": "demographic_parity", "protected": "group"},
    "classify": lambda: {"dataset": arrays(), "model": embedding},
    "regress": lambda: {"dataset": arrays(real_valued=True), "model": ensemble},
    "saddle": lambda: {},
}


@pytest.mark.parametrize("task", TASKS.names)
def test_a_task_gives_the_processors_model_with_and_without_graphs(task, monkeypatch):
    monkeypatch.setattr(adversary, "ATTACK_STEPS", 2)
    monkeypatch.setattr(graphs, "PASSES_BEFORE_RECORDING", 1)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    settings = {"task": task, **SHORT, **SETTINGS_OF[task]()}

    train(Config(**settings, device="cpu", out="cpu"))
    train(Config(**settings, device="cuda", out="gpu"))
    assert not replays
    train(Config(**settings, device="cuda", cuda_graphs=True, out="graphs"))

    assert replays or task in BY_CLIENT
    assert gap(weights("gpu"), weights("cpu")) < TO_ROUNDING
    assert gap(weights("graphs"), weights("cpu")) < TO_ROUNDING


@pytest.mark.filterwarnings("ignore:.*falls short")
@pytest.mark.parametrize(("rows", "model"), [(table, "table-chain"), (table, "dense-gan"), (arrays, "point-gan")])
def test_a_generator_of_rows_is_the_processors_and_draws_on_a_gpu(rows, model, monkeypatch):
    pytest.importorskip("polars")
    monkeypatch.setattr(graphs, "PASSES_BEFORE_RECORDING", 1)
    settings = {"task": "gan", "dataset": rows(), "model": model, "score_samples": 50, **SHORT}
    train(Config(**settings, device="cpu", out="cpu"))
    train(Config(**settings, device="cuda", cuda_graphs=True, out="gpu"))
    assert gap(weights("gpu"), weights("cpu")) < TO_ROUNDING
    assert len(fedminimax.load("gpu", device="cuda").sample(5)) == 5


def test_a_round_on_embedded_numbers_never_waits_for_the_gpu():
    parts = build(**SHORT, dataset=arrays(), model=embedding, primal_lr=0.05, device="cuda")
    assert play_without_waiting(parts).z.isfinite().all()


@pytest.mark.filterwarnings("ignore:.*falls short")
def test_a_model_predicts_on_a_gpu_as_on_the_processor():
    rows = table()
    train(Config(**SHORT, **EMBEDDED, dataset=rows, device="cpu", out="run"))
    models = [fedminimax.load("run", device=device) for device in ("cuda", "cpu")]  # `load` imports polars.
    on_gpu, on_processor = (model.predict(rows)["score"] for model in models)
    np.testing.assert_allclose(on_gpu, on_processor, atol=TO_ROUNDING)
