"""What was read, in a few lines however large the table is."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from fedminimax.data.dataset import DATE, Dataset, Indices
from fedminimax.data.labels import affirmative
from fedminimax.data.splitting import TEST, TRAIN, VALIDATION
from fedminimax.data.tabular.encoding import DAY, WEEK, YEAR, Encoding, Scaling, has_codes
from fedminimax.data.tabular.labels import named_classes
from fedminimax.data.tabular.times import Times
from fedminimax.utils.text import counted, shown, some

MOST_LISTED = 40
MOST_CLIENTS = 20
TITLES = {"number": "numbers", "date": "dates", "category": "one-hot"}
CYCLES = {DAY: "hour", WEEK: "weekday", YEAR: "season"}


def described(lines: Mapping[str, str]) -> str:
    return "\n".join(_wrapped(title, line) for title, line in lines.items() if line)


def _wrapped(title: str, line: str) -> str:
    """Breaks between the items of a list, since names hold spaces."""
    rows = [f"{title:<8}"]
    for item in re.split(r"(?<=[,;]) ", line):
        if len(rows[-1]) > 8 and len(rows[-1]) + len(item) >= 120:
            rows.append(" " * 8)
        rows[-1] += f" {item}"
    return "\n".join(rows)


def describe_rows(source: str, dataset: Dataset, unlabelled: int, left_out: int) -> str:
    parts = {"train": len(dataset.train), "validate": len(dataset.validation or ()), "test": len(dataset.test)}
    parts |= {"without a label set aside": unlabelled, "left out": left_out}
    uses = [f"{count:,} {use}" for use, count in parts.items() if count]
    return f"{source}; {counted(sum(parts.values()), 'row')}: {', '.join(uses)}"


def describe_times(column: str, times: Times, roles: Indices) -> dict[str, str]:
    are_dates, has_clock = times.field == DATE, (times.values % DAY > 0).any()

    def written(time: float) -> str:
        if not are_dates:
            return f"{time:.15g}"
        return str(np.datetime_as_string(np.datetime64(int(time), "s"), "s" if has_clock else "D"))

    parts = {"train": TRAIN, "validate": VALIDATION, "test": TEST}
    own = {use: times.values[roles == role] for use, role in parts.items()}
    spans = [f"{use} {written(each.min())} to {written(each.max())}" for use, each in own.items() if len(each)]
    return {"time": f"{shown(column)}, read as {'dates' if are_dates else 'plain numbers'}; {', '.join(spans)}"}


def describe_columns(encodings: Sequence[Encoding], dropped: Mapping[str, str]) -> dict[str, str]:
    kinds, reasons = defaultdict(list), defaultdict(list)
    for column in encodings:
        notes = len(column["values"]) if "values" in column else _treatment(column)
        kinds[column["kind"]].append(shown(column["name"]) + ("" if notes == "" else f" ({notes})"))
    for name, reason in dropped.items():
        reasons[reason].append(shown(name))
    flagged = some((shown(column["name"]) for column in encodings if column["flag_missing"]), MOST_LISTED)
    is_generated = any(map(has_codes, encodings))
    titles = TITLES | {"category": "words"} if is_generated else TITLES
    return {title: some(kinds[kind], MOST_LISTED) for kind, title in titles.items()} | {
        "missing": flagged and f"{'generated' if is_generated else 'filled and flagged'} in {flagged}",
        "dropped": "; ".join(f"{some(names, MOST_LISTED // 2)} ({reason})" for reason, names in reasons.items()),
    }


def _treatment(column: Encoding) -> str:
    """What is done besides standardising."""
    scaling = Scaling.of(column)
    if column["kind"] == "number" and scaling.cycles:
        return "time of day"
    notes = [shown(column["unit"])] if "unit" in column else []
    if scaling.knee:
        notes.append("log")
    cycles = " and ".join(CYCLES[period] for period in scaling.cycles)
    if not scaling.level:
        notes.append(f"only {cycles or 'flags'}")
    elif cycles:
        notes.append(f"also {cycles}")
    if scaling.spikes:
        is_date = column["kind"] == "date"
        days = (str(np.datetime64(int(spike // DAY), "D")) for spike in scaling.spikes)
        notes.append(" and ".join(days if is_date else (f"{spike:.10g}" for spike in scaling.spikes)) + " flagged")
    return "; ".join(notes)


def describe_labels(name: str, dataset: Dataset, positive: Sequence[str | int]) -> dict[str, str]:
    if dataset.multilabel:
        several = []
        for each, (negatives, positives) in zip(dataset.multilabel, dataset.label_counts(), strict=True):
            unknown = f" with {count:,} unknown" if (count := len(dataset.train) - negatives - positives) else ""
            several.append(f"{shown(each)} {positives:,} of {negatives + positives:,}{unknown}")
        return {"labels": f"positive training rows: {some(several, MOST_LISTED)}"}
    if dataset.has_targets:
        return {"label": f"{shown(name)}, a number"}
    sizes, owners = dataset.class_sizes(), dataset.train.owners
    classes = [shown(label) for label in dataset.classes]
    counts = some((f"{label} ({size:,})" for label, size in zip(classes, sizes, strict=True)), 12)
    chosen = named_classes(dataset.classes, positive)
    label = {"label": f"{shown(name)}; training rows of each class: {counts}"}
    if not chosen and len(classes) > 2:
        return label
    if not chosen and (yes := affirmative(dataset.classes)):
        chosen = [dataset.classes.index(yes)]
    how = "" if chosen else ", the rarest label"
    chosen = chosen or [max(index for index, size in enumerate(sizes) if size == min(filter(None, sizes)))]
    positives = sum(sizes[index] for index in chosen)
    share = f"{some(classes[index] for index in chosen)}{how}: {positives / sum(sizes):.1%} of the training rows"
    if owners is not None:
        share += f"; by client: {_shares_by_client(owners, np.isin(dataset.train.labels, chosen))}"
    return label | {"positive": share}


def _shares_by_client(owners: np.ndarray, is_positive: np.ndarray) -> str:
    names, clients, sizes = np.unique(owners, return_inverse=True, return_counts=True)
    shares = np.bincount(clients, is_positive) / sizes
    if len(names) > MOST_CLIENTS:
        return (
            f"{shares.min():.1%} to {shares.max():.1%} over {len(names):,} clients, with a median of "
            f"{np.median(shares):.1%}; {(shares == 0).sum():,} have no positive row"
        )
    clients_shown = zip(map(shown, names), shares, sizes, strict=True)
    return ", ".join(f"{name} {share:.1%} of {size:,}" for name, share, size in clients_shown)
