"""The margin loss, several labels, ranges and thinning."""

import importlib
import importlib.util
import sys
import types

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedminimax import Batch, Config, InputError
from fedminimax.training.build import read_data
from tests.support import build, gap, play
from tests.tasks.test_auc import steep


@pytest.fixture
def libauc(monkeypatch):
    """LibAUC's module of AUC losses alone. Its packages would import dependencies that are not installed."""
    (root,) = importlib.util.find_spec("libauc").submodule_search_locations
    for name in ("libauc", "libauc.losses", "libauc.utils"):
        package = types.ModuleType(name)
        package.__path__ = [root + name.removeprefix("libauc").replace(".", "/")]
        monkeypatch.setitem(sys.modules, name, package)
    return importlib.import_module("libauc.losses.auc")


def measured(parts, labels=1):
    """Our loss and field on all the training rows at a random point, and that point's parts as fresh leaves."""
    game, train = parts.engine.game, parts.task.dataset.train
    z = torch.rand(game.size, generator=torch.Generator().manual_seed(0)) - 0.3
    inputs = train.inputs(slice(None))
    result = parts.engine.measure(z[None], Batch(inputs[None], train.labels[None], [0], 0, (0, "", 0)), {})
    leaves = [view.clone().requires_grad_() for view in game.views(z)]
    return (
        result.losses["train_loss"].mean(),
        result.field[0],
        leaves,
        functional.linear(inputs.flatten(1), *leaves[:2]),
    )


def field_of(loss, leaves):
    *primal, dual = torch.autograd.grad(loss, leaves)
    return torch.cat([gradient.flatten() for gradient in (*primal, -dual)])


def their_loss(libauc, scores, truth, scalars, margin, share):
    loss = libauc.AUCMLoss(margin=margin, imratio=share, version="v1", device="cpu")
    for name, value in zip(("a", "b", "alpha"), scalars, strict=True):
        delattr(loss, name)
        setattr(loss, name, value)
    return loss(scores, truth, auto=False).sum()


def write_table(unknown):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(80, 3)).round(3), (rng.random((80, 3)) < [0.2, 0.5, 0.7]).astype(int).astype(object)
    if unknown:
        y[::5, 0], y[1::7, 2] = "", -1
    np.savetxt("rows.csv", np.hstack([x, y]), "%s", ",", header="u,v,w,A,B,C", comments="")
    return {"dataset": "rows.csv", "label": "A,B,C", "model": "linear", "l2": 0, "clients": 2, "score": "sigmoid"}


@pytest.mark.parametrize("margin", [1, 0.4])
@pytest.mark.parametrize(("fuse", "score"), [(True, "sigmoid"), (False, "sigmoid"), (True, "logit")])
def test_the_margin_loss_and_its_gradients_are_libaucs(libauc, margin, fuse, score):
    parts = build(model="linear", loss="auc_margin", margin=margin, fuse=fuse, score=score)
    loss, field, leaves, outputs = measured(parts)
    truth = (parts.task.dataset.train.labels == 8).float()
    scores = outputs.softmax(1)[:, 1] if score == "sigmoid" else (outputs[:, 1] - outputs[:, 0]) / 4
    expected = their_loss(libauc, scores, truth, leaves[2:], margin, truth.mean())
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert gap(field, field_of(expected, leaves)) < 1e-5


def test_several_labels_have_libaucs_multi_label_loss(libauc):
    parts = build(**write_table(unknown=False), loss="auc_margin")
    loss, field, leaves, outputs = measured(parts)
    theirs = libauc.MultiLabelAUCMLoss(num_labels=3, device="cpu")
    theirs.a, theirs.b, theirs.alpha = leaves[2:]
    expected = theirs(outputs.sigmoid(), parts.task.target_of[parts.task.dataset.train.labels])
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert gap(field, field_of(expected, leaves)) < 1e-5


@pytest.mark.parametrize("task", ["auc", "classify"])
def test_an_unknown_label_adds_nothing(libauc, task):
    parts = build(**write_table(unknown=True), task=task, loss="auc_margin" if task == "auc" else None)
    loss, field, leaves, outputs = measured(parts)
    marks, expected = parts.task.target_of[parts.task.dataset.train.labels], 0
    assert (marks == -1).any(0).tolist() == [True, False, True]
    for label, known in enumerate((marks != -1).T):
        logits, truth = outputs[known, label], marks[known, label].float()
        if task == "auc":
            own = their_loss(libauc, logits.sigmoid(), truth, [x[label] for x in leaves[2:]], 1, truth.mean())
        else:
            own = functional.binary_cross_entropy_with_logits(logits, truth)
        expected = expected + own * known.float().mean() / 3
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert gap(field[: leaves[0].numel()], torch.autograd.grad(expected, leaves[0])[0].flatten()) < 1e-5


