"""Whether the default runs end where they should: python -m benchmarks.defaults"""

import argparse

from benchmarks.options import parse
from benchmarks.runs import logs, table
from fedminimax.config.catalog import ALGORITHMS

LEAST_AUC = 0.96
MOST_FID_LEFT = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    options = parse(parser, jobs=1)

    # DRFA has a task of its own.
    runs = {f"{name}, digits": {"algorithm": name} for name in ALGORITHMS.names if name != "DRFA"}
    runs["CODASCA, Fashion-MNIST"] = {"algorithm": "CODASCA", "dataset": "fashion-mnist"}
    common = {"eval_every": 10_000}
    if options.quick:
        runs, common = {"CODASCA, digits": runs["CODASCA, digits"]}, {"rounds": 1, "score_samples": 20}
    *classifiers, gan = logs((common | run for run in (*runs.values(), {"task": "gan"})), options.jobs)
    aucs = {name: rows[-1]["auc"] for name, rows in zip(runs, classifiers, strict=True)}
    table(["Run", "Final test AUC"], aucs.items())
    table(["Run", "First FID", "Final FID"], [["GAN, digits", gan[0]["fid"], gan[-1]["fid"]]])

    missed = [name for name, auc in aucs.items() if not auc >= LEAST_AUC]
    if not gan[-1]["fid"] < MOST_FID_LEFT * gan[0]["fid"]:
        missed.append("GAN, digits")
    if missed and not options.quick:
        raise SystemExit(f"These runs miss their targets: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
