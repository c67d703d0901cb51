"""A table that lists images, as the input of a trained model."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import polars as pl
from torch import Tensor

from fedminimax.config import Config
from fedminimax.data.images.decoding import Shape
from fedminimax.data.specs import ImageSpec, Reading
from fedminimax.data.tabular import listed_images
from fedminimax.data.tabular.files import read_tables
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.new_rows import cells_of, rows_like
from fedminimax.data.tabular.table import find_column
from fedminimax.errors import InputError
from fedminimax.metrics.binary import Flags
from fedminimax.runs.storage.saved import SavedModel

# Marks the rows to read, given the cells of all.
Chooser = Callable[[pl.DataFrame], Flags]


def image_shape(model: SavedModel) -> Shape:
    shape = model.input_shape
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise InputError(f"the model takes arrays of shape {shape}, not images. Give an .npz that holds them as x.")
    return shape


def read_listed(
    model: SavedModel, path: Path, config: Config, choose: Chooser
) -> tuple[pl.DataFrame, Tensor, list[str]]:
    """The chosen rows as text, their images, and warnings."""
    if config.image_column or not model.encoding:
        rows = Rows(read_tables(path, Reading.of(config)), Reading.of(config))
        column = find_column(config.image_column, list(rows.tables[0].columns), "--image-column")
    else:
        column = model.encoding["image"]
        rows = rows_like(path, model.encoding, [column], Reading.of(config))
    cells, warnings = cells_of(rows, path), rows.warnings()
    spec = ImageSpec.of(config)
    # Another site may number its files as the training site did, so the table's own folder comes first.
    if not config.image_root and (root := model.settings.get("image_root")):
        if path.resolve() == Path(model.settings["dataset"]).resolve():
            spec = replace(spec, image_root=root)
        elif listed_images.has_images_in(root, rows, column) and not listed_images.has_images_in("", rows, column):
            spec = replace(spec, image_root=root)
            warnings.append(f"the images are read from {root}, as in training. --image-root names another folder.")
    chosen = choose(cells)
    images, notes = listed_images.read_listed(rows, column, chosen, spec, image_shape(model))
    return cells.filter(chosen), images, warnings + notes
