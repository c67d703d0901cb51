import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_fidelity
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchvision.transforms.functional import gaussian_blur

from fedminimax import Config, InputError
from fedminimax.cli import main
from fedminimax.distributed.connect import connect
from fedminimax.metrics import feature_classifier
from fedminimax.metrics.image_scores import FeatureNetwork, FeatureSpec, Images, Scorer
from fedminimax.metrics.inception import Inception
from fedminimax.metrics.real_images import real_images
from fedminimax.models.sampler import as_pixels
from fedminimax.training.build import read_data
from tests.support import forking_torchrun, needs_fashion

KEYS = {
    "fid": "frechet_inception_distance",
    "inception_score": "inception_score_mean",
    "kid": "kernel_inception_distance_mean",
    "precision": "precision",
    "recall": "recall",
}


class Bare(torch.utils.data.Dataset):
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index]


def reference(first, second, **options):
    result = torch_fidelity.calculate_metrics(
        **{"input1": Bare(first), "input2": Bare(second), "kid_subset_size": min(len(first), len(second))},
        **{"fid": True, "isc": True, "kid": True, "prc": True},
        **{"cuda": False, "verbose": False, "cache": False, "save_cpu_ram": True, **options},
    )
    return {ours: result[theirs] for ours, theirs in KEYS.items()}


def register(module):
    class Registered(torch_fidelity.FeatureExtractorBase):
        def __init__(self, name, features_list, **_):
            super().__init__(name, features_list)

        get_provided_features_list = staticmethod(lambda: ("features", "logits"))
        get_default_feature_layer_for_metric = staticmethod(lambda metric: "logits" if metric == "isc" else "features")
        can_be_compiled = staticmethod(lambda: False)

        def forward(self, pixels):
            layers = dict(zip(("features", "logits"), module(pixels), strict=True))
            return tuple(layers[name] for name in self.features_list)

    torch_fidelity.register_feature_extractor(name := f"classifier-{id(module)}", Registered)
    return name


def score(*words, ranks=1, capsys):
    words = ["score", *words, "--json", "--device", "cpu"]
    if ranks > 1:
        Path("score.py").write_text(f"from fedminimax.cli import main\nassert main({words}) == 0")
        return json.loads(forking_torchrun(ranks, "score.py", imports=["torch_fidelity"]).stdout)
    assert main(words) == 0
    return json.loads(capsys.readouterr().out)


def scorer_for(name, count):
    config, alone = Config(dataset=name), connect("cpu")
    dataset = read_data(config)
    network = FeatureNetwork(FeatureSpec.of(config), dataset, alone)
    return dataset, network, Scorer(network, real_images(dataset.train.values, count), name, config.cache_dir, alone)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_scores_equal_torch_fidelitys_with_the_classifier(ranks, capsys):
    dataset = read_data(Config())
    blurred = as_pixels(gaussian_blur(dataset.test.values, 3, 0.6))
    np.savez("blurred.npz", x=blurred, y=np.zeros(len(blurred)), x_test=blurred, y_test=np.zeros(len(blurred)))

    ours = score("blurred.npz:test", "digits", ranks=ranks, capsys=capsys)

    network = FeatureNetwork(FeatureSpec.of(Config()), dataset, connect("cpu"))
    expected = reference(blurred, as_pixels(dataset.train.values), feature_extractor=register(network.module))
    assert {name: ours[name] for name in KEYS} == pytest.approx(expected, rel=1e-4)
    assert ours["scored_with"] == f"{network.name}, 359 images against 1,438 of digits"


def write_random_inception(path, monkeypatch):
    """The published weights cannot be fetched in a test. These have their shapes and a usable scale."""
    with monkeypatch.context() as patch, torch.random.fork_rng():
        patch.setattr("torch_fidelity.feature_extractor_inceptionv3.load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.manual_seed(0)
        network = FeatureExtractorInceptionV3("inception", ["2048"])
        for parameter in network.parameters():
            if parameter.dim() == 4:
                torch.nn.init.kaiming_normal_(parameter)
    torch.save(network.state_dict(), path)


@pytest.mark.slow
def test_scores_equal_torch_fidelitys_with_inception_on_fewer_images_than_features(capsys, monkeypatch):
    write_random_inception("weights.pth", monkeypatch)
    images = as_pixels(read_data(Config()).train.values[:22])
    np.savez("data.npz", x=images[:10], y=np.zeros(10), x_test=images[10:], y_test=np.zeros(12))

    ours = score("data.npz:train", "data.npz:test", "--inception-weights", "weights.pth", capsys=capsys)

    expected = reference(
        *images.expand(-1, 3, -1, -1).split([10, 12]),
        feature_extractor_weights_path="weights.pth",
        feature_extractor="inception-v3-compat",
    )
    assert {name: ours[name] for name in KEYS} == pytest.approx(expected, rel=1e-3)
    assert ours["scored_with"].startswith("Inception-v3 ")


def test_a_weights_file_is_never_unpickled():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"weight": Trap()}, "weights.pth")
    with pytest.raises(InputError, match="does not hold Inception's weights"):
        Inception(Path("weights.pth"))
    assert not Path("ran").exists()


@pytest.mark.slow
@needs_fashion
def test_real_images_score_near_zero_and_damage_raises_fid():
    dataset, network, scorer = scorer_for("fashion-mnist", 3000)
    images, labels = dataset.test.values, dataset.test.labels
    assert (network(Images.of(images)).logits.argmax(1) == labels).float().mean() > 0.85
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    variants = {
        "clean": images,
        "noise": (images + 60 * noise).clamp(0, 255).byte(),
        "blur": gaussian_blur(images, 7, 1.5),
        "no trousers": images[labels != 1],
        "only footwear": images[torch.isin(labels, torch.tensor([5, 7, 9]))],
        "static": (128 + 60 * noise).clamp(0, 255).byte(),
    }
    scores = {name: scorer.score(Images.of(pixels[:3000]), kid_subsets=2).metrics for name, pixels in variants.items()}
    clean = scores.pop("clean")
    assert clean["fid"] < scores["static"]["fid"] / 100
    assert all(damaged["fid"] > 3 * clean["fid"] for damaged in scores.values())
    covered = [each["classes_covered"] for each in (clean, scores["no trousers"], scores["only footwear"])]
    assert covered == [10, 9, 3]
    # Real images of few classes are precise, and recall little.
    assert scores["only footwear"]["recall"] < 0.4 < 0.7 < scores["only footwear"]["precision"]


@pytest.mark.slow
def test_the_cache_goes_by_content_and_survives_damage(monkeypatch, capsys):
    monkeypatch.setattr(feature_classifier, "_fit", feature_classifier._fit.__wrapped__)

    def fid(shift):
        data = read_data(Config()).train
        np.savez("data.npz", x=as_pixels(data.values[shift:]), y=data.labels[shift:])
        return score("digits:test", "data.npz", "--score-samples", "300", capsys=capsys)["fid"]

    first = fid(0)
    assert fid(500) != first
    with monkeypatch.context() as patch:
        patch.setattr("fedminimax.metrics.cache.CacheEntry.save", lambda *_: pytest.fail("the cache was not used"))
        assert fid(0) == first
    for entry in Path("cache/fedminimax").iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    assert fid(0) == first
