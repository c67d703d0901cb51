"""What a setting needs of the data. A run whose data cannot honour a setting is refused."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedminimax.config.catalog import TABULAR
from fedminimax.config.data_kinds import (
    AT_SITES,
    GIVEN_AS_OBJECTS,
    UNREADABLE,
    is_arff_name,
    is_table_name,
    kind_of,
    open_unpacked,
)
from fedminimax.config.input_scaling import fits_scale
from fedminimax.errors import flag

FORMS_BY_FIRST_BYTES = {b"PAR1": "parquet", b"PK\3\4": "workbook"}


@dataclass(frozen=True)
class Need:
    """This is a `Condition` that the data decides."""

    what: str
    is_met: Callable[[Any], bool]
    fix: str = "Leave it out."

    def __call__(self, config: Any) -> str:
        return "" if self.is_met(config) else f"it needs {self.what}"

    def fault(self, setting: str, data: str) -> str:
        return f"{flag(setting)} needs {self.what}, and the data is {data}."


def _is(*kinds: str) -> Callable[[Any], bool]:
    return lambda config: kind_of(config.dataset) in kinds


def _has_label_columns(config: Any) -> bool:
    # A study does not say which named dataset its sites hold.
    return kind_of(config.dataset) == "table" or config.dataset in ("celeba", "named-at-sites")


def _lists_images(config: Any) -> bool:
    return kind_of(config.dataset) == "table" and bool(config.image_column)


def _encodes(*kinds: str) -> Callable[[Any], bool]:
    return lambda config: kind_of(config.dataset) in kinds and not _lists_images(config)


def _is_stored_as(*forms: str) -> Callable[[Any], bool]:
    """One such file is enough, since a folder's tables may differ, and so may those of real sites."""

    def is_met(config: Any) -> bool:
        if kind_of(config.dataset) != "table":
            return False
        if config.dataset in AT_SITES:
            return True
        places = [each for each in (config.dataset, config.test_data) if each and each not in GIVEN_AS_OBJECTS]
        try:
            return any(form in forms for place in places for form in _forms_in(Path(place)))
        except UNREADABLE:  # The reader says what is wrong with the file.
            return True

    return is_met


def _forms_in(place: Path) -> Iterator[str]:
    for path in filter(is_table_name, place.iterdir()) if place.is_dir() else [place]:
        with open_unpacked(path) as file:
            yield FORMS_BY_FIRST_BYTES.get(file.read(4), "arff" if is_arff_name(path) else "text")


TABLE = Need("a table", _is("table"))
LABEL_COLUMNS = Need("a table, or celeba", _has_label_columns)
TEST_FILE = Need(
    "a table or a LIBSVM file", _is(*TABULAR), "Put test rows in an .npz as x_test, or in a folder named test."
)
INPUT_COLUMNS = Need("a table whose columns are the inputs", _encodes("table"))
FITTED_INPUTS = Need(
    "a table's columns, a LIBSVM file, or arrays or images that the run scales",
    lambda config: _encodes(*TABULAR)(config) or fits_scale(vars(config)),
)
SUMMARIES = Need(
    "a table, a LIBSVM file, real sites, or arrays or images that the run scales",
    lambda config: _is(*TABULAR)(config) or config.dataset in AT_SITES or fits_scale(vars(config)),
)
TIMES = Need("--time-column", lambda config: _is("table")(config) and bool(config.time_column))

TEXT_TABLE = Need("a table in delimited text", _is_stored_as("text"))
TEXT = Need(
    "delimited text, ARFF or a LIBSVM file",
    lambda config: _is("libsvm")(config) or _is_stored_as("text", "arff")(config),
)
GRID = Need("a table in delimited text or a workbook", _is_stored_as("text", "workbook"))
WORKBOOK = Need("a workbook", _is_stored_as("workbook"))
LIBSVM = Need("a LIBSVM file", _is("libsvm"))
CAN_LOG = Need("a CAN log", _is("can"))

IMAGE_LIST = Need("the table that lists the images", _is("table"), "Give its file as --dataset.")
LISTED_IMAGES = Need("a table with --image-column", _lists_images)
IMAGE_FILES = Need("image files", lambda config: _is("images")(config) or _lists_images(config))
IMAGES = Need("images", lambda config: not _is(*TABULAR, "can")(config) or _lists_images(config))
