"""Which clients step together. It follows from sizes and step counts alone: a timed choice would change results."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from fedminimax.data.dataset import Indices

# Padding a batch up to this size costs less than one more group does.
FREE_PADDING = 32
# A client that has taken its steps still costs some work in each of its group's. This share of them may be idle.
MOST_IDLE = 0.55

Method = TypeVar("Method", bound=Callable[..., Any])


def with_unequal_steps(method: Method) -> Method:
    """Lets clients with unlike `--local-steps` or `--local-epochs` run this client method together, which is faster.

    `self.local_steps` is then the most that any of them takes, and `clients.steps` has each one's own. When a client's
    batches have run out, its field is zero and `clients.step` leaves it where it is. Whatever else the loop updates
    must go through `clients.unless_done`.

    >>> @with_unequal_steps
    ... def train(self, clients: Clients, start: torch.Tensor) -> Reply:
    ...     z = clients.copies_of(start)
    ...     for batch in clients.batches(self.local_steps):
    ...         z = clients.step(z, clients.field(z, batch))
    ...     return Reply(update=(z - start) / clients.steps)
    """
    method.takes_unequal_steps = True  # type: ignore[attr-defined]
    return method


def takes_unequal_steps(algorithm: object, method: str) -> bool:
    """Not if a user's subclass has only inherited the method, since it may have changed what that calls."""
    kind = type(algorithm)
    is_vouched_for = method in vars(kind) or kind.__module__.startswith("fedminimax.")
    return is_vouched_for and hasattr(getattr(algorithm, method), "takes_unequal_steps")


def size_classes(sizes: Indices, pads: bool) -> Indices:
    """Batches of one class may go through together. With padding, a class reaches from a power of 2 to the next."""
    return np.frexp(np.maximum(sizes, FREE_PADDING) - 1)[1].astype(np.int64) if pads else sizes


def groups(
    batch_sizes: Indices, steps: Indices, group_size: Callable[[int], int], *, pads: bool, mixes_steps: bool
) -> Iterator[Indices]:
    """The clients of each group by their places, those with the most steps first."""
    classes, order = size_classes(batch_sizes, pads), np.argsort(-steps, kind="stable")
    for size_class in np.unique(classes):
        waiting = order[classes[order] == size_class]
        while len(waiting):
            busy = steps[waiting].cumsum() / (steps[waiting[0]] * np.arange(1, len(waiting) + 1))
            count = np.count_nonzero(busy >= (1 - MOST_IDLE if mixes_steps else 1))
            alike, waiting = waiting[:count], waiting[count:]
            pieces = math.ceil(count / group_size(int(batch_sizes[alike].max())))
            yield from np.array_split(alike, pieces) if pieces > 1 else [alike]
