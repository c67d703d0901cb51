"""What the tasks that score samples have in common."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedminimax.communication import Communicator
from fedminimax.data import Dataset, Samples
from fedminimax.errors import InputError, suggestion

INPUT_VALUES_PER_PASS = 200_000


def positive_classes(dataset: Dataset, positive: Sequence[str | int]) -> Tensor:
    """For each class, whether `--positive` names it."""
    chosen = torch.zeros(len(dataset.classes), dtype=torch.bool, device=dataset.train.labels.device)
    chosen[[_class_index(str(name), dataset.classes) for name in positive]] = True
    for part, samples in (("training", dataset.train), ("test", dataset.test)):
        count = int(chosen[samples.labels].sum())
        if count in (0, len(samples)):
            raise InputError(
                f"with --positive {','.join(map(str, positive))}, every {part} row is "
                f"{'positive' if count else 'negative'}. Choose labels so that both kinds occur, or add rows."
            )
    return chosen


def _class_index(name: str, classes: Sequence[str]) -> int:
    if name in classes:
        return classes.index(name)
    matches = [index for index, known in enumerate(classes) if _same_label(name, known)]
    if len(matches) != 1:
        shown = ", ".join(classes[:20]) + (", …" if len(classes) > 20 else "")
        raise InputError(f"--positive {name} is not a label of the data.{suggestion(name, classes)} Labels: {shown}.")
    return matches[0]


def _same_label(typed: str, known: str) -> bool:
    typed = {"true": "1", "false": "0"}.get(typed.lower(), typed) if known.isdigit() else typed
    try:
        return float(typed) == float(known)
    except ValueError:
        return typed.lower() == known.lower()


def as_rows(outputs: Tensor, labels: Tensor) -> Tensor:
    """Give a squeezed single output its last dimension back."""
    return outputs.unsqueeze(-1) if outputs.shape == labels.shape else outputs


@torch.no_grad()
def predict(network: nn.Module, samples: Samples, communicator: Communicator) -> Tensor:
    """The network's outputs on all the samples, [samples, outputs]. Each rank computes its share."""
    dtype = next(parameter for parameter in network.parameters() if parameter.requires_grad).dtype
    mine = communicator.my_share(len(samples))
    step = math.ceil(INPUT_VALUES_PER_PASS / math.prod(samples.shape))
    pieces = [slice(start, min(start + step, mine.stop)) for start in range(mine.start, mine.stop, step)]
    # A rank whose share is empty still has to know the outputs' width.
    inputs = (samples.inputs(piece).to(dtype) for piece in pieces or [slice(0, 1)])
    outputs = torch.cat([network(piece).reshape(len(piece), -1) for piece in inputs])
    return communicator.concatenate(outputs[: mine.stop - mine.start])


def constant_outputs(outputs: Tensor) -> str:
    """A description of the collapse if all samples get the same outputs, else nothing."""
    same = len(outputs) > 1 and (outputs - outputs[0]).abs().max() < 1e-6
    return "the network gives every test sample the same output" if same else ""
