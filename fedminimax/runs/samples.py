"""Generated images as files."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedminimax.errors import InputError
from fedminimax.files import write_atomically
from fedminimax.models.sampler import Sampler
from fedminimax.runs.pictures import grid_picture

MOST_IN_A_GRID = 10_000


def write_samples(sampler: Sampler, count: int, seed: int, out: Path) -> None:
    labels, kind = sampler.in_turn(count), "" if out.is_dir() else out.suffix.lower()
    if kind not in ("", ".png", ".npz"):
        raise InputError(f"--out {out.name}: images go to a .png file, an .npz file, or a folder with no suffix.")
    if kind == ".png" and count > MOST_IN_A_GRID:
        raise InputError(f"a grid holds at most {MOST_IN_A_GRID:,} images. Lower --count, or make --out a folder.")
    pieces = sampler.pieces(labels, seed)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if kind == ".png":
            write_atomically(out, grid_picture(torch.cat(list(pieces)), sampler.grid_columns(count)))
        elif kind == ".npz":
            archive = io.BytesIO()
            np.savez_compressed(archive, x=torch.cat(list(pieces)).numpy(), y=labels.numpy())
            write_atomically(out, archive.getvalue())
        else:
            _write_folder(pieces, out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None


def _write_folder(pieces: Iterable[Tensor], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    if any(folder.iterdir()):
        raise InputError(f"{folder} is not empty, and its files would mix with the new images. Choose another --out.")
    for index, image in enumerate(image for piece in pieces for image in piece):
        (folder / f"{index:06}.png").write_bytes(grid_picture(image[None], columns=1))
