"""PyTorch's warnings that come from how a run calls a network, and say nothing about the network."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# A re-entrant checkpoint says this even where no gradient is wanted.
NO_INPUT_NEEDS_A_GRADIENT = re.compile("None of the inputs have requires_grad")
# vmap loops over the clients for a rare operation, such as weight normalisation.
VMAP_LOOPS = re.compile("There is a performance drop")


@contextmanager
def ignoring(message: re.Pattern[str]) -> Iterator[None]:
    """`warnings.catch_warnings` would forget which other warnings were shown, so each pass would repeat them."""
    filters: Any = warnings.filters
    entry = ("ignore", message, UserWarning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        filters.remove(entry)


@contextmanager
def without_gradients() -> Iterator[None]:
    """Take the place of `torch.no_grad` around a network that may be a user's."""
    with torch.no_grad(), ignoring(NO_INPUT_NEEDS_A_GRADIENT):
        yield
