import csv
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np

from fedminimax import Config
from fedminimax.data.reading import read_new_rows
from fedminimax.data.source import NewRows
from fedminimax.training.build import read_data

NAMES = ["age", "balance", "city", "joined", "churn"]
CITIES = ["Zürich", "New York", "Lyon"]


def customers(count=60, seed=0):
    """Synthetic rows, as a dict of columns. Every balance is different, so it tells which row is which."""
    rng = np.random.default_rng(seed)
    return {
        "age": rng.integers(18, 60, count).tolist(),
        "balance": (rng.permutation(count) * 150.25 - 999.5).tolist(),
        "city": [CITIES[index] for index in rng.permutation(count) % 3],
        "joined": [date(2024, 1, 13) + timedelta(int(days)) for days in rng.integers(0, 300, count)],
        "churn": ["no" if row % 3 else "yes" for row in range(count)],
    }


def write(columns, path="table.csv", header=True, **dialect):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n", **dialect)
        writer.writerows([*[list(columns)] * header, *zip(*columns.values(), strict=True)])
    return str(path)


def read(path, **settings):
    return read_data(Config(dataset=str(path), **settings))


def encoded_by(encoding, path, **settings):
    rows = read_new_rows(NewRows.of(Config(**settings), path=Path(path), encoding=encoding))
    return rows.cells, rows.values, rows.warnings


def encoded(path, dataset, **settings):
    return encoded_by(dataset.encoding, path, **settings)


def parts(dataset):
    return [part for part in (dataset.train, dataset.validation, dataset.test) if part]


def kinds(dataset):
    return {column["name"]: column["kind"] for column in dataset.encoding["columns"]}


def decoded(inputs, encoding):
    """Each column's values, worked back from inputs as the format is documented. None is missing."""
    columns, cells = {}, iter(inputs.double().numpy().T)
    for column in encoding["columns"]:
        if column["kind"] == "category":
            hot = np.array([next(cells) for _ in column["values"]])
            values = [column["values"][row.argmax()] if row.any() else "(other)" for row in hot.T]
        else:
            values = (next(cells) * column["scale"] + column["mean"]).tolist()
        flags = next(cells) if column["flag_missing"] else np.zeros(len(values))
        columns[column["name"]] = [None if flag else value for value, flag in zip(values, flags, strict=True)]
    return columns


def same(first, second):
    pairs = zip(parts(first), parts(second), strict=True)
    return all(one.values.equal(other.values) and one.labels.equal(other.labels) for one, other in pairs)


def seconds(moment):
    parsed = datetime.fromisoformat(str(moment))
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def onnx_feed(path, encoding, delimiter=","):
    """The inputs of an exported model, from a CSV with decimal points and ISO dates, by the csv module alone."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, None if encoding["header"] else encoding["names"], delimiter=delimiter))
    feed = {}
    for column in encoding["columns"]:
        cells, convert = [row[column["name"]] for row in rows], seconds if column["kind"] == "date" else float
        if column["kind"] == "category":
            feed[column["name"]] = np.array(cells, object)
        else:
            feed[column["name"]] = np.array([np.nan if cell in ("", "?", "NA") else convert(cell) for cell in cells])
    return feed


def patients(count=200, seed=0):
    """Synthetic rows. Old age and high cholesterol go with illness, and costs have a long tail."""
    rng = np.random.default_rng(seed)
    age, chol, noise = rng.normal(size=(3, count))
    return {
        "age": (55 + 9 * age).round(),
        "chol": (240 + 45 * chol).round(),
        "weight": rng.normal(75, 12, count).round(1),
        "cost": rng.lognormal(4, 1.9, count).round(2),
        "visits": rng.integers(3, size=count),
        "ill": (age + chol + noise > -0.5).astype(int),
    }
