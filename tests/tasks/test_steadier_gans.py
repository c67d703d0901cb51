import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.utils.parametrizations import spectral_norm

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.federation import load
from fedminimax.models import gans
from fedminimax.models.spectral_norm import normalise_spectrally
from fedminimax.tasks.diff_augment import diff_augment
from tests.support import build, gap, measured_on_two_clients, play

pytestmark = pytest.mark.usefixtures("shared_cache")
QUICK = {"task": "gan", "local_steps": 2, "clients_per_round": 3, "score_samples": 100, "rounds": 2}
UNCHANGED = [0.5, 0.5, 0.5, 0.5, 0.5, 9, 9]  # The cut lies far outside.


def double_resnet(input_shape, outputs, latent_size):
    return gans.resnet_gan(input_shape, outputs, latent_size, width=2).double()


def double_dcgan(input_shape, outputs, latent_size):
    return gans.narrow_dcgan(input_shape, outputs, latent_size, width=2, hidden=8).double()


@pytest.mark.parametrize("fuse", [True, False])
def test_r3gans_losses_give_the_textbook_gradients(fuse):
    parts = build(task="gan", model=double_dcgan, image_size=16, loss="relativistic", r1=0.7, r2=3, fuse=fuse)
    assert parts.engine.steps_together == fuse
    pair = copy.deepcopy(parts.task.model).train()
    batch, (field, _, _) = measured_on_two_clients(parts)

    def penalty(images):
        """One sample at a time."""
        slopes = [torch.func.grad(lambda x: pair.discriminator(x[None]).sum())(image) for image in images]
        return torch.stack([slope.square().sum() for slope in slopes]).mean() / 2

    ones = torch.ones(6, 1).double()
    for client, (real, noise) in enumerate(zip(batch.inputs, 2 * batch.uniform("latent", 16) - 1, strict=True)):
        fakes = pair.generator(noise)
        lead = pair.discriminator(real) - pair.discriminator(fakes)
        of_discriminator = bce(lead, ones) + 0.7 * penalty(real) + 3 * penalty(fakes.detach())
        players = ((bce(-lead, ones), pair.generator), (of_discriminator, pair.discriminator))
        slopes = [g for x, net in players for g in torch.autograd.grad(x, list(net.parameters()), retain_graph=True)]
        assert gap(field[client], torch.cat([slope.flatten() for slope in slopes])) < 1e-10


@pytest.mark.parametrize(
    ("model", "conditional"), [(double_dcgan, False), (double_resnet, False), (double_resnet, True)]
)
def test_every_remedy_takes_the_fused_path_and_equals_the_other(model, conditional):
    remedies = {"loss": "relativistic", "r1": 1, "r2": 1, "spectral_norm": True, "diff_augment": True}
    settings = QUICK | remedies | {"model": model, "image_size": 16, "conditional": conditional, "rounds": 1}
    together, alone = (build(**settings, algorithm="Local_SGDA", primal_lr=0.1, fuse=fuse) for fuse in (True, False))
    assert together.engine.steps_together
    assert gap(play(together).z, play(alone).z) < 1e-10
    torch.testing.assert_close(together.server.buffers, alone.server.buffers)


@pytest.mark.parametrize(("layer", "shape"), [(nn.Linear(7, 5), (4, 7)), (nn.Conv2d(3, 6, 3), (4, 3, 5, 5))])
def test_spectral_norm_agrees_with_pytorchs(layer, shape):
    torch.manual_seed(0)
    ours, x = copy.deepcopy(layer).double(), torch.randn(shape).double()
    nn.init.normal_(ours.weight)
    theirs = spectral_norm(copy.deepcopy(ours), n_power_iterations=500)
    normalise_spectrally(ours)
    for _ in range(500):
        ours(x)
    outputs = [each(x) for each in (ours, theirs)]
    torch.testing.assert_close(*outputs)
    weights = (ours.weight, theirs.parametrizations.weight.original)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), w) for y, w in zip(outputs, weights, strict=True))
    )


@pytest.mark.parametrize("remedy", [{"spectral_norm": True}, {"r1": 1, "model": "dcgan", "width": 2, "image_size": 16}])
def test_a_run_whose_remedy_changes_the_discriminator_can_be_sampled(remedy):
    train(Config(**QUICK, **remedy, out="run"))
    assert main(["sample", "run", "--count", "4", "--out", "four.png"]) == 0


