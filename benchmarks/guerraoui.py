"""Guerraoui et al.'s experiment, noise against attack: python -m benchmarks.guerraoui phishing.libsvm"""

import itertools

import numpy as np
from matplotlib.figure import Figure

from benchmarks.runs import file_options, logs, publish, table

BATCH_SIZES = (10, 25, 50, 100, 250, 500)
NO_ATTACK, NO_NOISE = {"byzantine": 0, "aggregator": "mean"}, {"step_epsilon": 0}
CURVES = {
    "neither": (NO_ATTACK | NO_NOISE, "k:"),
    "noise alone": (NO_ATTACK, "C2-"),
    "little alone": (NO_NOISE, "C0--"),
    "empire alone": (NO_NOISE | {"attack": "empire"}, "C1--"),
    "noise and little": ({}, "C0-"),
    "noise and empire": ({"attack": "empire"}, "C1-"),
}


def main() -> None:
    options = file_options(__doc__)
    common = {"recipe": "guerraoui", "dataset": options.file, "study": False, "eval_every": 1000}
    sizes = BATCH_SIZES
    if options.quick:
        common["rounds"], sizes = 2, BATCH_SIZES[:1]
    grid = itertools.product(CURVES.values(), sizes, range(options.seeds))
    runs = (common | settings | {"batch_size": size, "seed": seed} for (settings, _), size, seed in grid)
    finals = [rows[-1]["accuracy"] for rows in logs(runs, options.jobs)]
    accuracies = np.reshape(finals, (len(CURVES), len(sizes), options.seeds))
    table(["Batch", *sizes], ([name, *curve] for name, curve in zip(CURVES, accuracies.mean(2), strict=True)))

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for (name, (_, style)), curve in zip(CURVES.items(), accuracies, strict=True):
        (line,) = axes.plot(sizes, curve.mean(1), style, marker=".", label=name)
        axes.fill_between(sizes, curve.min(1), curve.max(1), color=line.get_color(), alpha=0.12, linewidth=0)
    axes.set(xscale="log", xlabel="batch size", ylabel="test accuracy after 1,000 steps")
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    figure.legend(loc="outside right center")
    publish(figure, "guerraoui.png", options.quick)


if __name__ == "__main__":
    main()
