"""The penalty that keeps a generator's images from becoming all alike."""

import numpy as np
import pytest
import torch

from fedminimax import Config, train
from fedminimax.tasks.batch import Batch, Padding
from fedminimax.tasks.gan import spread
from fedminimax.training.trainer import Trainer
from tests.support import build, status

RUN = {"task": "gan", "algorithm": "Local_SGDA", "dataset": "images.npz", "width": 2, "clients": 2, "local_steps": 1}
RUN |= {"feature_network": "random", "score_samples": 20, "charts": False}


@pytest.fixture
def images():
    pixels = np.random.default_rng(0).integers(256, size=(40, 1, 8, 8), dtype=np.uint8)
    np.savez("images.npz", x=pixels, y=np.arange(40) % 2)


def batch_of(reals, padding=None):
    return Batch(reals, torch.zeros(reals.shape[:2]), list(range(len(reals))), 0, (0, "train 1", 0), padding=padding)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def test_each_client_pays_by_how_far_its_fakes_spread_less_than_its_own_images():
    reals = noise(4, 6, 1, 3, 3) * torch.tensor([1, 5, 1, 1]).view(4, 1, 1, 1, 1)
    fakes = (7 + reals * torch.tensor([0, 0.5, 1, 2]).view(4, 1, 1, 1, 1)).requires_grad_()
    penalty = spread.spread_penalty(fakes, batch_of(reals))
    assert penalty.flatten().tolist() == pytest.approx([3, 1.5, 0, 0], abs=1e-3)
    assert torch.autograd.grad(penalty.sum(), fakes)[0].isfinite().all()


def test_a_single_image_costs_nothing_and_padding_does_not_count():
    reals, fakes = noise(2, 1, 4, 5) * torch.tensor([1, 0.2]).view(2, 1, 1, 1)
    assert spread.spread_penalty(fakes[:, :1], batch_of(reals[:, :1])) == 0
    padded = batch_of(reals, Padding(torch.tensor([[4 / 3, 4 / 3, 4 / 3, 0]]), 3))
    expected = spread.spread_penalty(fakes[:, :3], batch_of(reals[:, :3]))
    torch.testing.assert_close(spread.spread_penalty(fakes, padded), expected)


@pytest.mark.parametrize(
    "other",
    [
        {"r1": 1},
        {"algorithm": "CDMA_ONE"},
        {"recipe": "published"},
        {"conditional": True},
        {"model": "dcgan"},
    ],
)
def test_only_the_narrow_dcgan_without_r1_has_it(other):
    plain = {"task": "gan", "dataset": "mnist", "algorithm": "FedAvg"}
    assert spread.keeps_spread(Config(**plain))
    assert not spread.keeps_spread(Config(**plain | other))


def test_it_widens_the_spread_of_an_untrained_generator(images, monkeypatch):
    def spread_after_training():
        parts = build(**RUN | {"local_steps": 5}, primal_lr=0.05)
        state = parts.algorithm.start(parts.server.game.read()[0])
        for _ in range(4):
            state = parts.server.play(parts.algorithm, state)
        parts.server.game.write(state.z, parts.server.buffers)
        return parts.task.model.generator.train()(noise(50, 32)).std(0).mean()

    with_it = spread_after_training()
    monkeypatch.setattr(spread, "WEIGHT", 0)
    assert with_it > 1.2 * spread_after_training()


def test_a_run_that_began_without_it_is_told_once(images, monkeypatch):
    state_of = Trainer.state_dict
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(
            Trainer, "state_dict", lambda self: {k: v for k, v in state_of(self).items() if k != "yardstick"}
        )
        train(Config(**RUN, rounds=1, out="run"))
    for rounds, is_told in ((2, True), (3, False)):
        train(Config(out="run", rounds=rounds))
        assert any("vary less than" in warning for warning in status("run")["warnings"]) == is_told


def test_examples_that_are_clipped_one_by_one_have_no_penalty():
    fakes = torch.rand(5, 1, 1, 4, 4, requires_grad=True)
    batch = Batch(torch.rand(5, 1, 1, 4, 4), torch.zeros(5, 1), [0] * 5, 0, (0, "train", 0))
    penalty = spread.spread_penalty(fakes, batch).sum()
    assert penalty == 0
    assert not torch.autograd.grad(penalty, fakes)[0].any()
