"""What a task needs of its rows. The readers and the sites go by this, and never by a task's name."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

# With "any", a table's label is a class, and an array's is a number if it cannot be a class.
LabelKind = Literal["any", "class", "number"]
LABEL_KINDS: tuple[LabelKind, ...] = get_args(LabelKind)


class Columns(NamedTuple):
    """Some columns of a table, as the user has typed them after a flag."""

    typed: str
    flag: str


@dataclass(frozen=True, kw_only=True)
class RowNeeds:
    label: LabelKind
    # Whether every row must have a label.
    requires_labels: bool
    # Whether the classes are always divided into positive and negative, and not only when --positive is given.
    has_sides: bool = False
    # Whether inputs that are integers stay so, as tokens must. Otherwise they become floats.
    keeps_integers: bool = False
    # How far the task may move an input. No input is divided by less, or such a move would swamp all the others.
    perturbation: float = 0
    # Whether all rows must be in memory at once, and may not be loaded batch by batch.
    in_memory: bool = False
    # The column whose values part the rows into subgroups.
    subgroup_column: Columns | None = None
    # Columns that the model must not see. Their values and the label together part the rows into subgroups.
    protected_columns: Columns | None = None
    # Whether the losses depend on every client's number of rows, which each site must then be told.
    client_sizes: bool = False
    # Whether the losses depend on the mean of the clients' shares of each class, where the clients differ in size.
    mean_class_shares: bool = False
    # Whether the training rows are counted under a model, in order to correct it.
    for_correction: bool = False
    # Whether the task makes such rows. A table then gives a code for each cell, the label's too, and needs no label.
    generates: bool = False

    @property
    def has_subgroups(self) -> bool:
        return bool(self.subgroup_column or self.protected_columns)
