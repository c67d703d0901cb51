"""Sites agree on the scale of their arrays and images. All the rows are synthetic."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

from fedminimax.config.starting import facts_of
from tests.sites.support import NAMES, UNMASKED, invite, log

FLAGS = ["--task", "classify", "--model", "linear", "--rounds", 1, "--local-steps", 1, "--validation-share", 0]


def assert_scaled_by(mean, deviation):
    for folder in ("run", "runs/east"):
        scales = facts_of(Path(folder, "model.safetensors"))["input_scaling"]
        np.testing.assert_allclose([each["mean"] for each in scales], mean, rtol=1e-5)
        np.testing.assert_allclose([each["scale"] for each in scales], deviation, rtol=1e-5)


def test_under_masks_arrays_get_the_pooled_scale_and_no_sites_own_is_told(programs):
    invite(*NAMES)
    programs.serve(*FLAGS)
    rows = []
    for number, site in enumerate(NAMES):
        x = np.random.default_rng(number).normal([900 + 20 * number, 3e-4], [10, 2e-5], (60 + 20 * number, 2))
        y = np.arange(len(x)) % 2
        np.savez(f"{site}.npz", x=x, y=y, x_test=x[:20] + 1, y_test=y[:20])
        programs.join(site, file=f"{site}.npz")
        rows.append(x)
    programs.finish()
    assert_scaled_by(np.concatenate(rows).mean(0), np.concatenate(rows).std(0))
    assert "to scale the inputs, of each input of a flat row" in " ".join(log("east").split())
    assert '"bins"' not in Path("runs/east/sent.jsonl").read_text()


@pytest.mark.parametrize("masks", [pytest.param([], marks=pytest.mark.slow), UNMASKED], ids=["masked", "unmasked"])
def test_listed_images_get_each_channels_pooled_scale_though_some_sites_are_grey(masks, programs):
    invite(*NAMES)
    programs.serve(*FLAGS, "--image-column", "path", "--split-column", "split", "--label", "y", *masks)
    Path("data").mkdir()
    training = []
    for number, site in enumerate(NAMES):
        pixels = np.random.default_rng(number).integers(9, size=(30, 4, 4, 3), dtype=np.uint8) + np.uint8([40, 60, 80])
        pixels = pixels if site == "west" else pixels[..., [0, 0, 0]]
        paths = [f"{site}-{row}.png" for row in range(30)]
        for path, image in zip(paths, pixels, strict=True):
            Image.fromarray(image if site == "west" else image[..., 0]).save(f"data/{path}")
        columns = {"path": paths, "split": ["train"] * 20 + ["test"] * 10, "y": [0, 1] * 15}
        pl.DataFrame(columns).write_csv(f"data/{site}.csv")
        programs.join(site)
        training.append(pixels[:20].reshape(-1, 3) / 127.5 - 1)
    programs.finish()
    assert_scaled_by(np.concatenate(training).mean(0), np.concatenate(training).std(0))
