"""The sites of a study score a GAN with one network."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from scipy import linalg
from sklearn.datasets import load_digits

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.runs.storage.saved import read_model_file
from fedminimax.tasks import Gan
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


def card(run):
    assert main(["card", run, "--out", "card.html"]) == 0
    return Path("card.html").read_text()


def test_a_site_compares_generators_on_its_test_images_and_says_how_each_figure_was_scored(programs, capsys):
    """All have the same training images. East has digits to test on, north their negatives, and west too few."""
    images, labels = digits()
    for site, x_test in zip(NAMES, (images[100:140], 255 - images[100:140], images[100:110]), strict=True):
        np.savez(site, x=images[:100], y=labels[:100] % 2, x_test=x_test, y_test=np.arange(len(x_test)) % 2)
    invite(*NAMES)
    programs.serve(*GAN, "--conditional", "--rounds", 1, "--local-steps", 1)
    for site in NAMES:
        programs.join(site, file=f"{site}.npz", compare=True)
    programs.finish()
    for site in NAMES[:2]:
        compared = pl.read_csv(f"runs/{site}/baselines.csv").row(0)[1:]
        expected = [fid(run, f"{site}.npz:test", capsys) for run in ("run", f"runs/{site}/alone")]
        assert compared == pytest.approx(expected, rel=1e-3)
    assert "takes 30 test images, not 10" in log("west")
    assert not Path("runs/west/baselines.csv").exists()

    method, page = status("runs/east")["scored_with"], card("runs/east")
    assert method.startswith("random network")
    assert method.endswith("200 images against 100 of the training images")
    assert log("east").index(method) < log("east").index("round 0/1")
    assert method in page
    assert "200 images against 40 of the test images" in page
    assert "test rows of east" not in page
    assert "all by the random network. Each scores 200 images against its own training images" in card("run")
    pooled = (3 * np.bincount(labels[:100] % 2)).tolist()
    assert read_model_file(Path("runs/east/model.safetensors"))[1]["class_sizes"] == pooled


def test_a_simulations_baselines_are_scored_by_one_network_against_the_same_test_images(capsys):
    images, labels = digits()
    np.savez("few.npz", x=images[:60], y=labels[:60] % 2, x_test=images[60:100], y_test=labels[60:100] % 2)
    settings = {"task": "gan", "model": "small-gan", "width": 4, "score_samples": 200, "rounds": 1, "local_steps": 1}
    train(Config(**settings, dataset="few.npz", clients=2, partition="iid", baselines=True, charts=False, out="run"))
    expected = [fid(run, "few.npz:test", capsys) for run in ("run", "run/alone-0", "run/pooled")]
    assert pl.read_csv("run/baselines.csv").row(0)[1:] == pytest.approx(expected, rel=1e-3)
    assert status("run")["scored_with"] in card("run")


def test_a_classifier_at_each_site_is_refused(capsys):
    invite(*NAMES)
    assert main(["serve", "--task", "gan", "--feature-network", "classifier", "--clients", "9"]) == 2
    assert "would not compare" in capsys.readouterr().err


def test_a_sites_other_inception_weights_are_refused():
    Path("other.pth").write_bytes(b"other weights")
    with pytest.raises(InputError, match="all sites score with the same network"):
        Gan.for_study(Config(task="gan", feature_network="inception", inception_weights="other.pth"), has_begun=True)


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
