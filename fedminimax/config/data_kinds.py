"""What kind of data `--dataset` names. The kind chooses the reader, the recipes and the settings that apply."""

from pathlib import Path

from fedminimax.config.catalog import DATASETS

# The kinds that have columns.
TABULAR = ("table", "libsvm")


def kind_of(dataset: str) -> str:
    """One of: named, code, npz, images, table, libsvm, can."""
    if dataset in DATASETS:
        return "named"
    path = Path(dataset)
    if not path.exists() and ":" in path.name:
        return "code"
    if path.is_dir():
        return "images"
    return "npz" if path.suffix.lower() == ".npz" else "table"
