"""A weight whose gradient is zero everywhere is refused, and one whose gradient is zero only in places is not."""

import pytest
import torch
from torch import nn

from fedminimax import Config, InputError, Losses, train
from tests.models.test_every_weight_trains import DESCENT, PRIVATE, Direct, Net, assert_descended
from tests.support import build

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short")


def routed(gate):
    """`gate` makes the chosen expert's factor and number from the router's scores."""

    def features(self, x):
        factor, chosen = gate(self.router(x))
        return x + factor * self.first(x).gather(1, chosen)

    net = Net(features)
    net.router = nn.Linear(4, 4, bias=False)
    return net


def softmax_of_the_best(scores):
    best, chosen = scores.topk(1)
    return best.softmax(-1), chosen


def best_over_its_sum(scores):
    """Rounding leaves a little of this one's gradient."""
    best, chosen = scores.softmax(-1).topk(1)
    return best / best.sum(-1, keepdim=True), chosen


@pytest.mark.parametrize(
    ("gate", "settings"), [(softmax_of_the_best, {}), (softmax_of_the_best, PRIVATE), (best_over_its_sum, {})]
)
def test_a_router_whose_one_gate_is_normalised_is_refused_and_the_advice_works(gate, settings):
    with pytest.raises(InputError, match=r"depends on router\.weight, which .* --freeze router\.$"):
        build(model=routed(gate), **DESCENT | settings)
    assert build(model=routed(gate), freeze="router", **DESCENT | settings).untrained == ("", "")


def test_a_router_that_scales_its_expert_trains():
    def switch():
        return routed(lambda scores: scores.softmax(-1).topk(1))

    assert_descended(train(Config(model=switch(), **DESCENT)).model, switch())


def biased(features, bias):
    net = Net(features)
    nn.init.constant_(net.first.bias, bias)
    return net


def having(features, **parts):
    net = Net(features)
    for name, part in parts.items():
        setattr(net, name, part)
    return net


def zeros(*shape):
    return nn.Parameter(torch.zeros(shape))


def low_rank():
    return having(lambda self, x: x + self.first(x) @ self.up, up=zeros(4, 4))


def shifted_softmax():
    return having(lambda self, x: (self.first(x).view(-1, 2, 2) + self.shift).softmax(-1).flatten(1), shift=zeros())


def normalised():
    return having(lambda self, x: self.norm(self.first(x)), norm=nn.BatchNorm1d(4))


SOUND = {
    "a zero factor": low_rank,
    "a closed gate": lambda: having(lambda self, x: x + self.gate.tanh() * self.first(x), gate=zeros()),
    "dead units": lambda: biased(lambda self, x: x + self.first(x).relu(), -100),
    "a clamp at either end": lambda: biased(lambda self, x: x + self.first(x).clamp(-1, 1), 1000),
    "a saturated tanh": lambda: biased(lambda self, x: x + self.first(x).tanh(), 100),
    "a saturated sigmoid in bf16": lambda: biased(lambda self, x: x + self.first(x).sigmoid(), 50).bfloat16(),
    "underflow": lambda: Net(lambda self, x: x + self.first(x) * 1e-30 * 1e-30).bfloat16(),
    "a faint branch": lambda: Net(lambda self, x: x + 1e-6 * self.first(x)),
    "rows of padding": lambda: having(
        lambda self, x: self.first(x) + self.table((x[:, 0] > 99).long()), table=nn.Embedding(3, 4, padding_idx=0)
    ),
    "a bias before a softmax": shifted_softmax,
    "a bias before a softmax in bf16": lambda: shifted_softmax().bfloat16(),
    "a bias before BatchNorm": normalised,
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_network_is_not_refused(name):
    fault, unused = build(model=SOUND[name](), **DESCENT | {"fuse": False}).untrained
    assert not fault
    assert not unused or name.startswith(("underflow", "a bias before"))  # No loss depends on those.


def test_a_gate_that_is_always_one_and_chooses_nothing_is_named_as_unused():
    net = having(lambda self, x: self.first(x) * self.gate(x).softmax(-1), gate=nn.Linear(4, 1))
    assert "no loss on a trial batch depends on gate" in build(model=net, **DESCENT).untrained.unused


def test_a_hinge_that_is_satisfied_on_every_row_is_not_refused():
    class Hinge(Direct):
        def losses(self, point, batch):
            return Losses((1 - point.run("network", batch.inputs)[..., 0]).relu())

    net = Net()
    nn.init.constant_(net.head.bias, 100)
    assert build(model=net, **DESCENT | {"task": Hinge}).untrained == ("", "")


@pytest.mark.parametrize(("network", "passes"), [(Net, 1), (normalised, 1), (low_rank, 2)])
def test_the_check_takes_one_pass_and_one_more_for_a_zero_start(network, passes):
    from fedminimax.compute.untrained import untrained_weights

    components, seen = build(model=network(), **DESCENT), []
    with components.task.model.register_forward_pre_hook(lambda *_: seen.append(True)):
        untrained_weights(components.engine)
    assert len(seen) == passes
