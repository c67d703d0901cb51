"""A model with the steps before and after it, as one module whose inputs and outputs have names."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from fedminimax.data.sources import can
from fedminimax.data.sources.can import ID_BITS, MOST_BYTES
from fedminimax.inference.predicting import answers
from fedminimax.models.sampler import as_pixels, generator_input
from fedminimax.runs.storage.saved import SavedModel


class Pipeline(nn.Module, ABC):
    def __init__(self, model: SavedModel) -> None:
        super().__init__()
        self.model = model
        self.network = model.sampler.generator if model.sampler else model.network

    @abstractmethod
    def examples(self, count: int, rng: torch.Generator) -> dict[str, Tensor]:
        """Made-up inputs, in the order in which `forward` takes them."""


class Classifying(Pipeline):
    """Takes floats as the network does."""

    def examples(self, count: int, rng: torch.Generator) -> dict[str, Tensor]:
        return {"x": torch.rand(count, *self.model.input_shape, generator=rng) * 2 - 1}

    def prepared(self, *inputs: Tensor) -> Tensor:
        return inputs[0].clone()  # A model may change its input in place.

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        x = self.prepared(*inputs)
        x = x.float() / 127.5 - 1 if x.dtype == torch.uint8 else x
        return answers(self.model, self.network(x).reshape(x.shape[0], -1))


class ClassifyingPixels(Classifying):
    def examples(self, count: int, rng: torch.Generator) -> dict[str, Tensor]:
        return {"pixels": torch.randint(256, (count, *self.model.input_shape), generator=rng, dtype=torch.uint8)}


class ClassifyingFrames(Classifying):
    def examples(self, count: int, rng: torch.Generator) -> dict[str, Tensor]:
        shape = (count, self.model.input_shape[-1])
        return {
            "id": torch.randint(2**ID_BITS, shape, generator=rng, dtype=torch.int32),
            "length": torch.randint(MOST_BYTES + 1, shape, generator=rng, dtype=torch.uint8),
            "data": torch.randint(256, (*shape, MOST_BYTES), generator=rng, dtype=torch.uint8),
        }

    def prepared(self, *inputs: Tensor) -> Tensor:
        return can.channels(*inputs)


class Generating(Pipeline):
    def examples(self, count: int, rng: torch.Generator) -> dict[str, Tensor]:
        assert self.model.sampler is not None
        noise = torch.rand(count, self.model.sampler.latent_size, generator=rng) * 2 - 1
        return {"noise": noise} | ({"class": self.model.sampler.in_turn(count)} if self._classes else {})

    def forward(self, noise: Tensor, *labels: Tensor) -> dict[str, Tensor]:
        inputs = generator_input(noise, labels[0], self._classes) if labels else noise
        return {"pixels": as_pixels(self.network(inputs))}

    @property
    def _classes(self) -> int:
        return len(self.model.sampler.class_sizes) if self.model.sampler else 0


def pipeline_of(model: SavedModel) -> Pipeline:
    if model.sampler:
        return Generating(model)
    if model.encoding and model.encoding["kind"] == "can":
        return ClassifyingFrames(model)
    return ClassifyingPixels(model) if model.input_dtype == "uint8" else Classifying(model)
