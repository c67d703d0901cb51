"""A feature network for scoring images offline: a small classifier trained on the dataset itself."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from fedminimax.data import Dataset, Samples
from fedminimax.distributed.communicator import Communicator
from fedminimax.metrics import cache
from fedminimax.models.sampler import as_pixels
from fedminimax.utils.randomness import borrowed_generators

FEATURES, WIDTHS = 128, (16, 32, 64, 64)
LARGEST_SIDE = 64  # Larger images are shrunk, or the other ranks could time out while rank 0 trains.
BATCH_SIZE, MOST_STEPS, MOST_PASSES, RATE = 64, 2000, 20, 3e-3
CPU = torch.device("cpu")


class FeatureClassifier(nn.Module):
    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        channels, *sides = shape
        if max(sides) > LARGEST_SIDE:
            sides = [math.ceil(side * LARGEST_SIDE / max(sides)) for side in sides]
            self.body.append(nn.AdaptiveAvgPool2d((sides[0], sides[1])))
        for wider in WIDTHS:
            self.body.extend(nn.Sequential(nn.Conv2d(channels, wider, 3, 2, 1), nn.ReLU()))
            channels, sides = wider, [math.ceil(side / 2) for side in sides]
            if min(sides) < 8:
                break
        self.body.extend(nn.Sequential(nn.Flatten(), nn.Linear(channels * math.prod(sides), FEATURES), nn.ReLU()))
        self.head = nn.Linear(FEATURES, classes)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body((pixels.float() / 127.5 - 1).contiguous(memory_format=torch.channels_last))
        return features, self.head(features)


def trained_classifier(dataset: Dataset, cache_dir: str, communicator: Communicator) -> FeatureClassifier:
    """Rank 0 trains it or finds it in the cache, and the other ranks get its weights."""
    with communicator.failing_together(), borrowed_generators(0, CPU):
        network = FeatureClassifier(dataset.train.shape, len(dataset.classes))
        if communicator.is_leader:
            train = dataset.train.to(CPU)
            entry = cache.CacheEntry(cache_dir, "classifier", train.values, train.labels, str(network))
            if weights := entry.load():
                network.load_state_dict(weights)
            else:
                _fit(network, train)
                entry.save(network.state_dict())
    network.requires_grad_(False).to(communicator.device)
    for parameter in network.parameters():
        parameter.copy_(communicator.from_leader(parameter))
    return network.eval()


@torch.enable_grad()
def _fit(network: FeatureClassifier, train: Samples) -> None:
    steps = min(MOST_STEPS, MOST_PASSES * math.ceil(len(train) / BATCH_SIZE))
    optimiser = torch.optim.Adam(network.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    batches = torch.randint(len(train), (steps, BATCH_SIZE))
    for rows in tqdm(batches, desc="Training the feature classifier, once", delay=1, leave=False, disable=None):
        optimiser.zero_grad()
        functional.cross_entropy(network(as_pixels(train.values[rows]))[1], train.labels[rows]).backward()
        optimiser.step()
        schedule.step()
