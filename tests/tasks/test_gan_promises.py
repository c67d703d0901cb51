"""What the guide to GANs promises of their defaults."""

import numpy as np
import pytest
from torch import nn

from fedminimax import Config, InputError
from fedminimax.config.catalog import GANS
from fedminimax.federation.auto_rate import HIGHEST_IF_ADVERSARIAL
from fedminimax.models.building import ModelSpec, batch_norms, build_gan
from tests.support import build

GAN = {"task": "gan", "width": 4}


def pair(model, classes=0, **settings):
    shape = (1, 28, 28) if model == "cdma-gan" else (3, 32, 32)
    return build_gan(ModelSpec.of(Config(**GAN, model=model, **settings)), shape, classes)


@pytest.mark.parametrize("model", [name for name in GANS.names if name not in ("table-chain", "point-gan")])
def test_built_in_pairs_have_no_batch_norm_under_a_condition_nor_in_a_penalised_discriminator(model):
    assert not batch_norms(pair(model, classes=3, conditional=True))
    for penalty in ({"r1": 1}, {"r2": 1}, {"loss": "wgan_gp"}):
        assert not batch_norms(pair(model, **penalty).discriminator)


def test_a_private_gan_needs_group_norm_and_then_has_it():
    np.savez("images.npz", x=np.zeros((40, 1, 28, 28), np.uint8), y=np.arange(40) % 2)
    private = GAN | {"dataset": "images.npz", "dp": "example", "epsilon": 8, "rounds": 1, "clients": 2}
    with pytest.raises(InputError, match="--batch-norm group"):
        build(**private)
    assert any(isinstance(layer, nn.GroupNorm) for layer in build(**private, batch_norm="group").task.model.modules())


def test_a_gans_adam_has_no_momentum_and_fedgans_is_damped_unless_it_is_as_published():
    fedgan, published = (Config(task="gan", algorithm="FedGAN", recipe=recipe) for recipe in ("tuned", "published"))
    assert (fedgan.optimiser, fedgan.beta1, fedgan.adam_epsilon) == ("adam", 0, 4)
    assert (published.optimiser, published.adam_epsilon) == ("adam", 1e-8)
    assert Config(task="gan", algorithm="FedAdam").server_beta1 == 0 < Config(algorithm="FedAdam").server_beta1


def test_fedgans_damping_does_not_shorten_its_longest_steps():
    parts = build(task="gan", algorithm="FedGAN")
    assert parts.server.auto_rate.highest / parts.config.adam_epsilon == pytest.approx(HIGHEST_IF_ADVERSARIAL)
