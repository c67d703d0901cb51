"""The sites of a study score a GAN with one network."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import linalg
from sklearn.datasets import load_digits

from fedminimax import InputError
from fedminimax.cli import main
from tests.sites.support import NAMES, UNMASKED, invite, log
from tests.support import metrics, status

GAN = ["--task", "gan", "--model", "small-gan", "--width", 4, "--score-samples", 200]


def digits():
    data = load_digits()
    return (data.images[:, None] * 255 / 16).astype(np.uint8), data.target


def fid(scored, reference, capsys):
    capsys.readouterr()
    flags = ["--feature-network", "random", "--score-samples", "200", "--json"]
    assert main(["score", str(scored), str(reference), *flags]) == 0
    return json.loads(capsys.readouterr().out)["fid"]


@pytest.mark.slow
def test_a_studys_fid_is_the_mean_of_those_that_one_network_gives_at_each_site(programs, capsys):
    images, labels = digits()
    test_rows = dict(zip(NAMES, (10, 20, 30), strict=True))
    for number, (site, rows) in enumerate(test_rows.items()):
        x, y = images[labels % 3 == number][:200], labels[labels % 3 == number][:200]
        np.savez(site, x=x[rows:], y=y[rows:], x_test=x[:rows], y_test=y[:rows])
    invite(*NAMES)
    programs.serve(*GAN, "--rounds", 1, *UNMASKED)  # Masks would round each site's figure.
    for site in NAMES:
        programs.join(site, file=f"{site}.npz")
    programs.finish()
    assert "all by the random network" in status("run")["scored_with"]
    assert "not a score against the pooled images" in log("serve")
    each = [fid("run", f"{site}.npz:train", capsys) for site in NAMES]
    assert metrics("run")[-1]["fid"] == pytest.approx(np.average(each, weights=list(test_rows.values())), rel=1e-3)


def test_a_classifier_at_each_site_is_refused(capsys):
    invite(*NAMES)
    assert main(["serve", "--task", "gan", "--feature-network", "classifier", "--clients", "9"]) == 2
    assert "would not compare" in capsys.readouterr().err


def test_a_sites_other_inception_weights_are_refused():
    from fedminimax.metrics.image_scores import FeatureSpec
    from fedminimax.sites.gan_scores import check_weights

    Path("other.pth").write_bytes(b"other weights")
    with pytest.raises(InputError, match="all sites score with the same network"):
        check_weights(FeatureSpec(feature_network="inception", inception_weights="other.pth", dataset="", cache_dir=""))


def test_the_random_network_is_the_same_under_any_seed_and_ranks_images_as_the_eye_does():
    from fedminimax.metrics.random_features import RandomFeatures

    torch.manual_seed(1)
    network = RandomFeatures()
    torch.manual_seed(2)
    assert all(map(torch.equal, network.parameters(), RandomFeatures().parameters()))

    def distance(first, second):
        """Fréchet's, by its definition."""
        one, two = (network(torch.from_numpy(each))[0].double().numpy() for each in (first, second))
        a, b = np.cov(one.T), np.cov(two.T)
        return np.square(one.mean(0) - two.mean(0)).sum() + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)

    (images, labels), rng = digits(), np.random.default_rng(0)
    real, others = images[::2], images[1::2]
    noisy = [(others + rng.normal(0, size, others.shape)).clip(0, 255).astype(np.uint8) for size in (0, 40, 120)]
    clean, grainy, drowned = (distance(real, each) for each in noisy)
    half_of_the_classes, two_classes = (distance(real, others[labels[1::2] < count]) for count in (5, 2))
    assert clean < grainy < drowned
    assert clean < half_of_the_classes < two_classes
