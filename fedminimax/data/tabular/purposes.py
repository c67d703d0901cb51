"""What the flags say that each column is for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedminimax.config.spellings import name_key
from fedminimax.data.needs import Columns
from fedminimax.data.specs import ColumnSpec
from fedminimax.data.tabular.encoding import has_codes
from fedminimax.data.tabular.table import INDEX, find_column
from fedminimax.errors import InputError, flag
from fedminimax.utils.text import as_typed, quoted


@dataclass(frozen=True)
class Purposes:
    label: str
    # Each is empty if no column has that purpose.
    client: str
    group: str
    split: str
    categorical: set[str]
    numeric: set[str]
    # The columns, besides the label, that the model must not see, each with the reason.
    withheld: dict[str, str]
    candidates: list[str]
    # The column of image paths, if any. The model then sees no candidate.
    image: str = ""
    # All the labels where there are several, `label` being the first.
    multilabel: Sequence[str] = ()
    # The columns whose values make the task's subgroups. They may have any other purpose too.
    subgroups: Sequence[str] = ()
    time: str = ""
    # Whether the label is among the candidates, as it is for a generator.
    generates: bool = False

    @property
    def needed(self) -> list[str]:
        """The columns of a labelled row."""
        return [*([self.image] if self.image else self.candidates), self.label, *self.multilabel]

    @property
    def optional(self) -> list[str]:
        """The columns that a site may lack, since they are inputs and nothing else."""
        special = (self.time, *self.subgroups, *([self.label, self.client] if self.generates else ()))
        return [] if self.image else [name for name in self.candidates if name not in special]

    def forced(self, name: str) -> str:
        """Return the kind that a flag has set for the column, if any."""
        return "category" if name in self.categorical else "number" if name in self.numeric else ""


def purposes_of(spec: ColumnSpec, names: list[str], elsewhere: Sequence[str]) -> Purposes:
    """`elsewhere` are the columns that only some files have. They can be dropped."""
    settings = ("client_column", "group_column", "split_column", "image_column")
    client, group, split, image = (
        find_column(typed, names, flag(setting)) if (typed := getattr(spec, setting)) else "" for setting in settings
    )
    labels = columns_named(spec.label, names, "--label")
    label = labels[0] if labels else ""
    dropped = _several(spec, "drop_columns", [*names, *elsewhere])
    categorical, numeric = (set(_several(spec, setting, names)) for setting in ("categorical", "numeric"))
    if both := categorical & numeric:
        raise InputError(f"{quoted(min(both))} is in both --categorical and --numeric. Keep it in one.")
    withheld = {INDEX: "row labels"} if INDEX in names and label != INDEX else {}
    withheld |= dict.fromkeys(dropped, "--drop-columns")
    withheld |= {client: "names the clients", group: "names the groups", split: "names the splits"}
    protected = _needed(spec.needs.protected_columns, names)
    withheld |= {image: "names the images"} | dict.fromkeys(protected, "protected")
    withheld.pop("", None)
    if name := next((name for name in labels if name in withheld and name != client), ""):
        raise InputError(f"{quoted(name)} cannot be the label and be left out ({withheld[name]}). Change either flag.")
    candidates = [name for name in names if name not in withheld and name not in labels]
    if len(candidates) < (not label) + (not image):
        raise InputError(
            f"a label and a feature take two columns, and the table has {len(names)}, of which {len(withheld)} are "
            "left out. Leave fewer out, or give --delimiter if the columns were not told apart."
        )
    time = spec.time_column and find_column(spec.time_column, names, "--time-column")
    last = -2 if candidates[-1:] == [time] and len(candidates) > 1 and spec.conventions > 1 else -1
    label, multilabel = label or candidates.pop(last), labels if len(labels) > 1 else ()
    if spec.needs.generates:
        if multilabel:
            raise InputError("a generator makes every column, and is judged by one label. Name one with --label.")
        if client not in (*dropped, group):
            withheld.pop(client, None)
        candidates = [name for name in names if name not in withheld]
        return Purposes(
            label, client, group, split, categorical, numeric, withheld, candidates, time=time, generates=True
        )
    column = spec.needs.subgroup_column
    subgroups = [find_column(column.typed, names, column.flag)] if column else protected
    return Purposes(
        label, client, group, split, categorical, numeric, withheld, candidates, image, multilabel, subgroups, time
    )


def check_columns_of_init(encoding: Mapping[str, Any], purposes: Purposes) -> None:
    """Refuse a table that does not give --init, which has this `encoding`, all of its inputs."""
    for column in encoding.get("columns", ()):
        name = column["name"]
        if purposes.generates != has_codes(column):
            kind = "generator" if has_codes(column) else "model that predicts"
            raise InputError(f"--init is a {kind}, and this run trains none. Give another, or leave --init out.")
        if name == purposes.label and not purposes.generates:
            label = as_typed(encoding["label"])
            raise InputError(
                f"--init takes {quoted(name)} as an input, and here it is the label. Give --label {label}."
            )
        if name not in purposes.candidates:
            raise InputError(f"--init was trained on the column {quoted(name)}. Keep it, or leave --init out.")


def columns_named(typed: str, names: Sequence[str], flag: str) -> list[str]:
    """The column that `typed` names, or else those that it lists with commas."""
    is_one = any(name_key(name) == name_key(typed) for name in names)
    words = [typed] if is_one else [word.strip() for word in typed.split(",")]
    found = [find_column(word, names, flag) for word in words if word]
    if twice := [name for name in found if found.count(name) > 1]:
        raise InputError(f"{flag} names {quoted(twice[0])} twice. Name it once.")
    return found


def _needed(columns: Columns | None, names: Sequence[str]) -> list[str]:
    return columns_named(columns.typed, names, columns.flag) if columns else []


def _several(spec: ColumnSpec, setting: str, names: list[str]) -> list[str]:
    typed = list(getattr(spec, setting))
    # The command line splits at commas, which a name may hold.
    whole = [name for name in names if len(typed) > 1 and [part.strip() for part in name.split(",")] == typed]
    return whole or [find_column(name, names, flag(setting)) for name in typed]
