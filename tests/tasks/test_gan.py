import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from fedminimax import Config, DivergedError, InputError, train
from fedminimax.models import gans
from fedminimax.training.model_selection import Average
from tests.support import build, gap, measured_on_two_clients, play, status, weights

pytestmark = pytest.mark.usefixtures("shared_cache")
LOSSES = ["non_saturating", "hinge", "wgan_gp"]
RATES = ["primal_lr", "undone_rounds"]
QUICK = {"task": "gan", "local_steps": 2, "clients_per_round": 3, "score_samples": 100}


def double_dcgan(input_shape, outputs, latent_size, discriminator_norm=True):
    return gans.dcgan(input_shape, outputs, latent_size, 4, discriminator_norm).double()


def textbook_field(pair, loss, real, labels, noise, mixing, conditional):
    """Each player's gradient from its own forward pass, as GAN tutorials write it."""

    def judge(images):
        logits = pair.discriminator(images)
        return logits[range(len(labels)), labels] if conditional else logits[:, 0]

    inputs = torch.cat([noise, torch.eye(10)[labels]], 1) if conditional else noise
    fakes = pair.generator(inputs).detach()
    on_real, on_fake, ones = judge(real), judge(fakes), torch.ones(len(real)).double()
    if loss == "non_saturating":
        discriminator_loss = bce(on_real, ones) + bce(on_fake, 0 * ones)
    elif loss == "hinge":
        discriminator_loss = (1 - on_real).clamp(min=0).mean() + (1 + on_fake).clamp(min=0).mean()
    else:
        mix = (mixing * fakes + (1 - mixing) * real).requires_grad_()
        slopes = torch.autograd.grad(judge(mix), mix, ones, create_graph=True)[0]
        discriminator_loss = on_fake.mean() - on_real.mean() + 10 * ((slopes.flatten(1).norm(dim=1) - 1) ** 2).mean()
    fooled = judge(pair.generator(inputs))
    generator_loss = bce(fooled, ones) if loss == "non_saturating" else -fooled.mean()
    players = ((generator_loss, pair.generator), (discriminator_loss, pair.discriminator))
    return torch.cat([g.flatten() for x, net in players for g in torch.autograd.grad(x, list(net.parameters()))])


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("conditional", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_one_forward_pass_gives_the_textbook_gradients(loss, conditional, fuse):
    parts = build(task="gan", model=double_dcgan, image_size=16, loss=loss, conditional=conditional, fuse=fuse)
    assert parts.engine.steps_together == fuse
    pair = copy.deepcopy(parts.task.model).train()
    batch, (field, _, _) = measured_on_two_clients(parts)

    noise, mixing = 2 * batch.uniform("latent", 16) - 1, batch.uniform("mix", 1, 1, 1)
    assert -1 <= noise.min() < -0.9 < 0.9 < noise.max() < 1
    for client in range(2):
        own = (tensor[client] for tensor in (batch.inputs, batch.labels, noise, mixing))
        assert gap(field[client], textbook_field(pair, loss, *own, conditional)) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize("model", ["small_gan", "narrow_dcgan", "dcgan", "cdma_gan"])
def test_fused_gans_equal_the_one_by_one_path_buffers_included(model):
    def double(input_shape, outputs, latent_size):
        return getattr(gans, model)(input_shape, outputs, latent_size, width=4).double()

    together, alone = (build(**QUICK, model=double, image_size=28, rounds=2, fuse=fuse) for fuse in (True, False))
    assert together.engine.steps_together
    assert gap(play(together).z, play(alone).z) < 1e-10
    torch.testing.assert_close(together.server.buffers, alone.server.buffers)


def test_both_terms_of_a_correction_see_the_same_noise():
    ends = [play(build(task="gan", rounds=1, local_steps=1, batch_size=size)).z for size in (4, 9)]
    assert gap(*ends) < 1e-6


def test_the_papers_pair_has_7_8_million_parameters():
    assert round(sum(p.numel() for p in gans.cdma_gan((1, 28, 28), 1, 100).parameters()), -5) == 7_800_000


def test_dcgan_at_64_has_the_parameter_counts_of_pytorchs_tutorial():
    pair = gans.dcgan((3, 64, 64), 1, 100)
    # Its layers have no biases, and ours have them where no BatchNorm follows.
    counts = [sum(p.numel() for p in network.parameters()) for network in pair.values()]
    assert counts == [3_576_704 + 3, 2_765_568 + 64 + 1]


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 32, 48), (3, 128, 128)])
def test_dcgan_fits_any_size_that_halves(shape):
    pair = gans.dcgan(shape, 5, 7, width=2)
    images = pair.generator(torch.zeros(2, 7))
    assert (images.shape[1:], pair.discriminator(images).shape) == (shape, (2, 5))


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (lambda shape, outputs, latent_size: nn.Linear(1, 1), {}, "has a `generator` and a `discriminator`"),
        (lambda shape, outputs, latent_size: gans.small_gan((1, 4, 4), 1, latent_size), {}, r"must give \(1, 8, 8\)"),
        (lambda shape, outputs, latent_size: gans.small_gan(shape, 1, latent_size), {"conditional": True}, r"\(10,\)"),
        ("dcgan", {"loss": "wgan_gp", "image_size": 16, "model_args": "discriminator_norm=yes"}, "mixes samples"),
    ],
)
def test_a_pair_that_cannot_work_is_refused(model, settings, message):
    with pytest.raises(InputError, match=message):
        build(task="gan", model=model, **settings)


