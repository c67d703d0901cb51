"""What the flags say that each column is for."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedminimax.config import Config
from fedminimax.data.tables.table import INDEX, find_column
from fedminimax.data.tables.words import quoted
from fedminimax.errors import InputError, flag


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


def purposes_of(config: Config, names: list[str], elsewhere: Sequence[str]) -> Purposes:
    """`elsewhere` are the columns that only some files have. They can be dropped."""
    settings = ("label", "client_column", "group_column", "split_column")
    label, client, group, split = (
        find_column(typed, names, flag(setting)) if (typed := getattr(config, setting)) else "" for setting in settings
    )
    dropped = _several(config, "drop_columns", [*names, *elsewhere])
    categorical, numeric = (set(_several(config, setting, names)) for setting in ("categorical", "numeric"))
    if both := categorical & numeric:
        raise InputError(f"{quoted(min(both))} is in both --categorical and --numeric. Keep it in one.")
    withheld = {INDEX: "row labels"} if INDEX in names and label != INDEX else {}
    withheld |= dict.fromkeys(dropped, "--drop-columns")
    withheld |= {client: "names the clients", group: "names the groups", split: "names the splits"}
    withheld.pop("", None)
    if label in withheld and label != client:
        raise InputError(
            f"{quoted(label)} cannot be the label and be left out ({withheld[label]}). Change either flag."
        )
    candidates = [name for name in names if name not in withheld and name != label]
    if len(candidates) < (1 if label else 2):
        raise InputError(
            f"a label and a feature take two columns, and the table has {len(names)}, of which {len(withheld)} are "
            "left out. Leave fewer out, or give --delimiter if the columns were not told apart."
        )
    return Purposes(label or candidates.pop(), client, group, split, categorical, numeric, withheld, candidates)


def _several(config: Config, setting: str, names: list[str]) -> list[str]:
    typed = list(getattr(config, setting))
    # The command line splits at commas, which a name may hold.
    whole = [name for name in names if len(typed) > 1 and [part.strip() for part in name.split(",")] == typed]
    return whole or [find_column(name, names, flag(setting)) for name in typed]
