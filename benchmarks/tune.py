"""Choose AUC rates on a fifth of the training rows, never on the test set.

python -m benchmarks.tune digits CODASCA CDMA_ONE --rates 0.1/0.1 0.1/0.3
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.runs import auc_curves
from fedminimax import Config
from fedminimax.config.settings import SETTINGS
from fedminimax.data import Dataset, read_dataset

SEEDS = (100, 101, 102)


def write_validation_split(name: str, path: Path) -> None:
    dataset = read_dataset(Config(dataset=name))
    split = Dataset.split(dataset.train, dataset.classes)
    np.savez(path, x=split.train.values, y=split.train.labels, x_test=split.test.values, y_test=split.test.labels)


def defaults(**chosen: Any) -> dict[str, Any]:
    config = Config(**chosen)
    return {
        name: getattr(config, name)
        for name in SETTINGS
        if name not in ("out", "partition_seed", "fold", "charts", "checkpoints")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("algorithms", nargs="+")
    parser.add_argument("--rates", nargs="+", required=True, metavar="PRIMAL/DUAL")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--rounds", type=int, help="instead of the default")
    parser.add_argument("--stage-steps", type=int, help="instead of the default")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "validation.npz")
        write_validation_split(options.dataset, path)
        grid = list(itertools.product(options.algorithms, options.rates))
        runs = (
            defaults(
                dataset=options.dataset, algorithm=algorithm, rounds=options.rounds, stage_steps=options.stage_steps
            )
            | dict(zip(("primal_lr", "dual_lr"), rates.split("/"), strict=True), dataset=path, seed=seed)
            for (algorithm, rates), seed in itertools.product(grid, SEEDS)
        )
        curves = auc_curves(runs, options.jobs)
        print("Validation AUC over the last three evaluations of each seed")
        for algorithm, rates in grid:
            ends = np.concatenate([curve[-3:] for curve in itertools.islice(curves, len(SEEDS))])
            print(f"{algorithm:<22} {rates:<12} worst {ends.min():.4f}  mean {ends.mean():.4f}", flush=True)


if __name__ == "__main__":
    main()