def test_floats_outside_the_generators_range_are_refused():
    np.savez("data.npz", x=np.full((20, 1, 8, 8), 2.5), y=np.arange(20) % 2)
    with pytest.raises(InputError, match="needs pixels in"):
        build(task="gan", dataset="data.npz")


def test_floats_that_look_like_zero_to_one_are_pointed_out():
    np.savez("data.npz", x=np.linspace(0, 1, 20 * 64).reshape(20, 1, 8, 8))
    assert "no negative pixel" in build(task="gan", dataset="data.npz").warnings()[0]


def test_a_generator_that_has_blown_up_has_collapsed():
    with pytest.raises(DivergedError, match=r"training has collapsed.*give --primal-lr auto"):
        train(Config(**QUICK, rounds=1, primal_lr=1e9, algorithm="Local_SGDA", ema=0, dual_lr=0))


def test_a_taken_folder_is_refused_before_the_feature_network_is_trained():
    train(Config(rounds=0, out="run"))
    with pytest.raises(InputError, match="holds a run with --task auc, not gan"):
        train(Config(task="gan", out="run", cache_dir="cache"))
    assert not Path("cache").exists()


def test_the_average_has_its_closed_form_and_leaves_the_discriminator_alone():
    game = build(task="gan").server.game
    average, (z, buffers) = Average(game, decay=0.15), game.read()
    for round in (1, 2):
        average.update(z + round, {name: buffer + round for name, buffer in buffers.items()}, round)
    shift = 0.85 * 2 + 0.15 * (0.9 * 1)  # The first round's decay is capped at 1/10.
    torch.testing.assert_close(average.z, z + game.per_player(shift, 2))
    torch.testing.assert_close(average.buffers["generator.1.running_var"], buffers["generator.1.running_var"] + shift)
    assert average.buffers["generator.1.num_batches_tracked"] == 2


def test_the_average_is_what_is_saved_and_it_does_not_feed_back():
    plain, averaged = (train(Config(**QUICK, rounds=3, ema=ema)).folder / "model.safetensors" for ema in (0, 0.9))
    plain, averaged = load_file(plain), load_file(averaged)
    assert torch.equal(plain["discriminator.1.weight"], averaged["discriminator.1.weight"])
    assert not torch.equal(plain["generator.0.weight"], averaged["generator.0.weight"])


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [True, False])
def test_evaluating_never_changes_the_trajectory(fuse):
    ends = [weights(train(Config(**QUICK, rounds=3, eval_every=every, fuse=fuse)).folder) for every in (1, 3)]
    assert torch.equal(*ends)


@pytest.mark.slow
def test_the_default_gan_halves_its_fid_on_digits_and_shows_its_work(capsys):
    result = train(Config(task="gan", rounds=200))  # benchmarks/gans.py plays all its rounds.
    first, last = result.metrics[0], result.metrics[-1]
    assert last["fid"] < first["fid"] / 2
    assert last["classes_covered"] == 10
    assert json.loads((result.folder / "report.json").read_text())["memorised"] < 0.03
    assert list(last)[6:] == ["fid", "inception_score", "kid", "precision", "recall", "classes_covered", *RATES]

    rounds = [row["round"] for row in result.metrics]
    assert [Image.open(result.folder / f"samples-{round:06}.png").size for round in rounds] == [(89, 89)] * len(rounds)
    events = EventAccumulator(str(result.folder), {"images": 0}).Reload()
    assert [event.step for event in events.Images("samples")] == rounds
    assert events.Images("classes")[-1].step == rounds[-1]
    method = status(result.folder)["scored_with"]
    assert method.startswith("classifier ")
    assert method.endswith("trained on digits, 1,000 images against 1,000 of the training images")
    assert f"Scored with: {method}" in capsys.readouterr().out
    assert Path(result.folder, "classes.png").exists()
