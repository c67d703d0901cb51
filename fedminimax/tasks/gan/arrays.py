"""A GAN on flat arrays, such as points in a plane, or on signals of shape (channels, length).

The networks see both in standard units. Points are compared by their own values. A signal is compared by some of its
steps, and by each channel's mean, deviation and power in bands of frequency.
"""

import math
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedminimax.config import Config
from fedminimax.config.starting import facts_of
from fedminimax.data import Dataset, Samples
from fedminimax.models.building import ModelSpec, build_gan
from fedminimax.models.sampler import ArraySampler
from fedminimax.statistics.cells import Indices
from fedminimax.statistics.statistic import Floats, Values
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.gan.adversarial import AdversarialGame
from fedminimax.tasks.gan.counted import CountedMedium
from fedminimax.tasks.gan.likeness import COARSE, FINE, Axis, Binned
from fedminimax.tasks.gan.utility import Utility
from fedminimax.tasks.scoring import constant_outputs
from fedminimax.tasks.task import Evaluation, Inspection, Losses, Point, Task

# An array is a near copy if its values differ by no more than so many deviations, in the root mean square.
NEAR = 0.1
MOST_COMPARED, MOST_CHANNELS, STEPS, BANDS = 200, 16, 4, 6
MOST_DRAWN = 2000
# In more dimensions than these, a mixture's components and a discriminator's waves are too few.
FEW_DIMENSIONS = 4


