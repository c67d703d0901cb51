"""FID, Inception Score, KID, precision and recall: features from all ranks, and torch-fidelity's results."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedminimax.config.catalog import DINOV2, is_hub_name
from fedminimax.config.specs import Spec
from fedminimax.data import Dataset
from fedminimax.distributed.communicator import Communicator, working_together
from fedminimax.errors import InputError
from fedminimax.metrics import cache
from fedminimax.metrics.feature_classifier import trained_classifier
from fedminimax.metrics.hub_features import HubFeatures
from fedminimax.metrics.manifolds import Manifold, precision_and_recall
from fedminimax.metrics.random_features import RandomFeatures
from fedminimax.utils.digest import digest
from fedminimax.utils.meter import say
from fedminimax.utils.randomness import exact_kernels
from fedminimax.utils.text import counted

INCEPTION_CLASSES = 1008
# For an image on one core.
INCEPTION_SECONDS = 0.2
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


class ImageFeatures(NamedTuple):
    features: Tensor
    logits: Tensor


@dataclass(frozen=True)
class ImageScores:
    metrics: dict[str, float]
    # For each class, its share of the scored and of the real images. Only the dataset's classifier knows them.
    class_shares: dict[str, tuple[float, float]]
    # Scores from different networks or sample counts do not compare, so this goes wherever they do.
    method: str


@dataclass(frozen=True, kw_only=True)
class FeatureSpec(Spec):
    """Which network gives the features of images, and where its weights are found."""

    feature_network: str
    inception_weights: str
    dataset: str
    cache_dir: str

    def uses_classifier(self, has_labels: bool) -> bool:
        if self.feature_network == "classifier" and not has_labels:
            raise InputError("--feature-network classifier needs images in two or more classes. Use dinov2.")
        by_default = self.feature_network == "auto" and has_labels and not self.inception_weights
        return self.feature_network == "classifier" or by_default

    def falls_to_inception(self, has_labels: bool) -> bool:
        """Whether Inception is the network only for want of classes, and not by the user's choice."""
        return self.feature_network == "auto" and not (has_labels or self.inception_weights)

    def network_for_all(self) -> str:
        """Return a --feature-network that learns nothing from the data, so that scores on other data compare."""
        if self.feature_network not in ("auto", "classifier"):
            return self.feature_network
        return "inception" if self.feature_network == "auto" and self.inception_weights else "random"

    def check_published(self) -> None:
        """Refuse a copy of Inception's weights unless it is the file that the other sites of a study have."""
        if not (self.inception_weights and self.feature_network in ("auto", "inception")):
            return
        from fedminimax.metrics import inception  # It imports torch-fidelity, which takes seconds.

        if not inception.is_published(self.inception_weights):
            raise InputError(
                f"all sites score with the same network, and --inception-weights is not {inception.FILE}. Give a copy "
                "of that file, or leave the flag out."
            )


def inception_cost(images: int, communicator: Communicator) -> str:
    """Say roughly what it takes to pass so many images through Inception."""
    if communicator.device.type != "cpu":
        return f"{images:,} images on the GPU"
    cores = torch.get_num_threads() * communicator.world_size
    minutes = math.ceil(images * INCEPTION_SECONDS / cores / 60)
    return f"about {counted(minutes, 'minute')} for {images:,} images on {counted(cores, 'core')}"


class FeatureNetwork:
    def __init__(self, spec: FeatureSpec, labelled: Dataset | None, communicator: Communicator) -> None:
        """The classifier is trained on `labelled`, which is `spec.dataset`. None means another network. Collective."""
        self._communicator = communicator
        self.classes = labelled.classes if labelled else ()
        self.module: nn.Module
        self._is_inception = False
        if labelled:
            self.module = trained_classifier(labelled, spec.cache_dir, communicator)
            name, self._logit_count = f"classifier {{}} trained on {Path(spec.dataset).name}", len(self.classes)
        elif spec.feature_network == "random":
            self.module = RandomFeatures().to(communicator.device).eval()
            name, self._logit_count = "random network {}", 0
        elif is_hub_name(name := DINOV2 if spec.feature_network == "dinov2" else spec.feature_network):
            with working_together(communicator):
                self.module = HubFeatures(name).to(communicator.device).eval()
            name, self._logit_count = name + " {}", self.module.logit_count
        else:
            from fedminimax.metrics import inception

            with working_together(communicator):
                path = inception.weights_path(spec.inception_weights, spec.cache_dir)
                self.module = inception.Inception(path).to(communicator.device).eval()
            name, self._logit_count = "Inception-v3 {}", INCEPTION_CLASSES
            self._is_inception = True
        self.digest = digest(*self.module.state_dict().values())
        self.name = name.replace("{}", self.digest[:8], 1)
        self.short_name = self.name.partition(" trained on ")[0]
        self._images_per_pass = 250 if labelled or spec.feature_network == "random" else 25

    def announce(self, images: int, occasion: str) -> None:
        """Say what so many images will cost, if the wait could pass for a hang."""
        if self._is_inception and self._communicator.is_leader:
            say(f"Inception-v3 scores {occasion}, which takes {inception_cost(images, self._communicator)}.")

    @torch.no_grad()
    @exact_kernels()
    def __call__(self, images: Images) -> ImageFeatures:
        def compute(rows: slice) -> Tensor:
            return torch.cat(self.module(images.at(rows).to(self._communicator.device)), dim=1)

        both = self._communicator.map_rows(compute, images.size, self._images_per_pass).cpu()
        width = both.shape[1] - self._logit_count
        return ImageFeatures(both[:, :width].contiguous(), both[:, width:].contiguous())


