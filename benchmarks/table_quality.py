"""Default settings on public tables, beside scikit-learn on the same split: python -m benchmarks.table_quality FOLDER

FOLDER holds heart/, and tables/ with the other files.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier

from benchmarks.options import parse
from fedminimax import Config
from fedminimax.tasks.scoring import positive_classes
from fedminimax.training.build import read_data

SEEDS = (0, 1, 2)
TABLES = {
    "tables/bank-full.csv": "--label y --positive yes --client-column job",
    "tables/mammography.csv": "",
    "tables/phishing.libsvm": "",
    "tables/penguins_raw.csv": "--label Sex",
    "heart": "--positive 1,2,3,4",
}


def federated(path: Path, flags: list[str], out: Path) -> tuple[float, float]:
    """The test AUC, and the seconds that the whole command takes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "fedminimax", "--dataset", str(path), *flags, "--out", str(out), "--overwrite"]
    subprocess.run([*command, "--baselines", "false"], stdout=subprocess.DEVNULL, check=True)
    return json.loads((out / "report.json").read_text())["test"]["auc"], time.perf_counter() - start


def pooled(config: Config, seeds: tuple[int, ...]) -> tuple[float, float]:
    """scikit-learn's logistic regression and MLP, on the same encoded rows."""
    data = read_data(config)
    positive = positive_classes(data, config.positive)

    def auc(model: LogisticRegression | MLPClassifier) -> float:
        with warnings.catch_warnings(action="ignore"):  # A small table may not converge.
            model.fit(data.train.values.numpy(), positive[data.train.labels].numpy())
        return roc_auc_score(positive[data.test.labels], model.predict_proba(data.test.values.numpy())[:, 1])

    # Early stopping needs more rows than the small tables have.
    networks = (MLPClassifier((64,), early_stopping=len(data.train) > 20_000, random_state=seed) for seed in seeds)
    return auc(LogisticRegression(max_iter=1000)), statistics.fmean(map(auc, networks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    options = parse(parser)
    tables, seeds = TABLES, SEEDS
    if options.quick:
        tables, seeds = {"heart": f"{TABLES['heart']} --rounds 2 --charts no"}, SEEDS[:1]
    print("| Table | Flags | Federated: mean (range) | Slowest, s | Pooled linear | Pooled MLP |\n|" + "---|" * 6)
    with tempfile.TemporaryDirectory() as out:
        for name, flags in tables.items():
            path = options.folder / name
            runs = [federated(path, [*flags.split(), "--seed", str(seed)], Path(out)) for seed in seeds]
            aucs, seconds = zip(*runs, strict=True)
            linear, network = pooled(Config.from_file(Path(out, "config.toml")), seeds)
            ours = f"{statistics.fmean(aucs):.3f} ({min(aucs):.3f} to {max(aucs):.3f})"
            cells = (f"`{Path(name).name}`", flags and f"`{flags}`", ours, f"{max(seconds):.0f}")
            print("|", " | ".join(cells), f"| {linear:.3f} | {network:.3f} |", flush=True)


if __name__ == "__main__":
    main()
