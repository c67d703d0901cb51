"""FedAvg in Apple's pfl, on the trainer's cohorts and batches.

The data is in memory as tensors, and pfl evaluates nothing, has no callback and prints nothing.
"""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn

from benchmarks.speed.plain_loop import Planned
from fedminimax.training.build import Components

warnings.filterwarnings("ignore", category=FutureWarning, module="pfl")


class WithLoss(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).train()

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.network(inputs), labels)

    def metrics(self, inputs: Tensor, labels: Tensor) -> dict[str, Any]:
        return {}


class Pfl(Planned):
    def __init__(self, parts: Components) -> None:
        super().__init__(parts)
        self.module = WithLoss(parts.task.model)
        self.model = PyTorchModel(self.module, torch.optim.SGD, torch.optim.SGD(self.module.parameters(), lr=1))
        self.drawn: Iterator[int] = iter(())
        clients = FederatedDataset(self.dataset, lambda: next(self.drawn))
        self.backend, self.algorithm = SimulatedBackend(clients, clients), FederatedAveraging()
        # It would evaluate every client in its round 0.
        self.algorithm._current_central_iteration, self.algorithm._initial_model_state = 1, None

    def dataset(self, client: int) -> Dataset:
        rows = self.plan(client).flatten()
        return Dataset((self.inputs[rows], self.labels[rows]))

    def play_round(self) -> None:
        config, self.drawn = self.config, iter(self.cohort("train 1"))
        rounds = NNAlgorithmParams(self.round + 2, 10**9, config.clients_per_round, val_cohort_size=None)
        steps = NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=config.primal_lr, local_batch_size=config.batch_size
        )
        self.algorithm.run(rounds, self.backend, self.model, steps, send_metrics_to_platform=False)
        self.round += 1

    def point(self) -> Tensor | None:
        return nn.utils.parameters_to_vector(self.module.parameters()).detach()
