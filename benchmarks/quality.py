"""The final test AUC of the default settings on three seeds: python -m benchmarks.quality digits"""

import argparse
import itertools

from benchmarks.runs import auc_curves
from fedminimax.config.catalog import ALGORITHMS

SEEDS = (0, 1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("algorithms", nargs="*", default=ALGORITHMS.names)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--rounds", type=int, help="instead of the default")
    options = parser.parse_args()

    grid = itertools.product(options.algorithms, SEEDS)
    common = {"dataset": options.dataset, "rounds": options.rounds}
    runs = ({**common, "algorithm": algorithm, "seed": seed} for algorithm, seed in grid)
    curves = auc_curves(runs, options.jobs)
    print("| Algorithm |", " | ".join(f"Seed {seed}" for seed in SEEDS), "|\n|---|" + "---|" * len(SEEDS))
    for algorithm in options.algorithms:
        finals = (f"{curve[-1]:.3f}" for curve in itertools.islice(curves, len(SEEDS)))
        print(f"| {algorithm} |", " | ".join(finals), "|", flush=True)


if __name__ == "__main__":
    main()
