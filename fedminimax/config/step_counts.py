"""What `--local-steps` means: one count for all clients, or a range such as 2:20."""

from typing import Any, Protocol

from fedminimax.config.values import whole
from fedminimax.errors import InputError

MOST_STEPS = 100_000


class Steps(Protocol):
    @property
    def local_steps(self) -> int | str: ...

    @property
    def local_epochs(self) -> int: ...


def count_or_range(value: Any) -> int | str:
    ends = value.split(":", 1) if isinstance(value, str) else [value]
    try:
        fewest, most = map(whole(1, MOST_STEPS), (ends[0], ends[-1]))
    except InputError:
        raise InputError(
            f"expected a whole number from 1 to {MOST_STEPS:,}, or a range of them such as 2:20; got {value!r}."
        ) from None
    if fewest > most:
        raise InputError(f"a range starts with its smaller end. Give {most}:{fewest}.")
    return fewest if fewest == most else f"{fewest}:{most}"


def step_range(steps: Steps) -> tuple[int, int]:
    ends = str(steps.local_steps).split(":")
    return int(ends[0]), int(ends[-1])


def usual_steps(steps: Steps) -> int:
    """K wherever one number must stand for all clients, as in a stage's length: the middle of the range."""
    return sum(step_range(steps)) // 2


def steps_differ(steps: Steps) -> bool:
    return isinstance(steps.local_steps, str) or bool(steps.local_epochs)
