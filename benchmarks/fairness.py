"""Limits on rates on adult, beside fairlearn on the pooled rows: python -m benchmarks.fairness public-data

Each pair of a sex and an occupation is a client. It needs `pip install fairlearn`, and redraws the docs' frontier.
"""

import argparse
import contextlib
import json
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import torch
from matplotlib.figure import Figure

from benchmarks.options import parse
from benchmarks.runs import table
from fedminimax import Config, train
from fedminimax.training.build import read_data

NAMES = [
    "age",
    "work",
    "weight",
    "education",
    "years",
    "marital",
    "occupation",
    "relation",
    "race",
    "sex",
    "gain",
    "loss",
    "hours",
    "country",
    "income",
]
PICTURE = Path(__file__).parent.parent / "docs/images/fairness.png"
KINDS = ("demographic_parity", "equal_opportunity")


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, help="holds tables/, with adult-train.csv.gz and adult-test.csv.gz")
    flags.add_argument("--slacks", type=float, nargs="+", default=[0.01, 0.02, 0.05])
    options = parse(flags, slacks=[0.02])
    data = options.data.resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for part in ("train", "test"):
            rows = pl.read_csv(
                data / f"tables/adult-{part}.csv.gz", has_header=False, new_columns=NAMES, comment_prefix="|"
            )
            rows = rows.drop_nulls().head(1500 if options.quick else len(rows))
            rows.with_columns(client=pl.col("sex") + pl.col("occupation")).write_csv(f"{part}.csv")
        cases = [(kind, slack) for kind in KINDS[: 1 if options.quick else 2] for slack in options.slacks]
        if options.quick:
            results = [(federated(*case, rounds=2), None) for case in cases]
        else:
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                results = list(zip(pool.starmap(federated, cases), pool.starmap(pooled, cases), strict=True))
    header = ["Constraint", "Slack", "Error", "Test gap", "Training gap", "fairlearn's error", "Its test gap"]
    table(header, ([*case, *ours, *(theirs or ("", ""))] for case, (ours, theirs) in zip(cases, results, strict=True)))
    if not options.quick:
        draw(cases, np.array([(ours[:2], theirs) for ours, theirs in results]))


def settings(kind: str, slack: float, **more: object) -> Config:
    files = {"dataset": "train.csv", "test_data": "test.csv", "label": "income", "client_column": "client"}
    limits = {"task": "constrained", "constraint": kind, "protected": "sex", "slack": slack}
    return Config(**files | limits | more, seed=21, quiet=True, charts=False, out=f"{kind}-{slack}")


def federated(kind: str, slack: float, **more: object) -> tuple[float, float, float]:
    """The test error, and the largest gap between a group's rate and that of all, on the test and the training rows."""
    torch.set_num_threads(1)
    report = json.loads((train(settings(kind, slack, **more)).folder / "report.json").read_text())
    test, share = report["test"], report["test"]["positives"] / report["test"]["rows"]
    error = share * (1 - test["sensitivity"]) + (1 - share) * (1 - test["specificity"])
    return error, report["constraint"]["test_gap"], report["constraint"]["training_gap"]


def pooled(kind: str, slack: float) -> tuple[float, float]:
    """The test error and gap, in expectation over its random choice among logistic regressions."""
    from fairlearn import reductions
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    dataset = read_data(settings(kind, slack))
    is_rich = np.array([name.startswith(">") for name in dataset.classes])
    is_woman = np.array(["Female" in name for name in dataset.subgroups])
    (x, y, sex), (x_test, y_test, sex_test) = (
        (part.values.numpy(), is_rich[part.labels], is_woman[part.subgroups]) for part in (dataset.train, dataset.test)
    )
    moment = reductions.DemographicParity if kind == KINDS[0] else reductions.TruePositiveRateParity
    reduction = reductions.ExponentiatedGradient(LogisticRegression(max_iter=200), moment(difference_bound=slack))
    with threadpool_limits(1):
        reduction.fit(x, y.astype(int), sensitive_features=sex)
    called = sum(
        weight * each.predict(x_test)
        for weight, each in zip(reduction.weights_.sort_index(), reduction.predictors_, strict=True)
    )
    among = y_test | (kind == KINDS[0])
    gaps = (abs(called[among & (sex_test == side)].mean() - called[among].mean()) for side in (False, True))
    return float(np.abs(called - y_test).mean()), float(max(gaps))


def draw(cases: list[tuple[str, float]], results: np.ndarray) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, kind in zip(figure.subplots(1, 2), KINDS, strict=True):
        own = results[[each == kind for each, _ in cases]]
        for place, (label, style) in enumerate((("fedminimax, federated", "o-"), ("fairlearn, pooled", "s--"))):
            axes.plot(own[:, place, 1], own[:, place, 0], style, label=label)
        axes.set(title=kind.replace("_", " "), xlabel="largest gap on the test rows", ylabel="test error")
        axes.grid(alpha=0.25)
        axes.legend()
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
