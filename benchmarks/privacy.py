"""Test AUC against ε on the bank marketing table: python -m benchmarks.privacy bank-full.csv"""

import itertools

import numpy as np
from matplotlib.figure import Figure

from benchmarks.runs import file_options, logs, publish, table

EPSILONS = (0.1, 0.3, 1, 3, 10)
CURVES = {
    "each row; a client for each of 12 jobs": {"dp": "example", "client_column": "job"},
    "each client; 2,000 of them, 200 a round": {"dp": "client", "clients": 2000, "clients_per_round": 200},
}


def main() -> None:
    options = file_options(__doc__)
    common = {"dataset": options.file, "label": "y", "positive": "yes", "eval_every": 1000}
    epsilons = EPSILONS
    if options.quick:
        common["rounds"], epsilons = 2, (1,)
    grid = itertools.product(CURVES.values(), epsilons, range(options.seeds))
    runs = (
        common | curve | {"epsilon": epsilon, "seed": seed, "privacy_seed": seed + 1} for curve, epsilon, seed in grid
    )
    aucs = np.reshape([rows[-1]["auc"] for rows in logs(runs, options.jobs)], (len(CURVES), len(epsilons), -1))
    table(["ε", *map(str, epsilons)], ([name, *curve] for name, curve in zip(CURVES, aucs.mean(2), strict=True)))

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in zip(CURVES, aucs, strict=True):
        axes.plot(epsilons, curve.mean(1), marker="o", label=name)
        axes.fill_between(epsilons, curve.min(1), curve.max(1), alpha=0.15, linewidth=0)
    axes.set(xscale="log", xlabel="ε of the whole run, at δ = 1e-6", ylabel="test AUC")
    axes.set_xticks(epsilons, map(str, epsilons))
    axes.minorticks_off()
    axes.legend(title="What is protected", loc="lower right")
    publish(figure, "privacy.png", options.quick)


if __name__ == "__main__":
    main()
