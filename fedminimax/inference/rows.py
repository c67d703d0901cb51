"""Reading the rows to predict on, as the model's training rows were read."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fedminimax.config import Config
from fedminimax.config.catalog import TABULAR
from fedminimax.config.data_needs import TABLE, Need
from fedminimax.config.settings import IMAGE_SETTINGS, NEW_ROW_SETTINGS, SETTINGS
from fedminimax.data.reading import read_new_rows
from fedminimax.data.source import Inputs, NewRows
from fedminimax.data.specs import ImageSpec
from fedminimax.errors import InputError, flag, suggestion
from fedminimax.inference.truth import columns_of_labels
from fedminimax.runs.storage.saved import SavedModel

AS_IN_TRAINING = ("image_size", "pixel_range", "whole_files")
OF_ONE_FORM = ("header", "delimiter", "text_encoding", "sheet")


def rows_for(model: SavedModel, rows: Path | Any, flags: Mapping[str, Any]) -> NewRows:
    """`rows` are a path, or the rows themselves. `flags` say how they are written."""
    if unknown := [name for name in flags if name not in NEW_ROW_SETTINGS]:
        hint = suggestion(unknown[0], NEW_ROW_SETTINGS)
        raise InputError(f"predict has no setting {unknown[0]!r}.{hint} It takes: {', '.join(NEW_ROW_SETTINGS)}.")
    run, has_columns = model.settings, model.encoding and model.encoding["kind"] in TABULAR
    lent = {name: run[name] for name in AS_IN_TRAINING if name in run and not has_columns}
    config = Config(**lent | dict(flags))
    return NewRows.of(
        config,
        images=ImageSpec.of(config, insists_on_range="pixel_range" in flags),
        path=rows if isinstance(rows, Path) else Path("the data"),
        objects=None if isinstance(rows, Path) else rows,
        parts=model.input_parts,
        encoding=model.encoding,
        shape=model.input_shape,
        dtype=model.input_dtype,
        multilabel=columns_of_labels(model),
        run_dataset=run["dataset"],
        run_image_root=run.get("image_root", ""),
    )


def read_rows(new: NewRows, flags: Mapping[str, Any]) -> Inputs:
    _check_form(new, flags)
    rows = read_new_rows(new)
    for name in flags:
        if name not in rows.settings:
            reason = "these rows list no images" if name in IMAGE_SETTINGS else "the model does not read tables"
            rows.warnings.append(f"{flag(name)} is ignored: {reason}.")
    return rows


def _check_form(new: NewRows, flags: Mapping[str, Any]) -> None:
    """Refuse a flag for another form of table than this one, as training does."""
    data = SimpleNamespace(dataset=str(new.path) if new.objects is None else "memory:frame", test_data="")
    if not TABLE.is_met(data):
        return
    name_of_data = new.path.name if new.objects is None else "in memory"
    for name in flags:
        need, default = SETTINGS[name].when, SETTINGS[name].default
        if name in OF_ONE_FORM and isinstance(need, Need) and getattr(new.reading, name) != default and need(data):
            raise InputError(f"{need.fault(name, name_of_data)} {need.fix}")
