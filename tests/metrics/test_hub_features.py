import importlib
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import normalize

from fedminimax import Config, InputError
from fedminimax.cli import main
from fedminimax.config.catalog import DINOV2
from fedminimax.distributed.connect import connect
from fedminimax.metrics.image_scores import FeatureNetwork, FeatureSpec, Images
from fedminimax.models import hub
from tests.support import gap

RESNET = "timm/resnet18.a1_in1k"
# It settles its cache folder on import, before each test gets one of its own. So the weights are fetched once.
importlib.import_module("huggingface_hub.constants")


def pictures(count, seed=0):
    """Synthetic ones, far enough from black and white that resizing does not overshoot them."""
    coarse = 60 + 130 * torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, 32, mode="bilinear").byte()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "on_hub", "options"), [(RESNET, RESNET, {}), ("dinov2", DINOV2, {"img_size": 224})])
def test_the_features_are_those_of_timms_own_loader_on_images_that_pillow_resized(name, on_hub, options):
    import timm

    images = pictures(3)
    ours = FeatureNetwork(FeatureSpec.of(Config(feature_network=name)), None, connect("cpu"))
    from_file = {"file": hub.fetch(on_hub)}
    theirs = timm.create_model(on_hub[5:], pretrained=True, pretrained_cfg_overlay=from_file, num_classes=0, **options)
    planes = [
        Image.fromarray(plane.numpy()).resize((224, 224), Image.BICUBIC) for plane in (images / 255).flatten(0, 1)
    ]
    resized = torch.tensor(np.stack(planes)).view(3, 3, 224, 224)
    inputs = normalize(resized, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    with torch.no_grad():
        assert gap(ours(Images.of(images)).features, theirs.eval()(inputs)) < 1e-3
    assert ours.name.startswith(on_hub)


@pytest.mark.slow
def test_a_network_without_classes_gives_no_inception_score(capsys):
    for name, seed in (("a", 1), ("b", 2)):
        np.savez(f"{name}.npz", x=pictures(13, seed)[:, :1])
    assert main(["score", "a.npz", "b.npz", "--feature-network", "dinov2", "--score-samples", "10", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["fid"] > 0
    assert "inception_score" not in scores


def test_an_unknown_network_is_refused():
    with pytest.raises(InputError, match=r"Did you mean dinov2.*timm/NAME"):
        Config(feature_network="dino2")
