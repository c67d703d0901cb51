"""Weights that are trainable in name, and stay as they start: those computed once, and zeros that hold each other."""

import pytest
import torch
from torch import nn

from fedminimax import Config, InputError, train
from tests.models.test_every_weight_trains import DESCENT, Net, assert_descended
from tests.support import build

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short")


def scaled(make):
    net = Net(lambda self, x: (self.first(x) @ self.w).tanh())
    net.w = make(net)
    return net


@pytest.mark.parametrize("as_function", [False, True], ids=["module", "function"])
@pytest.mark.parametrize(
    "make", [lambda _: nn.Parameter(torch.eye(4)) * 0.5, lambda net: net.first.weight.t()], ids=["product", "view"]
)
def test_a_tensor_that_was_computed_once_is_refused_by_its_name(make, as_function):
    with pytest.raises(InputError, match="depends on w, which was computed once"):
        build(model=(lambda *_: scaled(make)) if as_function else scaled(make), **DESCENT)


@pytest.mark.parametrize(
    "make",
    [lambda _: nn.Parameter(torch.eye(4) * 0.5), lambda _: (nn.Parameter(torch.eye(4)) * 0.5).detach()],
    ids=["inside the parameter", "detached"],
)
def test_the_advice_for_a_computed_tensor_works(make):
    assert_descended(train(Config(model=scaled(make), **DESCENT)).model, scaled(make))


def adapted(*zeros, activation=torch.tanh):
    net = Net(lambda self, x: self.first(x) + self.up(activation(self.down(x))))
    net.down, net.up = nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False)
    for name in zeros:
        nn.init.zeros_(net.get_submodule(name).weight)
    return net


def test_zeros_that_hold_each_other_are_refused_by_their_names():
    with pytest.raises(InputError, match=r"down\.weight.*up\.weight start at zero"):
        build(model=adapted("down", "up"), **DESCENT)


@pytest.mark.parametrize("zeros", [("up",), ("down",), ("up", "head"), ("down", "head")])
def test_zeros_that_other_weights_set_free_train_as_in_plain_pytorch(zeros):
    assert not build(model=adapted(*zeros), **DESCENT).untrained.unused
    result = train(Config(model=adapted(*zeros), **DESCENT))
    assert_descended(result.model, adapted(*zeros))


def test_a_zero_layer_before_a_relu_is_named():
    warnings = build(model=adapted("down", activation=torch.relu), **DESCENT).warnings()
    assert any("down starts at zero" in warning for warning in warnings)


def filtered(w, use):
    net = Net(lambda self, x: torch.fft.irfft(use(torch.fft.rfft(self.first(x)), self.filter[0])).tanh())
    net.filter = nn.ParameterList([w(torch.randn(3, dtype=torch.cfloat))])
    return net


def with_leading(weight, use):
    net = Net(lambda self, x: use(self.first(x), self.w))
    net.w = nn.Parameter(weight)
    return net


COMPLEX = {
    "a product": lambda: filtered(lambda w: w, torch.mul),
    "an einsum": lambda: filtered(lambda w: w, lambda h, w: torch.einsum("bi,ij->bj", h, w.diag())),
    "the first weight": lambda: with_leading(torch.ones(4, dtype=torch.cfloat), lambda h, w: (h * w).abs()),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_a_complex_weight_is_refused_by_its_name(name):
    with pytest.raises(InputError, match=r"the imaginary part of (filter\.0|w) would never train"):
        build(model=COMPLEX[name](), **DESCENT)


def test_the_advice_for_a_complex_weight_works():
    def in_pairs():
        return filtered(torch.view_as_real, lambda h, w: h * torch.view_as_complex(w))

    assert_descended(train(Config(model=in_pairs(), **DESCENT)).model, in_pairs())


def test_a_step_that_fails_for_mixed_types_names_them_and_the_advice_works():
    net = with_leading(torch.ones(4, dtype=torch.float64), lambda h, w: h * w.float())
    net.features = lambda self, x: self.first(x.float()) * self.w.float()
    with pytest.raises(InputError, match=r"the type of w, torch.float64, and first\.weight.* came as torch.float32"):
        build(model=net, **DESCENT)
    assert not build(model=net.float(), **DESCENT).untrained.fault
