"""What the tasks that score samples have in common."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fedminimax.data import Dataset, Samples
from fedminimax.data.labels import affirmative, expanded
from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError, OneClassError, suggestion
from fedminimax.models.false_warnings import without_gradients
from fedminimax.utils.inputs import in_precision

# A processor is fastest while a pass fits in its cache. A GPU needs far more to be busy.
INPUT_VALUES_PER_PASS, ON_A_GPU = 200_000, 8_000_000

MOST_SCARCE_CLASSES = 20


def positive_classes(dataset: Dataset, positive: Sequence[str | int]) -> Tensor:
    """For each class, whether `--positive` names it."""
    chosen = torch.zeros(len(dataset.classes), dtype=torch.bool, device=dataset.train.device)
    chosen[class_indices(positive, dataset.classes)] = True
    if kind := only_kind(chosen, dataset.train):
        raise OneClassError(
            f"with {','.join(map(str, positive))} as the positive label, every training row is {kind}. "
            "Add rows of both kinds, or change --positive."
        )
    return chosen


def class_indices(positive: Sequence[str | int], classes: Sequence[str]) -> list[int]:
    # The command line splits at commas, which a label may hold.
    typed = expanded(positive, classes)
    names = [label for label in classes if [part.strip() for part in label.split(",")] == typed] or typed
    return [_class_index(name, classes) for name in names]


def only_kind(is_positive: Tensor, samples: Samples) -> str:
    """Whether the samples are all positive or all negative, in a word. Empty if there are both."""
    positives = int(samples.class_counts(len(is_positive))[is_positive].sum())
    return {0: "negative", len(samples): "positive"}.get(positives, "")


def default_positive(dataset: Dataset) -> tuple[str]:
    """The label that says yes, or else the rarest."""
    if label := affirmative(dataset.classes):
        return (label,)
    sizes = dict(zip(dataset.classes, dataset.class_sizes(), strict=True))
    if len(sizes) > MOST_SCARCE_CLASSES and sum(sizes.values()) < 5 * len(sizes):
        raise InputError(
            f"the label has {len(sizes):,} values in {sum(sizes.values()):,} training rows, so it seems to be a "
            "quantity. Give --task regress, or name the positive values with --positive."
        )
    return (min(reversed(sizes), key=lambda name: sizes[name] or math.inf),)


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
        return typed.lower() == known.strip().lower()


def is_continuous(samples: Samples) -> bool:
    """Whether a row is one tensor of floats or pixels, which may be perturbed or generated."""
    return samples.dtype.is_floating_point or samples.dtype == torch.uint8


def as_rows(outputs: Tensor, labels: Tensor) -> Tensor:
    """A row of outputs for each label, also from a model that squeezes them."""
    return outputs.reshape(*labels.shape, -1)


def logit(outputs: Tensor) -> Tensor:
    """The log-odds of the score, which is softmax(outputs)[1] or the sigmoid of a single output."""
    if outputs.shape[-1] == 1:
        return outputs.squeeze(-1)
    negative, positive, *others = outputs.unbind(-1)
    return positive - (torch.stack([negative, *others]).logsumexp(0) if others else negative)


def rows_per_pass(samples: Samples) -> int:
    return math.ceil((ON_A_GPU if samples.labels.is_cuda else INPUT_VALUES_PER_PASS) / samples.row_size)


@without_gradients()
def predict(
    network: nn.Module,
    samples: Samples,
    communicator: Communicator,
    shortcut: Callable[[Samples, slice], Tensor] | None = None,
) -> Tensor:
    """The network's outputs on all the samples, [samples, outputs]. Each rank computes its share."""
    dtype = next(parameter for parameter in network.parameters() if parameter.requires_grad).dtype

    def compute(rows: slice) -> Tensor:
        outputs = shortcut(samples, rows) if shortcut else network(in_precision(samples.inputs(rows), dtype))
        return as_rows(outputs, samples.labels[rows])

    return communicator.map_rows(compute, len(samples), rows_per_pass(samples)).double()


def constant_outputs(outputs: Tensor) -> str:
    """A description of the collapse if all samples get the same outputs, else nothing."""
    same = len(outputs) > 1 and (outputs - outputs[0]).abs().max() <= 1e-6 * outputs.abs().max()
    return "the network gives every input the same output" if same else ""
