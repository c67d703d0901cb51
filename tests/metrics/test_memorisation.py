import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torchvision.transforms.functional import gaussian_blur

from fedminimax import Config, InputError, train
from fedminimax.distributed.connect import connect
from fedminimax.metrics import memorisation as module
from fedminimax.models import gans
from fedminimax.models.sampler import as_pixels
from tests.support import build, status

pytestmark = pytest.mark.usefixtures("shared_cache")
QUICK = {"task": "gan", "rounds": 1, "score_samples": 100, "out": "run"}


@pytest.fixture(scope="module")
def digits():
    data = build().task.dataset
    return as_pixels(data.train.values), as_pixels(data.test.values)


def share(generated, held_out, train):
    return module.memorisation(generated, held_out, train, connect("cpu")).share


def test_the_search_by_tiles_agrees_with_scikit_learn(digits, monkeypatch):
    train, test = digits
    monkeypatch.setattr(module, "VALUES_PER_TILE", 7 * len(test))
    distances, nearest = module._nearest(test, train, connect("cpu"))
    points, queries = (images.flatten(1).double().numpy() / 127.5 for images in digits)
    expected = NearestNeighbors(n_neighbors=10).fit(points).kneighbors(queries)[0]
    np.testing.assert_allclose(distances, expected, atol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(points[nearest] - queries, axis=1), expected[:, 0], atol=1e-4)


def test_copies_count_and_fresh_or_blurred_images_do_not(digits):
    train, test = digits
    fresh, held_out = test[::2], test[1::2]
    noise = 5 * torch.randn(train[:180].shape, generator=torch.Generator().manual_seed(0))
    assert share(train[:180], held_out, train) == 1
    assert share((train[:180] + noise).clamp(0, 255).byte(), held_out, train) == 1
    assert share(torch.cat([train[:45], fresh[:135]]), held_out, train) == pytest.approx(0.25, abs=0.04)
    assert share(fresh, held_out, train) < 0.05
    assert share(gaussian_blur(fresh, 3), held_out, train) < 0.05


def test_held_out_images_that_repeat_training_ones_hide_no_near_copy(digits):
    train, test = digits
    assert share(train[:100].clamp(2, 253), torch.cat([test, train[-50:]]), train) == 1


class Replay(nn.Module):
    def __init__(self, images):
        super().__init__()
        self.images, self.unused = images, nn.Parameter(torch.zeros(()))

    def forward(self, noise):
        return self.images[((noise[:, 0] + 1) / 2 * len(self.images)).long()] + 0 * self.unused


def test_a_generator_that_replays_is_flagged_and_its_pairs_are_kept_apart(capsys):
    images = build().task.dataset.train.values

    def replaying(input_shape, outputs, latent_size):
        pair = gans.small_gan(input_shape, outputs, latent_size)
        pair["generator"] = Replay(images)
        return pair

    train(Config(**QUICK, model=replaying))
    assert json.loads(Path("run/report.json").read_text())["memorised"] == 1
    assert "100% of its images nearly copy a training image" in status("run")["shortfall"]
    assert "must not be shared" in capsys.readouterr().err
    picture = np.array(Image.open("run/private/nearest.png"))
    assert np.array_equal(picture[:8, :8], picture[:8, 9:17])
    assert "Do not share" in Path("run/private/DO-NOT-SHARE.txt").read_text()
    assert Path("run/private").stat().st_mode & 0o077 == 0

    train(Config(rounds=0, out="run", overwrite=True))
    assert not Path("run/private/nearest.png").exists()


def test_a_run_that_cannot_check_says_so():
    np.savez("few.npz", x=np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8), y=np.arange(40) % 2)
    assert "cannot be checked for copies" in str(build(task="gan", dataset="few.npz", clients=4).warnings())


def test_a_private_run_shares_neither_the_pairs_nor_the_figure():
    train(Config(**QUICK, dp="example", epsilon=3, batch_norm="group", local_steps=1))
    assert [path.as_posix() for path in Path("run").rglob("nearest.png")] == ["run/private/nearest.png"]
    assert not Path("run/report.json").exists()
    train(Config(**QUICK, overwrite=True))
    train(Config(**QUICK, dp="example", epsilon=3, batch_norm="group", local_steps=1, overwrite=True))
    assert "key to the privacy noise" in Path("run/private/DO-NOT-SHARE.txt").read_text()


def test_a_users_own_picture_of_that_name_is_refused_and_kept():
    Path("run/private").mkdir(parents=True)
    Path("run/private/nearest.png").write_text("mine")
    with pytest.raises(InputError, match=r"nearest\.png"):
        train(Config(**QUICK))
    assert Path("run/private/nearest.png").read_text() == "mine"
