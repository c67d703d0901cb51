"""Generated images, points and signals as files."""

import io
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedminimax.errors import InputError
from fedminimax.models.sampler import ArraySampler, Sampler
from fedminimax.runs.logging.pictures import grid_picture
from fedminimax.utils.capacity import check_disk, check_memory
from fedminimax.utils.files import write_atomically
from fedminimax.utils.outputs import check_replaceable, is_signed_png, named, signed_png

MOST_IN_A_GRID = 10_000
ARCHIVE_COMMENT = b"fedminimax sample"


def write_samples(sampler: Sampler, count: int, seed: int, out: Path) -> None:
    labels, kind = sampler.in_turn(count), "" if out.is_dir() else out.suffix.lower()
    if isinstance(sampler, ArraySampler) and kind != ".npz":
        raise InputError(f"--out {out.name}: points and signals go to an .npz file.")
    if kind not in ("", ".png", ".npz"):
        raise InputError(f"--out {out.name}: images go to a .png file, an .npz file, or a folder with no suffix.")
    if kind == ".png" and count > MOST_IN_A_GRID:
        raise InputError(f"a grid holds at most {MOST_IN_A_GRID:,} images. Lower --count, or make --out a folder.")
    if kind:
        check_replaceable(out, "sample", _is_own)
    _check_room(sampler, count, out, in_one_file=bool(kind))
    pieces = sampler.pieces(labels, seed)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if kind == ".png":
            write_atomically(out, _picture(torch.cat(list(pieces)), sampler.grid_columns(count)))
        elif kind == ".npz":
            archive = io.BytesIO()
            np.savez_compressed(archive, x=torch.cat(list(pieces)).numpy(), y=labels.numpy())
            with zipfile.ZipFile(archive, "a") as zipped:
                zipped.comment = ARCHIVE_COMMENT
            write_atomically(out, archive.getvalue())
        else:
            _write_folder(pieces, out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None


def _check_room(sampler: Sampler, count: int, out: Path, in_one_file: bool) -> None:
    first, work = next(sampler.pieces(sampler.in_turn(1), seed=0)), f"writing {count:,} samples"
    if in_one_file:
        check_memory(work, 2 * count * first.nbytes, "Lower --count, or make --out a folder.")
    else:
        check_disk(work, count * len(grid_picture(first, columns=1)), out, "Lower --count, or choose another --out.")


def _write_folder(pieces: Iterable[Tensor], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    earlier = {path for path in named(folder, r"\d{6}\.png") if _is_own(path) or not path.stat().st_size}
    if others := [path.name for path in named(folder, "[^.].*") if path not in earlier]:
        raise InputError(
            f"{folder} is not empty, and {others[0]} would mix with the new images. Move it, or choose another --out."
        )
    for path in earlier:
        path.unlink()
    for index, image in enumerate(image for piece in pieces for image in piece):
        (folder / f"{index:06}.png").write_bytes(_picture(image[None], columns=1))


def _picture(images: Tensor, columns: int) -> bytes:
    return signed_png(grid_picture(images, columns), "sample")


def _is_own(path: Path) -> bool:
    if path.suffix.lower() == ".png":
        return is_signed_png(path, "sample")
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment == ARCHIVE_COMMENT
    return False
