"""Small trained runs, and the commands that use them."""

import csv
import json
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fedminimax import Config, train
from fedminimax.cli import main


def trained(**settings):
    quick = {"rounds": 3, "local_steps": 4, "clients": 6, "algorithm": "FedAvg", "device": "cpu", "out": "run"}
    return train(Config(**quick | settings))


def set_facts(path="run/model.safetensors", **changes):
    """Edit what a model file says about itself."""
    with safe_open(path, "pt") as file:
        facts = json.loads(file.metadata()["fedminimax"]) | changes
    metadata = {"fedminimax": json.dumps(facts)}
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)


def predicted(file, *flags, run="run"):
    """The columns that `predict` writes, as text."""
    assert main(["predict", run, str(file), "--out", "scores.csv", "--device", "cpu", *flags]) == 0
    with Path("scores.csv").open(newline="", encoding="utf-8") as scores:
        header, *rows = csv.reader(scores)
    assert len(set(header)) == len(header)
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def numbers(cells):
    return np.array(cells, dtype=float)


def write_customers(path, count, seed):
    """A synthetic table with a number, a number with gaps, a category, and a label that depends on them."""
    rng = np.random.default_rng(seed)
    age, score, job = rng.integers(18, 80, count), rng.normal(size=count).round(2), rng.choice(list("abc"), count)
    label = np.where(age / 20 + score + (job == "a") + rng.normal(size=count) > 3.5, "yes", "no")
    rows = zip(age, np.where(rng.random(count) < 0.1, "", score.astype(str)), job, label, strict=True)
    Path(path).write_text("age,score,job,y\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def write_pixels(path="pixels.npz", labels=("cat", "dog", "=owl"), side=8):
    """Synthetic colour images whose brightness tells their class."""
    rng = np.random.default_rng(0)
    codes = np.arange(90) % len(labels)
    x = (rng.integers(120, size=(90, 3, side, side)) + 40 * codes[:, None, None, None]).astype(np.uint8)
    y = np.array(list(labels))[codes]
    np.savez(path, x=x, y=y, x_test=x, y_test=y)
    return x, y