def test_flipping_turns_every_known_label_round():
    task = build(**write_table(unknown=True)).task
    labels = task.dataset.train.labels
    pairs = torch.stack([task.target_of[each].flatten() for each in (labels, task.flipped(labels))], 1)
    assert pairs.unique(dim=0).tolist() == [[-1, -1], [0, 1], [1, 0]]


@pytest.mark.slow
@pytest.mark.parametrize(("margin", "alpha"), [(1.5, 0.5), (0.5, 0)])
def test_alpha_settles_at_what_the_scores_lack_of_the_margin(margin, alpha):
    np.savez("data.npz", x=[1.0] * 2 + [-1.0] * 6, y=[1] * 2 + [0] * 6, x_test=[1.0, -1.0], y_test=[1, 0])
    rates = {"primal_lr": 0.5, "dual_lr": 0.5, "rounds": 30, "score": "sigmoid"}
    parts = build(dataset="data.npz", model=steep, clients=1, loss="auc_margin", margin=margin, **rates)
    assert play(parts).z[1:].tolist() == pytest.approx([1, 0, alpha], abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "typed", "expected"),
    [
        (range(12), "2-4,10-11", [2, 3, 4, 10, 11]),
        ([-2, -1, 0, 1], "-2--1", [0, 1]),
        (["1", "1-3", "2", "3"], "1-3", [1]),
    ],
)
def test_positive_takes_ranges_unless_a_label_is_written_so(labels, typed, expected):
    x = np.eye(len(labels))
    np.savez("data.npz", x=x, y=list(labels), x_test=x, y_test=list(labels))
    assert build(dataset="data.npz", positive=typed).task.is_positive.nonzero().flatten().tolist() == expected


def test_imratio_thins_the_training_positives_evenly_and_nothing_else():
    settings = {"positive": "5-9", "validation_share": 0.1}
    whole, thin, again = (
        read_data(Config(**settings, **own)) for own in ({}, {"imratio": 0.1}, {"imratio": 0.1, "seed": 5})
    )
    sizes = np.array(thin.class_sizes())
    assert sizes[:5].tolist() == list(whole.class_sizes()[:5])
    assert sizes[5:].sum() == round(sizes[:5].sum() / 9)
    assert np.ptp(sizes[5:]) <= 2
    assert torch.equal(thin.test.values, whole.test.values)
    assert torch.equal(thin.validation.values, whole.validation.values)
    assert thin.digest() == again.digest()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"imratio": 0.5}, "only removes positives"),
        ({"imratio": 0.1, "task": "classify"}, "Name their labels with --positive"),
        ({"positive": "50-99"}, "50-99 is not a label"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        build(**settings)


def test_another_tasks_loss_is_ignored_with_a_warning():
    parts = build(loss="hinge")
    assert parts.task.margin is None
    assert parts.warnings() == ["--loss hinge is ignored: --task auc has auc_square, auc_margin and partial_auc."]


def test_codascas_cifar_recipe_gives_each_client_classes_of_both_sides():
    config = Config(recipe="codasca-cifar")
    assert (config.dataset, config.rounds * config.local_steps, config.local_steps) == ("cifar100", 20_000, 8)
    assert (config.model, config.init, config.batch_norm) == (*["timm/densenet121.tv_in1k"] * 2, "train")
    assert (config.prox, config.stage_anchor, config.clip_value, config.weight_decay) == (1 / 500, "mean", 1, 1e-5)
    y = np.arange(3000) % 100  # A synthetic stand-in.
    np.savez("data.npz", x=np.zeros((3000, 3, 2, 2), np.uint8), y=y)
    parts = build(recipe="codasca-cifar", dataset="data.npz", model="linear")
    counts = parts.partition.class_counts(range(4), parts.task.dataset.train.labels.numpy(), 100)
    assert ((counts > 0).sum(0) == 1).all()
    assert counts[:, 50:].sum(1) / counts.sum(1) == pytest.approx(0.1, abs=0.03)
