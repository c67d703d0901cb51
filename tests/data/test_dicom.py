import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.pixels import apply_modality_lut, apply_windowing

from fedminimax import Config, InputError
from fedminimax.data.images.dicom import dicom_image
from fedminimax.data.images.files import UnreadableImagesError, is_image, read_images
from fedminimax.data.specs import ImageSpec

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
PICTURE = np.random.default_rng(0).integers(30, 220, (12, 20))


def write_dicom(path, stored, bits=16, photometric="MONOCHROME2", **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, pydicom.uid.generate_uid()
    scan.set_pixel_data(stored, photometric, bits)
    scan.update(tags)
    scan.save_as(path, enforce_file_format=True)
    return Path(path)


def read(path, shape=0, levels=()):
    return read_images([Path(path)], ImageSpec.of(Config(pixel_range=levels)), shape)[0][0].int().numpy()


@pytest.mark.parametrize("shape", [0, (3, 8, 8)])
def test_one_picture_gives_one_tensor_in_every_form(shape):
    Image.fromarray(PICTURE.astype(np.uint8)).save("8.png")
    wide, twelve = (PICTURE * 257).astype(np.uint16), np.rint(PICTURE * 4095 / 255).astype(np.uint16)
    for name in ("16.png", "16.tif"):
        Image.fromarray(wide).save(name)
    hounsfield = {"RescaleSlope": 0.5, "RescaleIntercept": -1024, "WindowCenter": [40, 600], "WindowWidth": [511, 9]}
    forms = [
        *("16.png", "16.tif"),
        write_dicom("8.dcm", PICTURE.astype(np.uint8), 8),
        write_dicom("IM0001", wide),
        write_dicom("12.dcm", twelve, 12, RescaleSlope=2, RescaleIntercept=-5),
        write_dicom("inverted.dcm", 4095 - twelve, 12, "MONOCHROME1"),
        write_dicom("signed.dcm", (wide.astype(int) - 32768).astype(np.int16)),
        write_dicom("ct.dcm", ((2 * PICTURE - 215 + 1024) * 2).astype(np.int16), **hounsfield),
    ]
    for form in forms:
        assert is_image(Path(form))
        assert np.abs(read(form, shape) - read("8.png", shape)).max() <= 1, form


def test_twelve_bits_in_a_16_bit_file_get_a_warning_and_a_range():
    Image.fromarray((PICTURE * 16).astype(np.uint16)).save("12.png")
    assert "--pixel-range" in read_images([Path("12.png")], ImageSpec.of(Config()), 0)[1][0]
    assert np.array_equal(read("12.png", levels=(0, 4080))[0], PICTURE)
    with pytest.raises(InputError, match="not within 0 to 1000"):
        read("12.png", levels=(0, 1000))


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_windows_are_pydicoms(function):
    scan = pydicom.dcmread(SAMPLES / "CT_small.dcm")
    scan.update({"WindowCenter": 40, "WindowWidth": 400, "VOILUTFunction": function})
    scan.save_as("ct.dcm")
    # pydicom's window leads to the whole range of the rescaled values.
    windowed = apply_windowing(apply_modality_lut(scan.pixel_array, scan), scan)
    expected = (windowed + 32768 + 1024) / 65535 * 255
    assert np.abs(read("ct.dcm")[0] - expected).max() <= 0.51
    assert np.ptp(expected) > 200


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pydicoms_samples_are_read_or_refused_with_the_reason():
    files = sorted(SAMPLES.glob("*.dcm"))
    with pytest.raises(UnreadableImagesError) as refusal:
        read_images(files, ImageSpec.of(Config()), 16)
    faults = {path.name: reason for path, reason in refusal.value.faults.items()}
    reasons = {"rtplan": "no image", "rtdose": "15 frames", "no_meta": "header", "MR_truncated": "less than expected"}
    for name, reason in reasons.items():
        assert reason in faults[f"{name}.dcm"]
    assert [reason for reason in faults.values() if "Error" in reason] == []
    assert len(files) - len(faults) >= 35
    forms = ("", "_RLE", "_bigendian", "_implicit", "_jp2klossless", "_padded")
    assert len({dicom_image(SAMPLES / f"MR_small{form}.dcm").tobytes() for form in forms}) == 1
    # The top band of these colour bars is red.
    for form in ("rgb_rle", "rgb_rle_16bit", "rgb_rle_32bit", "rgb_jpeg_dcmtk", "ybr_full_422_uncompressed"):
        assert dicom_image(SAMPLES / f"SC_{form}.dcm").getpixel((50, 4)) == pytest.approx((255, 0, 0), abs=6), form


def test_without_pydicom_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(InputError, match=r"^reading CT_small.dcm needs pydicom.*\[dicom\]"):
        read(SAMPLES / "CT_small.dcm")
