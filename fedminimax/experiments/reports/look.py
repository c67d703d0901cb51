"""What a user may choose of a report's curves. Importable without Matplotlib."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fedminimax.config import values
from fedminimax.config.declaration import read_flag
from fedminimax.errors import InputError, suggestion
from fedminimax.experiments.reports.gathering import Panel

# Each with its column of metrics.csv, and its axis's title.
COSTS = {
    "rounds": ("round", "rounds"),
    "bytes": ("bytes", "bytes sent, both ways"),
    "uplink": ("bytes_up", "bytes sent by the clients"),
    "downlink": ("bytes_down", "bytes sent to the clients"),
    "gradients": ("gradients", "per-sample gradient evaluations"),
    "seconds": ("seconds", "seconds of training"),
}
SCALE = values.one_of("auto", "linear", "log")

# The ways to read one word of --labels, each as a new label by its old one.
Renaming = Mapping[str, str]


@dataclass(frozen=True)
class Look:
    x: Sequence[str] = ("rounds", "bytes", "uplink", "gradients", "seconds")
    x_scale: str = "auto"
    y_scale: str = "auto"
    labels: Sequence[Renaming] = ()
    # The labels that come first.
    order: Sequence[str] = ()
    # A picture's width and height in inches. Empty leaves them to its legend.
    size: Sequence[float] = ()

    @classmethod
    def read(cls, **given: Any) -> Self:
        readers = {"x": _costs, "x_scale": SCALE, "y_scale": SCALE, "labels": _labels, "order": _words, "size": _size}
        return cls(
            **{name: read_flag(name, readers[name], value) for name, value in given.items() if value is not None}
        )

    def arrange(self, panels: Sequence[Panel]) -> None:
        """Rename and sort the lines. `order` takes their old labels or their new ones."""
        for panel in panels if "uplink" in self.x and "bytes" not in self.x else ():
            panel.counted_bytes = "bytes_up"
        known = list(dict.fromkeys(line.label for panel in panels for line in panel.lines))
        labels = {}
        for renaming in self.labels:
            old = max(renaming, key=lambda label: (label in known, len(label)))
            labels[old] = renaming[old]
        for label in (*labels, *(each for each in self.order if each not in labels.values())):
            if label not in known:
                raise InputError(
                    f"no line is labelled {label!r}.{suggestion(label, known)} They are: {'; '.join(known)}."
                )
        if len(set(renamed := [labels.get(label, label) for label in known])) < len(renamed):
            raise InputError("--labels gives two lines the same label. Change one.")
        places = {labels.get(label, label): place for place, label in enumerate(self.order)}
        for panel in panels:
            for line in panel.lines:
                line.label = labels.get(line.label, line.label)
            panel.lines.sort(key=lambda line: places.get(line.label, len(places)))
            panel.is_ordered = bool(places)


def _costs(value: Any) -> tuple[str, ...]:
    """By their names, or by their columns'."""
    names = {column: name for name, (column, _) in COSTS.items()}
    costs = values.several(lambda word: names.get(word) or values.one_of(*COSTS)(word))(value)
    return tuple(costs or Look.x)


def _words(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(map(values.text, value))


def _labels(value: Any) -> list[Renaming]:
    """Read a mapping, or words of the form OLD=NEW. Either label may hold `=`, and `:=` then says where they part."""
    if isinstance(value, Mapping):
        return [{values.text(old): values.text(new)} for old, new in value.items()]
    return list(map(_renaming, _words(value)))


def _renaming(word: str) -> Renaming:
    marks = re.finditer(":=" if ":=" in word else "=", word)
    pairs = [(word[: mark.start()].strip(), word[mark.end() :].strip()) for mark in marks]
    if not (renaming := {old: new for old, new in pairs if old and new}):
        raise InputError("expected OLD=NEW for each line, as in CODASCA=ours.")
    return renaming


def _size(value: Any) -> tuple[float, ...]:
    sides = values.several(values.number(1.5, 40))(value.replace("x", ",") if isinstance(value, str) else value)
    if len(sides) != 2:
        raise InputError(f"expected the width and the height in inches, as in 3.5,2.8; got {value!r}.")
    return sides
