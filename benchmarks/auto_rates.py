"""The automatic rate against the best of five fixed ones: python -m benchmarks.auto_rates FOLDER

FOLDER holds heart/, mnist/, tables/ and cifar10-sample.tar.gz. The fixed runs play the same game and keep the same
average, so only the rate differs. The best of them is chosen on validation rows, and both are judged on the test rows.
"""

import argparse
import contextlib
import io
import json
import math
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.options import parse
from benchmarks.runs import parallel_map, table
from fedminimax import Config, DivergedError, train

# The middle one of a cell's five fixed rates is its own.
MULTIPLES = (0.1, 0.3, 1, 3, 10)
RESNET, CIFAR = "timm/resnet18.a1_in1k", "cifar10-sample"
INPUTS = Path(__file__).with_name("rate_inputs.py")
EXAMPLES = Path(__file__).parents[1] / "examples"
METRICS = ("auc", "robust_accuracy", "worst_accuracy", "accuracy", "r2")


class Cell(NamedTuple):
    data: str
    split: str
    model: str
    algorithm: str
    steps: int
    rounds: int
    middle_rate: float = 0.1
    task: str = "auc"
    more: dict[str, Any] = {}  # noqa: RUF012 - never changed


class Outcome(NamedTuple):
    metric: str
    test: float
    merit: float
    seconds: float


DATA: dict[str, dict[str, Any]] = {
    "digits": {"dataset": "digits", "validation_share": 0.2},
    "Fashion-MNIST": {"dataset": "fashion-mnist", "validation_share": 0.05},
    "MNIST": {"dataset": "mnist", "validation_share": 0.05},
    "CIFAR sample": {"dataset": CIFAR, "validation_share": 0.15},
    "bank": {"dataset": "tables/bank.csv", "validation_share": 0.2},
    "adult": {"dataset": "tables/adult-train.csv.gz"},
    "mammography": {"dataset": "tables/mammography.csv", "validation_share": 0.2},
    "phishing": {"dataset": "tables/phishing.libsvm"},
    "heart": {"dataset": "heart", "positive": "1,2,3,4", "validation_share": 0.2, "baselines": False},
    "docstrings": {"dataset": f"{INPUTS}:docstrings", "validation_share": 0.2, "clients": 14, "clients_per_round": 4},
    "diabetes": {"dataset": f"{INPUTS}:diabetes", "validation_share": 0.2, "clients": 4},
}
SPLITS: dict[str, dict[str, Any]] = {
    "iid": {"partition": "iid"},
    "one class each": {"partition": "label"},
    "Dirichlet": {"partition": "dirichlet"},
    "unequal sizes": {"partition": "quantity"},
    "by job": {"client_column": "job"},
    "by education": {"client_column": "4"},
    "by hospital": {},
}
MODELS: dict[str, dict[str, Any]] = {
    "linear": {"model": "linear"},
    "MLP": {"model": "mlp", "model_args": {"hidden": 64}},
    "deep MLP": {"model": "mlp", "model_args": {"hidden": [64, 64, 64]}},
    "LeNet": {"model": "lenet"},
    "CIFAR net": {"model": "cifar-net"},
    "pretrained": {"init": RESNET, "clients": 2, "batch_size": 24},
    "frozen pretrained": {"init": RESNET, "freeze": "backbone", "clients": 2, "batch_size": 24},
    "LoRA": {"model": f"{INPUTS}:lora", "batch_size": 8},
    "transformer": {"model": f"{INPUTS}:Transformer"},
}
UNBOUNDED = {"radius": 0, "perturbation_penalty": 0.15}
FULL_BATCHES = {"batch_size": 1000, "clients": 4}
# A task of one's own is not averaged unless it asks.
OWN_TASK = {"primal_lr": "auto", "ema": 0.99}
ANIMALS = {"positive": "bird,cat,deer,dog,frog,horse"}
# The rule was shaped on most of these, so they are no test on unseen data.
CELLS = [
    Cell("digits", "one class each", "MLP", "CODASCA", 12, 100),
    Cell("digits", "one class each", "MLP", "CDMA_ONE", 12, 100),
    Cell("digits", "one class each", "deep MLP", "CDMA_NC", 12, 100, 0.3),
    Cell("digits", "one class each", "linear", "CODASCA", 12, 100),
    Cell("digits", "one class each", "MLP", "CODASCA", 50, 50),
    Cell("digits", "one class each", "MLP", "AFL", 1, 100, 0.3),
    Cell("digits", "one class each", "MLP", "Extra_Step_Local_SGD", 12, 100, 0.03),
    Cell("digits", "one class each", "MLP", "FedAvg", 12, 100, task="classify"),
    Cell("digits", "one class each", "MLP", "SCAFFOLD", 12, 100, task="classify"),
    Cell("digits", "iid", "MLP", "FedAvg", 12, 100, task="classify"),
    Cell("digits", "one class each", "MLP", "CDMA_ONE", 12, 100, 0.03, task="robust", more=UNBOUNDED),
    Cell("bank", "by job", "MLP", "CDMA_ONE", 12, 100, 0.3),
    Cell("bank", "iid", "MLP", "FedAvg", 12, 100, task="classify"),
    Cell("Fashion-MNIST", "one class each", "LeNet", "CODASCA", 12, 100),
    Cell("Fashion-MNIST", "one class each", "LeNet", "CDMA_NC", 12, 100),
    Cell("CIFAR sample", "iid", "pretrained", "CODASCA", 2, 15, 0.03, more={"positive": "cat"}),
    Cell("adult", "by education", "deep MLP", "SCAFFOLD", 20, 60, 0.3),
    Cell("mammography", "one class each", "MLP", "CODASCA", 12, 100),
    Cell("phishing", "unequal sizes", "linear", "FedProx", 1, 200, 0.3, task="classify"),
    Cell("heart", "by hospital", "MLP", "CDMA_ADA", 5, 100),
    Cell("CIFAR sample", "Dirichlet", "CIFAR net", "CODASCA", 5, 40, more=ANIMALS),
    Cell("CIFAR sample", "iid", "frozen pretrained", "FedAvg", 4, 25, 0.03, task="classify"),
    Cell("Fashion-MNIST", "Dirichlet", "deep MLP", "FedAvg", 30, 60, task="classify"),
    Cell("Fashion-MNIST", "iid", "MLP", "Local_SGDA", 12, 150, task="fair"),
    Cell("MNIST", "one class each", "LeNet", "SAGDA", 5, 80, more={"loss": "auc_margin"}),
    Cell("docstrings", "iid", "LoRA", "FedAvg", 2, 50, 0.3, task="classify"),
    Cell("digits", "Dirichlet", "transformer", "FedAvg", 4, 100, task="classify"),
    Cell("diabetes", "iid", "linear", "FedAvg", 2, 300, task="regress", more=FULL_BATCHES),
    Cell("digits", "Dirichlet", "MLP", "SCAFFOLD", 4, 100, 0.3, task="classify", more=FULL_BATCHES),
    Cell("digits", "Dirichlet", "MLP", "Local_SGDA", 12, 100, task=f"{EXAMPLES}/task.py:HardestClasses", more=OWN_TASK),
]


