"""FID, Inception Score, KID, precision and recall: features from all ranks, formulas from torch-fidelity."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedminimax.communication import Communicator
from fedminimax.config import Config
from fedminimax.data import Dataset
from fedminimax.digest import digest
from fedminimax.errors import InputError
from fedminimax.metrics import cache
from fedminimax.metrics.feature_classifier import trained_classifier
from fedminimax.randomness import exact_kernels

INCEPTION_CLASSES = 1008
KID_SUBSET_SIZE = 1000
# A class is covered when it has this much of the share that it has among the real images.
COVERED = 0.25


class Images(NamedTuple):
    """Images as bytes, computed a slice at a time."""

    size: int
    at: Callable[[slice], Tensor]

    @classmethod
    def of(cls, pixels: Tensor) -> "Images":
        return cls(len(pixels), pixels.__getitem__)


class Features(NamedTuple):
    features: Tensor
    logits: Tensor


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    # For each class, its share of the scored and of the real images. Only the dataset's classifier knows them.
    class_shares: dict[str, tuple[float, float]]
    # Scores from different networks or sample counts do not compare, so this goes wherever they do.
    method: str


class FeatureNetwork:
    def __init__(self, config: Config, labelled: Dataset | None, communicator: Communicator) -> None:
        """The classifier is trained on `labelled`, which is `config.dataset`. None means Inception. Collective."""
        self._communicator = communicator
        self.classes = labelled.classes if labelled else ()
        self.module: nn.Module
        if labelled:
            self.module = trained_classifier(labelled, config.cache_dir, communicator)
        else:
            from fedminimax.metrics import inception

            with communicator.failing_together():
                self.module = inception.Inception(inception.weights_path(config)).to(communicator.device).eval()
        self.digest = digest(*self.module.state_dict().values())
        code = self.digest[:8]
        self.name = f"classifier {code} trained on {Path(config.dataset).name}" if labelled else f"Inception-v3 {code}"
        self._images_per_pass = 250 if labelled else 25

    @torch.no_grad()
    @exact_kernels()
    def __call__(self, images: Images) -> Features:
        def compute(rows: slice) -> Tensor:
            return torch.cat(self.module(images.at(rows).to(self._communicator.device)), dim=1)

        both = self._communicator.map_rows(compute, images.size, self._images_per_pass).cpu()
        width = both.shape[1] - (len(self.classes) or INCEPTION_CLASSES)
        return Features(both[:, :width].contiguous(), both[:, width:].contiguous())


def uses_classifier(config: Config, has_labels: bool) -> bool:
    if config.feature_network == "classifier" and not has_labels:
        raise InputError("--feature-network classifier needs images in two or more classes. Use inception.")
    by_default = config.feature_network == "auto" and has_labels and not config.inception_weights
    return config.feature_network == "classifier" or by_default


class Scorer:
    """Compares images with a fixed set of real ones. Every rank makes the same calls."""

    def __init__(
        self, network: FeatureNetwork, real: Tensor, name: str, cache_dir: str, communicator: Communicator
    ) -> None:
        self._network, self._name, self._communicator = network, name, communicator
        entry = cache.Entry(cache_dir, "features", real, network.digest) if communicator.is_leader else None
        self._real = entry.load() if entry else None
        if not communicator.gather_json(bool(self._real))[0]:
            self._real = network(Images.of(real))._asdict()
            with communicator.failing_together():
                if entry:
                    entry.save(self._real)

    def score(self, images: Images, kid_subsets: int) -> Scores:
        features, scores = self._network(images), None
        if self._communicator.is_leader:
            assert self._real is not None
            scores = vars(self._compare(features, Features(**self._real), kid_subsets))
        return Scores(**self._communicator.gather_json(scores)[0])

    def _compare(self, scored: Features, real: Features, kid_subsets: int) -> Scores:
        metrics = _fidelity_metrics(scored, real, kid_subsets)
        classes = self._network.classes
        shares = dict(zip(classes, zip(_shares(scored.logits), _shares(real.logits), strict=True), strict=False))
        if classes:
            metrics["classes_covered"] = sum(share >= COVERED * of_real > 0 for share, of_real in shares.values())
        method = f"{self._network.name}, {len(scored.logits):,} images against {len(real.logits):,} of {self._name}"
        return Scores(metrics, shares, method)


def _shares(logits: Tensor) -> list[float]:
    return (logits.argmax(1).bincount(minlength=logits.shape[1]).double() / len(logits)).tolist()


def _fidelity_metrics(scored: Features, real: Features, kid_subsets: int) -> dict[str, float]:
    # The import takes seconds, and only rank 0 needs it.
    from torch_fidelity import metric_fid, metric_isc, metric_kid, metric_prc

    pair = (scored.features, real.features)
    statistics = map(metric_fid.fid_features_to_statistics, pair)
    fid = metric_fid.fid_statistics_to_metric(*statistics, verbose=False)
    subset_size = min(KID_SUBSET_SIZE, *map(len, pair))
    kid = metric_kid.kid_features_to_metric(*pair, kid_subsets=kid_subsets, kid_subset_size=subset_size, verbose=False)
    prc = metric_prc.prc_features_to_metric(*pair, save_cpu_ram=True, prc_batch_size=1000, verbose=False)
    return {
        "fid": max(0.0, fid[metric_fid.KEY_METRIC_FID]),  # Rounding can take it just below zero.
        "inception_score": metric_isc.isc_features_to_metric(scored.logits)[metric_isc.KEY_METRIC_ISC_MEAN],
        "kid": kid[metric_kid.KEY_METRIC_KID_MEAN],
        "precision": prc[metric_prc.KEY_METRIC_PRECISION],
        "recall": prc[metric_prc.KEY_METRIC_RECALL],
    }
