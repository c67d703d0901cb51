"""Refusing a model that cannot fit, before its weights fill the memory."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fedminimax.distributed.rank import this_rank
from fedminimax.utils.capacity import check_memory, failed_allocation, free_memory

CPU = torch.device("cpu")
# Saving or loading holds every weight twice. The leanest training peaks at 11 copies, and the default at 25.
COPIES_TO_HOLD, COPIES_TO_TRAIN = 2, 10
FIX = "Use a smaller model (see --model-args, --width and --image-size), or get more memory."


class Weight(NamedTuple):
    values: int
    size: int


def built_if_it_fits(name: str, build: Callable[[], nn.Module], trained_on: torch.device | None = None) -> nn.Module:
    """`trained_on` is for a model whose weights will all be trained.

    Layers are weighed as they are made, before their pages are touched. Only a model that is too large is built again,
    on the meta device, to learn its whole size: a user's code may not work there, or may keep what it has built.
    """
    needs = [(CPU, COPIES_TO_HOLD), *([(trained_on, COPIES_TO_TRAIN)] if trained_on else [])]
    most = min(free_memory(device) // copies for device, copies in needs)
    weights: dict[int, Weight] = {}

    def weigh(module: nn.Module, key: str, parameter: nn.Parameter) -> None:
        nonlocal most
        if not nn.parameter.is_lazy(parameter) and id(parameter) not in weights:
            weights[id(parameter)] = _weight_of(parameter)
            if (most := most - weights[id(parameter)].size) < 0:
                raise MemoryError

    try:
        with register_module_parameter_registration_hook(weigh):
            return build()
    except Exception as error:
        if not failed_allocation(error):
            raise
        failure = error.with_traceback(None)  # Its frames hold the layers so far.
    sizes = list(weights.values())
    with suppress(Exception), torch.device("meta"):
        sizes = list(map(_weight_of, build().parameters()))
    count, size = sum(each.values for each in sizes), sum(each.size for each in sizes)
    for device, copies in reversed(needs):
        check_memory(f"{name}, with {count:,} parameters,", copies * size, FIX, device)
    raise failure


def check_trainable(weights: list[nn.Parameter], device: torch.device) -> None:
    """For weights that are built already."""
    work = f"training {sum(weight.numel() for weight in weights):,} parameters"
    further = (COPIES_TO_TRAIN - 1) * sum(_weight_of(weight).size for weight in weights)
    check_memory(work, further, FIX, device, this_rank().local_ranks)


def _weight_of(parameter: nn.Parameter) -> Weight:
    return Weight(parameter.numel(), parameter.numel() * parameter.element_size())