def settings_of(cell: Cell, folder: Path, unpacked: Path, seed: int) -> dict[str, Any]:
    settings = DATA[cell.data] | SPLITS[cell.split] | MODELS[cell.model] | cell.more
    for place in (unpacked, folder):
        if (path := place / settings["dataset"]).exists() and cell.data != "MNIST":
            settings["dataset"] = str(path)
    settings |= {"data_dir": str(folder)} if cell.data == "MNIST" else {}
    settings |= {"task": cell.task, "algorithm": cell.algorithm, "local_steps": cell.steps, "rounds": cell.rounds}
    return settings | {"eval_every": math.ceil(cell.rounds / 3), "seed": seed, "charts": False, "checkpoints": False}


def outcome(settings: dict[str, Any]) -> Outcome | None:
    """Of the model that the run stands for. None if the run collapses or diverges."""
    torch.set_num_threads(1)
    silence = io.StringIO()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence):
        try:
            rows = train(Config(**settings, out=out, client_memory=1024)).metrics
        except DivergedError:
            return None
        status, report = (json.loads(path.read_text()) if path.exists() else {} for path in _results(Path(out)))
    round = status["best_round"] if status["model"] == "best.safetensors" else status["round"]
    row = next(row for row in rows if row["round"] == round)
    if settings["task"] == "classify" and "test" in report:  # With two classes, accuracy says little.
        return Outcome("auc", report["test"]["auc"], -row["val_loss"], rows[-1]["seconds"])
    metric = next(name for name in METRICS if name in row)
    return Outcome(metric, row[metric], row[f"val_{metric}"], rows[-1]["seconds"])


def _results(folder: Path) -> tuple[Path, Path]:
    return folder / "status.json", folder / "report.json"


def compared(cell: Cell, settings: dict[str, Any], mapped: Callable[..., Iterator[Any]]) -> list[Any]:
    same = settings | {"adam_epsilon": Config(**settings).adam_epsilon}
    rates = [float(f"{cell.middle_rate * multiple:.1g}") for multiple in MULTIPLES]
    auto, *fixed = mapped(outcome, [settings, *(same | {"primal_lr": rate} for rate in rates)])
    best, rate = max(((each, rate) for each, rate in zip(fixed, rates, strict=True) if each), key=lambda x: x[0].merit)
    names = [cell.data, cell.split, cell.model, cell.task, cell.algorithm, cell.steps, best.metric]
    if auto is None:
        return [*names, "collapsed", f"{best.test:.3f} at {rate:g}", "", ""]
    gap, cost = f"{auto.test - best.test:+.3f}", f"{auto.seconds / best.seconds:.2f}"
    return [*names, auto.test, f"{best.test:.3f} at {rate:g}", gap, cost]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cells", type=int, nargs="+", help="only these, counted from 1")
    parser.add_argument("--rounds", type=int, help="instead of each cell's own")
    parser.add_argument("--seed", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=2)
    options = parse(parser, cells=[6], rounds=3, jobs=1)
    cells = [cell._replace(rounds=options.rounds or cell.rounds) for cell in CELLS]
    numbers = options.cells or range(1, len(cells) + 1)
    header = ["", "Data", "Split", "Model", "Task", "Algorithm", "K", "Metric", "Auto", "Best fixed", "Gap", "Time"]
    with tempfile.TemporaryDirectory() as unpacked, parallel_map(options.jobs) as mapped:
        if any(cells[number - 1].data == "CIFAR sample" for number in numbers):
            subprocess.run(["tar", "xzf", options.folder / f"{CIFAR}.tar.gz", "-C", unpacked], check=True)

        def line(number: int) -> list[Any]:
            cell = cells[number - 1]
            settings = settings_of(cell, options.folder.absolute(), Path(unpacked), options.seed)
            return [number, *compared(cell, settings, mapped)]

        table(header, map(line, numbers))


if __name__ == "__main__":
    main()
