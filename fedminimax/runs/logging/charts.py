"""The charts of a run, drawn without pyplot so that a notebook's own plots are left alone."""

import io
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from fedminimax.data import Dataset, Partition
from fedminimax.metrics.binary import Roc

MOST_CLIENTS_DRAWN = 500
MOST_CLASSES_DRAWN = 20


def partition_picture(partition: Partition, dataset: Dataset) -> bytes:
    """A column for each client, stacked by class."""
    clients = partition.spread(MOST_CLIENTS_DRAWN)
    # Many classes are drawn as ranges of neighbours.
    bands = np.array_split(np.arange(len(dataset.strata)), min(len(dataset.strata), MOST_CLASSES_DRAWN))
    colours = colormaps["tab10" if len(bands) <= 10 else "tab20"]

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    edges, bottom = np.append(clients, len(partition)) - 0.5, np.zeros(len(clients))
    layers = []
    for index, band in enumerate(bands):
        top = bottom + partition.counts_of(dataset.train, band.tolist())[clients]
        layers.append(axes.stairs(top, edges, baseline=bottom, fill=True, color=colours(index), linewidth=0))
        bottom = top
    shown = f" ({len(clients)} of {len(partition):,} shown)" if len(clients) < len(partition) else ""
    axes.set(xlabel=f"client{shown}", ylabel="training rows", xlim=edges[[0, -1]])
    axes.locator_params(integer=True)
    names = [_band_name([dataset.strata[label] for label in band]) for band in bands]
    legend = figure.legend(
        layers,
        names,
        title="label" if dataset.has_targets else "class",
        loc="outside right upper",
        ncols=1 + (len(bands) > 10),
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # A label with dollar signs is not a formula.
    return as_png(figure)


def roc_picture(roc: Roc) -> bytes:
    figure = Figure(figsize=(4, 4))
    figure.subplots_adjust(left=0.15, bottom=0.12, right=0.96, top=0.92)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="0.7", linestyle="--")
    axes.plot(roc.false_positive_rate, roc.true_positive_rate)
    axes.set(xlabel="false positive rate", ylabel="true positive rate", title=f"test AUC {roc.auc:.4f}")
    return as_png(figure)


def class_histogram(shares: Mapping[str, tuple[float, float]]) -> bytes:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    edges = np.arange(len(shares) + 1) - 0.5
    generated, real = zip(*shares.values(), strict=True)
    axes.stairs(generated, edges, fill=True, label="generated")
    axes.stairs(real, edges, color="black", label="real")
    axes.set(xlabel="class, as the feature network sees it", ylabel="share of images")
    if len(shares) <= MOST_CLASSES_DRAWN:
        axes.set_xticks(range(len(shares)), [name[:12] for name in shares], parse_math=False)
    figure.legend(loc="outside upper center", ncols=2)
    return as_png(figure)


def _band_name(classes: Sequence[str]) -> str:
    return classes[0][:24] if len(classes) == 1 else f"{classes[0][:12]} – {classes[-1][:12]}"


def as_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # The font shows a box for a letter that it lacks.
        figure.savefig(content, format="png", dpi=100)
    return content.getvalue()
