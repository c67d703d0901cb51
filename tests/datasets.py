"""Synthetic datasets as users write them."""

import random

import numpy as np
import torch


def rows(count=200, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] + x[:, 1] > 0.5).long()


class Jittered(torch.utils.data.Dataset):
    """Its transform draws from all three global generators."""

    def __init__(self, count=40, seed=0, noise=0.1):
        (self.x, self.y), self.noise, self.loaded = rows(count, seed), noise, []

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        self.loaded.append(row)
        return self.x[row] + self.noise * (torch.randn(4) + np.random.normal() + random.random()), int(self.y[row])


def jittered_clients():
    return {name: Jittered(20 + 7 * seed, seed) for seed, name in enumerate(("east", "north", "south", "west"))}
