"""A DICOM image as a viewer shows it (DICOM PS3.3, C.11): rescaled, windowed, and with white as the highest value."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedminimax.config.data_kinds import DICOM_SUFFIXES
from fedminimax.errors import InputError
from fedminimax.utils.requirements import check_versions

Floats = NDArray[np.float64]
# The values that become black and white, or nothing.
Levels = tuple[float, ...]

PREAMBLE = 128
GREY = ("MONOCHROME1", "MONOCHROME2")


def is_dicom(path: Path) -> bool:
    """Scanners often give their files no extension."""
    with path.open("rb") as file:
        return file.read(PREAMBLE + 4)[PREAMBLE:] == b"DICM" or path.suffix.lower() in DICOM_SUFFIXES


def dicom_header(path: Path) -> tuple[bool, tuple[int, int]]:
    """Whether it is grey, and its height and width."""
    scan = _opened(path, stop_before_pixels=True)
    return scan.PhotometricInterpretation in GREY, (int(scan.Rows), int(scan.Columns))


def dicom_image(path: Path, levels: Levels = ()) -> Image.Image:
    """In 8 bits. `levels`, in the units after rescaling, take the place of the file's own window."""
    scan = _opened(path)
    if "PixelData" not in scan:
        raise ValueError("it holds no image")
    if (frames := int(scan.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"it holds {frames} frames, and a sample is one. Save the frame to use as a file of its own")
    stored = _pixels(scan)
    brightness = _grey(scan, stored, levels) if scan.PhotometricInterpretation in GREY else _colour(scan, stored)
    return Image.fromarray(np.rint(255 * brightness.clip(0, 1)).astype(np.uint8))


def _opened(path: Path, **options: Any) -> Any:
    check_versions("dicom")
    try:
        import pydicom
    except ImportError:
        raise InputError(f'reading {path.name} needs pydicom. In the checkout, run: pip install ".[dicom]"') from None
    try:
        return pydicom.dcmread(path, **options)
    except pydicom.errors.InvalidDicomError:
        raise ValueError("it lacks the header of a DICOM file") from None


def _pixels(scan: Any) -> NDArray[Any]:
    try:
        return scan.pixel_array
    except AttributeError as error:  # A tag is missing, which pydicom names.
        raise ValueError(str(error)) from None
    except RuntimeError:
        raise ValueError(
            f"no installed decoder reads its {scan.file_meta.TransferSyntaxUID.name}. Try pip install python-gdcm"
        ) from None


def _grey(scan: Any, stored: NDArray[Any], levels: Levels) -> Floats:
    from pydicom.pixels.processing import apply_modality_lut, apply_voi

    rescale, window = (_holder(scan, name) for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"))
    values = apply_modality_lut(stored, rescale).astype(np.float64)
    if levels:
        brightness = (values - levels[0]) / (levels[1] - levels[0])
    elif window.get("WindowCenter") is not None and window.get("WindowWidth") is not None:
        brightness = _windowed(values, window)
    elif tables := scan.get("VOILUTSequence"):
        brightness = apply_voi(np.rint(values).astype(np.int64), scan) / (2 ** tables[0].LUTDescriptor[2] - 1)
    else:
        low, high = _possible_values(scan, rescale)
        brightness = (values - low) / (high - low)
    inverted = scan.PhotometricInterpretation == "MONOCHROME1" or scan.get("PresentationLUTShape") == "INVERSE"
    return 1 - brightness if inverted else brightness


def _holder(scan: Any, sequence: str) -> Any:
    """Enhanced images keep in functional groups what others keep at the top."""
    groups = (*scan.get("PerFrameFunctionalGroupsSequence", ()), *scan.get("SharedFunctionalGroupsSequence", ()))
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), scan)


def _windowed(values: Floats, window: Any) -> Floats:
    """Through the first of the file's windows."""
    centre, width = (float(np.ravel(window.get(name))[0]) for name in ("WindowCenter", "WindowWidth"))
    if not width > 0:
        raise ValueError(f"its window has the width {width:g}. Give one with --pixel-range")
    function = str(window.get("VOILUTFunction") or "LINEAR").upper()
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2
    if function == "LINEAR_EXACT":
        return (values - centre) / width + 0.5
    return (values - (centre - 0.5)) / max(width - 1, 1e-9) + 0.5


def _possible_values(scan: Any, rescale: Any) -> tuple[float, float]:
    """All that the file's bits can hold. An image's own extremes would give each image another scale."""
    if tables := rescale.get("ModalityLUTSequence"):
        return 0, 2 ** tables[0].LUTDescriptor[2] - 1
    from pydicom.pixels.processing import apply_modality_lut

    lowest = -(2 ** (scan.BitsStored - 1)) if scan.PixelRepresentation else 0
    ends = apply_modality_lut(np.array([lowest, lowest + 2**scan.BitsStored - 1]), rescale)
    return ends.min(), ends.max()


def _colour(scan: Any, stored: NDArray[Any]) -> Floats:
    from pydicom.pixels.processing import apply_color_lut

    if scan.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, scan)[..., :3]
        return colours / np.iinfo(colours.dtype).max
    if not scan.PhotometricInterpretation.startswith(("RGB", "YBR_FULL", "YBR_ICT", "YBR_RCT")):
        raise ValueError(f"its colours are {scan.PhotometricInterpretation}, which cannot be turned into RGB")
    return stored / (2**scan.BitsStored - 1)
