"""DP-SGD in Opacus, visiting one client at a time, on batches of the same Poisson sizes as the trainer's."""

import copy
import warnings

import numpy as np
import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleExpandedWeights, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor, nn

from benchmarks.speed.plain_loop import Planned
from fedminimax.training.build import Components

warnings.filterwarnings("ignore", "Full backward hook is firing")


class Opacus(Planned):
    def __init__(self, parts: Components, mode: str) -> None:
        """`mode` is how it finds each example's gradient: by hooks, expanded weights or ghost clipping."""
        super().__init__(parts)
        config, network = self.config, copy.deepcopy(parts.task.model).train()
        self.weights = list(network.parameters())
        self.server = [weight.detach().clone() for weight in self.weights]
        self.rng, self.loss = np.random.default_rng(0), nn.CrossEntropyLoss()
        steps = torch.optim.SGD(self.weights, config.primal_lr)
        privacy = {"max_grad_norm": config.clip, "expected_batch_size": config.batch_size}
        privacy["noise_multiplier"] = parts.worker.budget.multiplier(0, False)
        if mode == "ghost":
            self.network = GradSampleModuleFastGradientClipping(network, max_grad_norm=config.clip)
            self.optimiser = DPOptimizerFastGradientClipping(steps, **privacy)
            self.loss = DPLossFastGradientClipping(self.network, self.optimiser, self.loss)
        else:
            self.network = {"hooks": GradSampleModule, "expanded": GradSampleModuleExpandedWeights}[mode](network)
            self.optimiser = DPOptimizer(steps, **privacy)

    def play_round(self) -> None:
        cohort, total = self.cohort("train 1"), [torch.zeros_like(weight) for weight in self.server]
        for client in cohort:
            with torch.no_grad():
                torch._foreach_copy_(self.weights, self.server)
            own = self.partition[client]
            for _ in range(self.config.local_steps):
                rows = torch.tensor(own[self.rng.random(len(own)) < self.config.batch_size / len(own)])
                self.optimiser.zero_grad(set_to_none=True)
                self.loss(self.network(self.inputs[rows]), self.labels[rows]).backward()
                self.optimiser.step()
            with torch.no_grad():
                torch._foreach_add_(total, self.weights, alpha=1 / len(cohort))
        self.server = total
        self.round += 1

    def point(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.server)
