"""The public tables of the comparison, each as one training file and one test file."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from sklearn.model_selection import train_test_split

ADULT = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation", "relationship"),
    *("race", "sex", "capital-gain", "capital-loss", "hours-per-week", "native-country", "income"),
)
HEART = (
    *("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg"),
    *("thalach", "exang", "oldpeak", "slope", "ca", "thal", "disease"),
)
SKEWED = {"partition": "dirichlet", "clients": 10, "concentration": 0.5}
# How each table's rows are dealt to clients.
CLIENTS: dict[str, dict[str, Any]] = {
    "bank": {"client_column": "job"},
    "adult": SKEWED,
    "mammography": SKEWED,
    "heart": {"client_column": "hospital"},
}


class Files(NamedTuple):
    """The label is their last column."""

    train: Path
    test: Path


def write(name: str, data: Path, work: Path) -> Files:
    files = Files(work / f"{name}-train.csv", work / f"{name}-test.csv")
    for rows, path in zip(_parts(name, data), files, strict=True):
        rows.convert_dtypes().to_csv(path, index=False)
    return files


def _parts(name: str, data: Path) -> list[pd.DataFrame]:
    if name == "adult":
        return [_adult(data / f"tables/adult-{part}.csv.gz") for part in ("train", "test")]
    if name == "bank":
        rows = pd.read_csv(data / "tables/bank.csv", sep=None, engine="python")
    elif name == "heart":
        rows = pd.concat(map(_hospital, sorted((data / "heart").iterdir())))
    else:
        rows = pd.read_csv(data / "tables/mammography.csv", names=[*"abcdef", "calcified"], quotechar="'")
    return train_test_split(rows, test_size=0.25, random_state=0, stratify=rows.iloc[:, -1])


def _adult(path: Path) -> pd.DataFrame:
    rows = pd.read_csv(path, names=ADULT, skipinitialspace=True, na_values="?", comment="|")
    return rows.assign(income=rows["income"].str.rstrip("."))


def _hospital(path: Path) -> pd.DataFrame:
    rows = pd.read_csv(path, names=HEART, na_values="?")
    rows.insert(0, "hospital", path.stem.removeprefix("processed."))
    return rows.assign(disease=(rows["disease"] > 0).astype(int))