def test_a_penalty_is_refused_with_batch_norm_in_the_discriminator():
    with pytest.raises(InputError, match="mixes samples"):
        build(task="gan", model="dcgan", image_size=16, r1=1, model_args="discriminator_norm=yes")


def test_r1_is_the_narrow_dcgans_default_where_clients_do_not_drift():
    cases = [{}, {"algorithm": "FedAvg", "partition": "iid"}, {"algorithm": "FedAvg"}, {"recipe": "published"}]
    assert [Config(task="gan", dataset="mnist", **case).r1 for case in cases] == [1, 1, 0, 0]


def augmented(images, **changes):
    names = ["brightness", "saturation", "contrast", "right", "down", "row", "column"]
    draws = dict(zip(names, UNCHANGED, strict=True)) | changes
    return diff_augment(images[None, None], torch.tensor([[list(draws.values())]]))[0, 0]


def test_each_of_diff_augments_changes_has_its_closed_form():
    x = torch.rand(3, 8, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(augmented(x), x)
    torch.testing.assert_close(augmented(x, brightness=0.9), x + 0.4)
    torch.testing.assert_close(augmented(x, saturation=0), x.mean(0).expand_as(x))
    torch.testing.assert_close(augmented(x, contrast=0), (x + x.mean()) / 2)
    torch.testing.assert_close(augmented(x, right=0), torch.cat([torch.zeros(3, 8, 2), x[..., :-2]], 2))
    torch.testing.assert_close(augmented(x, down=0.99), torch.cat([x[:, 1:], torch.zeros(3, 1, 16)], 1))
    cut = x.clone()
    cut[:, 2:6, :8] = 0
    torch.testing.assert_close(augmented(x, row=0.5, column=0.25), cut)


@pytest.mark.parametrize("side", [32, 64])
def test_the_residual_gan_fits_colour_images(side):
    pair = gans.resnet_gan((3, side, side), 10, 42)
    images = pair.generator(torch.zeros(2, 42))
    assert (images.shape[1:], pair.discriminator(images).shape) == ((3, side, side), (2, 10))
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in pair.modules())


def history(*rows):
    return [{"fid": fid, "classes_covered": classes, "recall": recall} for fid, classes, recall in rows]


def test_a_generator_that_loses_its_classes_or_its_variety_has_collapsed():
    task, start = build(task="gan").task, (500, 1, 0)
    assert not task.relapse(history(start, (300, 2, 0)))
    assert not task.relapse(history(start, (20, 10, 0.7), (30, 8, 0.4)))
    assert not task.relapse(history((500, 8, 0), (300, 3, 0)))
    assert "cover 3 classes, where they covered 10" in task.relapse(history(start, (20, 10, 0.7), (200, 3, 0.1)))
    assert "recall has fallen from 0.70" in task.relapse(history(start, (20, 10, 0.7), (90, 10, 0.001)))


def test_a_discriminator_has_won_once_the_generators_loss_is_high_and_its_images_get_worse():
    task, (start, good, worse) = build(task="gan").task, history((500, 1, 0), (20, 10, 0.7), (60, 9, 0.3))
    assert "discriminator has won" in task.relapse([start, good, worse | {"train_loss": 14}])
    assert not task.relapse([start, good | {"train_loss": 14}])
    assert not task.relapse([start, good, worse | {"train_loss": 3}])


def test_the_automatic_rate_holds_the_generators_move_to_a_share_of_its_length(monkeypatch):
    monkeypatch.setattr(load, "ADVERSARIAL_MOVE", 1e-4)
    parts = build(task="gan", algorithm="Local_SGDA", local_steps=4)
    game, state, moves = parts.server.game, parts.algorithm.start(parts.server.game.read()[0]), []
    length = game.x(state.z).norm()
    for _ in range(60):
        before, state = state.z, parts.server.play(parts.algorithm, state)
        moves.append(float(game.x(state.z - before).norm() / length))
    assert sum(moves[40:]) / 20 == pytest.approx(1e-4 * 4**0.5 / (1 + 50 / 100) ** 0.5, rel=0.3)
    assert parts.server.rates.dual == parts.server.rates.primal


def test_a_generator_that_never_finds_them_falls_short():
    task = build(task="gan").task
    first, blob, alike, good = history((500, 1, 0), (449, 1, 0), (90, 9, 0), (9, 10, 0.8))
    assert "cover 1 of the 10 classes" in task.shortfall(first, blob, {})
    assert "almost no real image" in task.shortfall(first, alike, {})
    assert not task.shortfall(first, good, {})