class Scorer:
    """Compares images with a fixed set of real ones. Every rank makes the same calls."""

    def __init__(
        self, network: FeatureNetwork, real: Tensor, name: str, cache_dir: str, communicator: Communicator
    ) -> None:
        self._network, self._name, self._communicator = network, name, communicator
        self._manifold: Manifold | None = None
        entry = cache.CacheEntry(cache_dir, "features", real, network.digest) if communicator.is_leader else None
        kept = entry.load() if entry else None
        if communicator.gather_json(bool(kept))[0]:
            self._real = _from_leader(kept, communicator)
        else:
            self._real = network(Images.of(real))
            with communicator.failing_together():
                if entry:
                    entry.save(self._real._asdict())

    def score(self, images: Images, kid_subsets: int) -> ImageScores:
        communicator, scored = self._communicator, self._network(images)
        self._manifold = self._manifold or Manifold.around(self._real.features, communicator)
        shares = precision_and_recall(Manifold.around(scored.features, communicator), self._manifold, communicator)
        return ImageScores(**communicator.json_from_leader(lambda: vars(self._compare(scored, kid_subsets, *shares))))

    def fid(self, images: Images) -> float:
        scored = self._network(images)
        return self._communicator.json_from_leader(lambda: _fid(scored, self._real))

    def method(self, count: int) -> str:
        """Say how so many images are scored."""
        return f"{self._network.name}, {count:,} images against {len(self._real.logits):,} of {self._name}"

    def _compare(self, scored: ImageFeatures, kid_subsets: int, precision: float, recall: float) -> ImageScores:
        real = self._real
        metrics = {"fid": _fid(scored, real)}
        if scored.logits.shape[1]:  # A network that was trained without labels has no classes to be sure of.
            metrics["inception_score"] = _inception_score(scored)
        metrics |= {"kid": _kid(scored, real, kid_subsets), "precision": precision, "recall": recall}
        shares = {}
        if classes := self._network.classes:
            shares = dict(zip(classes, zip(_shares(scored.logits), _shares(real.logits), strict=True), strict=True))
            metrics["classes_covered"] = sum(share >= COVERED * of_real > 0 for share, of_real in shares.values())
        return ImageScores(metrics, shares, self.method(len(scored.logits)))


def _shares(logits: Tensor) -> list[float]:
    return (logits.argmax(1).bincount(minlength=logits.shape[1]).double() / len(logits)).tolist()


def _from_leader(kept: dict[str, Tensor] | None, communicator: Communicator) -> ImageFeatures:
    """What rank 0 has found in its cache, on every rank."""
    shapes = communicator.gather_json(kept and {name: tensor.shape for name, tensor in kept.items()})[0]
    own = kept or {name: torch.zeros(shape) for name, shape in shapes.items()}
    return ImageFeatures(
        *(communicator.from_leader(own[name].to(communicator.device)).cpu() for name in ImageFeatures._fields)
    )


# Importing torch-fidelity takes seconds, and only rank 0 needs it.
def _fid(scored: ImageFeatures, real: ImageFeatures) -> float:
    from torch_fidelity.metric_fid import KEY_METRIC_FID, fid_features_to_statistics, fid_statistics_to_metric

    fid = fid_statistics_to_metric(*map(fid_features_to_statistics, (scored.features, real.features)), verbose=False)
    return max(0.0, fid[KEY_METRIC_FID])  # Rounding can take it just below zero.


def _inception_score(scored: ImageFeatures) -> float:
    from torch_fidelity.metric_isc import KEY_METRIC_ISC_MEAN, isc_features_to_metric

    return isc_features_to_metric(scored.logits)[KEY_METRIC_ISC_MEAN]


def _kid(scored: ImageFeatures, real: ImageFeatures, subsets: int) -> float:
    from torch_fidelity.metric_kid import KEY_METRIC_KID_MEAN, kid_features_to_metric

    pair = (scored.features, real.features)
    size = min(KID_SUBSET_SIZE, *map(len, pair))
    return kid_features_to_metric(*pair, kid_subsets=subsets, kid_subset_size=size, verbose=False)[KEY_METRIC_KID_MEAN]