class ArrayMedium(CountedMedium):
    norm = 2

    @classmethod
    def defaults(cls, config: Config, dataset: Dataset) -> dict[str, Any]:
        """The settings' own defaults are for images, since only the rows show that they are none."""
        if "model" in config.given or config.init:
            return {}
        shape = dataset.train.shape
        own = config.replace(model="point-gan" if len(shape) == 1 and shape[0] <= FEW_DIMENSIONS else "dense-gan")
        return {name: getattr(own, name) for name in ("model", "latent_size", "r1")}

    def __init__(self, task: Task) -> None:
        config, dataset = task.config, task.dataset
        self.shape = dataset.train.shape
        super().__init__(task, len(self._names()))
        class_sizes = dataset.class_sizes() if config.conditional else ()
        self.model = build_gan(ModelSpec.of(config), self.shape, len(class_sizes))
        self.game = AdversarialGame.of(config, classes=len(class_sizes))
        generator = self.model.get_submodule("generator")
        self.sampler = ArraySampler(generator, config.latent_size, class_sizes, *_moments(config, dataset))
        self.radius = NEAR * math.sqrt(math.prod(self.shape))
        self.utility = Utility("auc" if len(class_sizes) == 2 else "accuracy") if len(class_sizes) > 1 else None
        conditioning = f", conditional on {len(class_sizes)} classes" if class_sizes else ""
        task.summary = f"{config.loss.replace('_', '-')} loss{conditioning}"

    def losses(self, point: Point, batch: Batch) -> Losses:
        reals = self.sampler.standardised(batch.inputs, len(self.shape))
        return self.game.losses(point, batch, reals, self.game.generated(point, batch))

    def draw(self, count: int, seed: int) -> tuple[Tensor, Indices]:
        # In their order, the classes would leave the first rows with only one.
        labels = self.sampler.as_in_the_data(count)[np.random.RandomState(0).permutation(count)]
        arrays = torch.cat(list(self.sampler.pieces(labels, seed)))
        return self.sampler.standardised(arrays.float(), len(self.shape)), labels.numpy()

    def read(self, samples: Samples) -> tuple[Tensor, Indices]:
        arrays = samples.inputs(slice(None)).float().cpu()
        return self.sampler.standardised(arrays, len(self.shape)), samples.labels.cpu().numpy()

    def binned(self, rows: Tensor) -> Binned:
        """The bins hold equal shares of the generated rows, which every site draws alike."""
        features, edges = self._features(rows), self._edges()
        fine = np.stack(list(map(np.searchsorted, edges.T, features.T)), 1)
        return Binned(fine, fine * COARSE // FINE)

    def axes(self) -> list[Axis]:
        edges = self._edges()
        if len(self.shape) == 1:
            edges = edges * self.sampler.deviations[:MOST_COMPARED] + self.sampler.means[:MOST_COMPARED]
        step = FINE // COARSE
        return [
            Axis(name, _between(own), _between(own[step - 1 :: step]))
            for name, own in zip(self._names(), edges.T, strict=True)
        ]

    def for_trees(self, rows: Tensor) -> Floats:
        return self._features(rows)

    def completed(self, evaluation: Evaluation, values: Values) -> Evaluation:
        generated = self.sampler.finished(self.drawn.rows[:MOST_DRAWN])
        evaluation = replace(evaluation, arrays=generated)
        if not generated.isfinite().all():  # Bins would hide that it has diverged.
            return replace(evaluation, metrics=dict.fromkeys(evaluation.metrics, math.inf))
        return replace(evaluation, collapse=constant_outputs(self.drawn.rows))

    def inspect(self) -> Inspection:
        real = self.task.dataset.test.inputs(slice(0, MOST_DRAWN)).cpu()
        return super().inspect()._replace(private_arrays=(real, self.sampler.finished(self.drawn.rows[: len(real)])))

    def facts(self) -> dict[str, Any]:
        moments = {"means": self.sampler.means, "deviations": self.sampler.deviations}
        return {"generates": "arrays", "class_sizes": self.sampler.class_sizes, "moments": moments}

    def _edges(self) -> Floats:
        return np.quantile(self._features(self.drawn.rows), np.arange(1, FINE) / FINE, axis=0)

    def _steps(self) -> list[int]:
        return np.unique(np.linspace(0, self.shape[1] - 1, STEPS).round().astype(int)).tolist()

    def _bands(self) -> list[tuple[int, int]]:
        """Return the ranges of the frequencies, in cycles for each signal. Each is wider than the last."""
        return list(pairwise(np.unique(np.geomspace(1, self.shape[1] // 2 + 1, BANDS + 1).round().astype(int))))

    def _names(self) -> list[str]:
        if len(self.shape) == 1:
            return [f"x[{place}]" for place in range(min(self.shape[0], MOST_COMPARED))]
        kinds = ["mean", "deviation", *(f"step {step}" for step in self._steps())]
        kinds += [f"log power at {low} to {high - 1} cycles" for low, high in self._bands()]
        return [f"x[{channel}]: {kind}" for channel in range(min(self.shape[0], MOST_CHANNELS)) for kind in kinds]

    def _features(self, rows: Tensor) -> Floats:
        if len(self.shape) == 1:
            return rows[:, :MOST_COMPARED].double().nan_to_num().numpy()
        signals = rows[:, :MOST_CHANNELS].double().nan_to_num().numpy()
        power = np.abs(np.fft.rfft(signals, norm="forward")) ** 2
        bands = [np.log(power[..., low:high].sum(-1) + 1e-12) for low, high in self._bands()]
        steps = [signals[..., step] for step in self._steps()]
        return np.stack([signals.mean(-1), signals.std(-1), *steps, *bands], -1).reshape(len(signals), -1)


def _moments(config: Config, dataset: Dataset) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the means and the deviations. A generator that starts trained keeps its own."""
    if config.init and (moments := facts_of(Path(config.init)).get("moments")):
        return tuple(moments["means"]), tuple(moments["deviations"])
    scales = dataset.input_scaling or [{"mean": 0.0, "scale": 1.0}]
    return tuple(each["mean"] for each in scales), tuple(each["scale"] for each in scales)


def _between(edges: Floats) -> list[str]:
    return [f"under {edges[0]:.3g}", *(f"from {edge:.3g}" for edge in edges)]
