"""--pixel-range is refused where no file can honour it, but a stored run goes on."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.data.specs import DataSpec
from fedminimax.training.build import read_data
from tests.data.test_dicom import write_dicom
from tests.scans import write_scans
from tests.support import gap, weights

REFUSAL = "--pixel-range needs grey DICOM files"
QUICK = {"dataset": "images", "task": "classify", "model": "linear", "clients": 2, "local_steps": 1, "charts": False}


def write_folder(folder="images", dtype=np.uint8):
    """Synthetic images in two classes."""
    for number, pixels in enumerate(np.random.default_rng(0).integers(100, size=(40, 4, 4))):
        Path(folder, "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(dtype)).save(Path(folder, "ab"[number % 2], f"{number}.png"))


def test_a_folder_of_bytes_is_refused_until_one_file_has_more_bits():
    write_folder()
    read_data(Config(**QUICK, pixel_range="0,255"))
    write_dicom("images/a/colour.dcm", np.zeros((4, 4, 3), np.uint8), 8, "RGB")
    with pytest.raises(InputError, match=REFUSAL):
        train(Config(**QUICK, pixel_range="0,100", out="run"))
    assert not Path("run").exists()
    Image.fromarray(np.full((4, 4), 100, np.uint16)).save("images/b/deep.png")
    data = read_data(Config(**QUICK, pixel_range="0,100", validation_share=0))
    assert max(data.train.values.max(), data.test.values.max()) == 255


def test_listed_images_are_refused_too():
    write_scans(40)
    with pytest.raises(InputError, match=REFUSAL):
        read_data(Config(dataset="scans.csv", image_column="path", label="mass", pixel_range="0,100"))


def test_a_stored_run_goes_on_with_its_baselines_and_lends_its_range_unrefused(monkeypatch, capsys):
    write_folder()
    with monkeypatch.context() as earlier:
        earlier.setattr(DataSpec, "for_a_new_run", lambda self: self)
        train(Config(**QUICK, pixel_range="0,100", rounds=1, out="run"))
    train(Config(out="run", rounds=2, baselines=True))
    assert gap(weights("run"), weights(train(Config(**QUICK, rounds=2, out="plain")).folder)) == 0
    train(Config(**QUICK, init="run", rounds=0, out="tuned"))
    assert main(["predict", "run", "images", "--out", "lent.csv"]) == 0
    assert main(["predict", "run", "images", "--out", "given.csv", "--pixel-range", "0,100"]) == 2
    assert REFUSAL in capsys.readouterr().err


def test_score_reads_its_reference_in_the_range_of_its_run(capsys):
    def fid(reference, *flags):
        capsys.readouterr()
        assert main(["score", "run", reference, "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["fid"]

    # In the range from 0 to 255, these files of 16 bits hold the very images of the files of 8 bits.
    write_folder("deep", np.uint16)
    write_folder("bytes")
    gan = {"task": "gan", "model": "small-gan", "width": 4, "feature_network": "random", "score_samples": 30}
    train(Config(**gan, dataset="deep", pixel_range="0,255", clients=2, rounds=0, charts=False, out="run"))
    assert fid("deep") == pytest.approx(fid("bytes"))
    assert fid("deep", "--pixel-range", "0,65535") != pytest.approx(fid("bytes"))
