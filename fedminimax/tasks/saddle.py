"""A synthetic quadratic game whose saddle point is known, for checking algorithms.

Client i holds the loss ½·zᵀHᵢz + hᵢᵀz with Hᵢ = [[Aᵢ, Bᵢ], [Bᵢᵀ, −Cᵢ]], where Aᵢ and Cᵢ are positive definite.
The saddle of the clients' mean loss solves mean(H)·z = −mean(h).
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from fedminimax.config import Config
from fedminimax.data import Dataset, Samples
from fedminimax.data.specs import DataSpec
from fedminimax.errors import InputError
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.task import Evaluation, Losses, Point, Task
from fedminimax.utils.randomness import stream

SIDE = 5  # The dimension of x, and of y.
MOST_CLIENTS = 1_000_000
GAME_SEED = 0  # Every --seed plays the same game.


class Saddle(Task):
    settings = ("dual_lr",)
    higher_is_better = learns_labels = False
    # Its test_loss has no direction: one player lowers the value of the game, and the other raises it.
    directions: Mapping[str, str] = {"distance": "min"}

    @staticmethod
    def read(spec: DataSpec) -> Dataset:
        """One row for each client: the matrix [H | h]."""
        if (clients := spec.deal.clients) > MOST_CLIENTS:
            raise InputError(f"--task saddle takes at most {MOST_CLIENTS:,} clients. Lower --clients.")
        if "partition" in spec.given and spec.deal.partition != "natural":
            raise InputError("--task saddle gives each client a game of its own. Leave --partition out.")
        rng = stream(GAME_SEED, "saddle")
        roots = rng.normal(size=(2, clients, SIDE, SIDE)) * rng.uniform(0.2, 0.6, size=(2, clients, 1, 1))
        a, c = roots @ roots.swapaxes(-1, -2) + np.eye(SIDE)
        b, h = rng.normal(scale=0.5, size=(clients, SIDE, SIDE)), rng.normal(size=(clients, 2 * SIDE, 1))
        rows = np.concatenate([np.block([[a, b], [b.swapaxes(-1, -2), -c]]), h], axis=-1)
        samples = Samples(torch.from_numpy(rows), torch.zeros(clients, dtype=torch.int64), owners=np.arange(clients))
        return Dataset(samples, samples, classes=("game",))

    def __init__(self, config: Config, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        self.x, self.y = (nn.Parameter(torch.zeros(SIDE, dtype=torch.float64)) for _ in range(2))
        self.primal, self.dual = {"x": self.x}, {"y": self.y}
        self.model = nn.ParameterDict({"x": self.x, "y": self.y})
        self.mean_game = dataset.train.values.mean(0)
        self.solution = torch.linalg.solve(self.mean_game[:, :-1], -self.mean_game[:, -1])
        self.summary = f"a synthetic quadratic game in {SIDE} + {SIDE} dimensions"

    def losses(self, point: Point, batch: Batch) -> Losses:
        return Losses(_quadratic(batch.inputs, torch.cat([point["x"], point["y"]], -1).unsqueeze(1)))

    def evaluate(self, samples: Samples) -> Evaluation:
        z = torch.cat([self.x, self.y])
        distance = (z - self.solution).norm() / self.solution.norm()  # The players start at zero.
        return Evaluation({"distance": distance.item(), "test_loss": _quadratic(self.mean_game, z).item()})


def _quadratic(game: Tensor, z: Tensor) -> Tensor:
    curvature, linear = game[..., :-1], game[..., -1]
    return (z * (0.5 * (curvature * z.unsqueeze(-2)).sum(-1) + linear)).sum(-1)
