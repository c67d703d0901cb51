import pytest
import torch
from torchvision.models import get_model_weights

from fedminimax import InputError
from fedminimax.config.catalog import MODELS
from tests.support import build, play, write_clients

NAMES = ["resnet18", "resnet34", "resnet50", "densenet121", "mobilenet_v2"]


@pytest.mark.parametrize("name", NAMES)
def test_for_imagenet_it_is_torchvisions_network_and_it_also_fits_tiny_grey_images(name):
    with torch.device("meta"):
        large, tiny = (MODELS.load(name)(shape, 1000) for shape in ((3, 224, 224), (1, 8, 12)))
    published = get_model_weights(name).DEFAULT.meta["num_params"]
    assert sum(parameter.numel() for parameter in large.parameters()) == published
    assert tiny.to_empty(device="cpu").eval()(torch.zeros(2, 1, 8, 12)).shape == (2, 1000)


def test_the_same_seed_gives_the_same_bits_with_dropout_and_int8():
    data = write_clients(sizes=(4, 4), shape=(8, 8))
    settings = {"model": "MobileNetV2", "quantize": "int8", "algorithm": "FedAvg", "rounds": 1, "local_steps": 1}
    settings["primal_lr"] = 0.1
    first, second = (build(dataset=data, **settings) for _ in range(2))
    start, end = first.server.game.read()[0], play(first).z
    assert torch.equal(end, play(second).z)
    assert not torch.equal(end, start)


@pytest.mark.parametrize(("shape", "fix"), [((30,), "Use --model mlp"), ((16, 16, 3), "transpose")])
def test_what_is_no_image_is_refused(shape, fix):
    with pytest.raises(InputError, match=f"resnet18 needs images.*{fix}"):
        build(dataset=write_clients(shape=shape), model="resnet18")
