"""Layers that do more than compute: in `train()`, in their first pass, or in buffers of their own."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from fedminimax import Config, InputError, load, train
from fedminimax.runs.storage.saved import read_model_file
from fedminimax.training.build import Components
from tests.models.test_every_weight_trains import DESCENT, PRIVATE, Net, X, assert_descended
from tests.support import build, status

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short", "ignore:.*weight_norm")

# The same two steps, with an evaluation between them.
TWO_ROUNDS = DESCENT | {"rounds": 2, "local_steps": 1, "eval_every": 1}


def with_first(kind, *arguments):
    net = Net()
    net.first = kind(*arguments)
    return net


class Merging(nn.Linear):
    """A low-rank adapter on a frozen weight, into which it is merged for evaluation."""

    def __init__(self, alpha=1.0):
        super().__init__(4, 4)
        self.weight.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(4, 2) / 9)
        self.alpha, self.is_merged = alpha, False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.add((-1 if mode else 1) * self.alpha * (self.up @ self.down).detach())
            self.is_merged = not mode
        return super().train(mode)

    def add(self, change):
        self.weight.data += change

    def forward(self, x):
        return super().forward(x) + (0 if self.is_merged else self.alpha * x @ self.down.T @ self.up.T)


class Replacing(Merging):
    def add(self, change):
        self.weight.data = self.weight.data + change


class Caching(nn.Linear):
    """In evaluation it computes its weight once, until `train()` is called."""

    def __init__(self):
        super().__init__(4, 4)
        self.cache = {}

    def train(self, mode=True):
        if mode:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        weight = self.weight.tanh()
        return x @ (weight if self.training else self.cache.setdefault("weight", weight)) + self.bias


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("kind", [Merging, Replacing, Caching])
def test_a_layer_with_its_own_train_method_trains_saves_and_loads_as_in_plain_pytorch(kind, fuse):
    result = train(Config(model=with_first(kind), fuse=fuse, **TWO_ROUNDS))
    from_file, plain = with_first(kind), with_first(kind)
    from_file.load_state_dict(load_file(result.folder / "model.safetensors"))
    assert_descended(from_file, plain)
    assert kind is Caching or torch.equal(from_file.first.weight, plain.first.weight)
    expected = plain.eval()(X)
    torch.testing.assert_close(result.model(X), expected)
    for given in (with_first(kind), with_first(kind).eval()):
        torch.testing.assert_close(load(result.folder, model=given).network(X), expected)


def test_a_private_run_of_a_merging_layer_resumes_to_the_bit():
    settings = TWO_ROUNDS | PRIVATE | {"model": with_first(Merging)}
    train(Config(**settings, out="whole"))
    train(Config(**settings, out="halves"), callbacks=[lambda event: event.round == 1])
    assert status("halves")["round"] == 1
    train(Config(**settings, out="halves"))
    whole, halves = (load_file(f"{run}/model.safetensors") for run in ("whole", "halves"))
    torch.testing.assert_close(halves, whole, rtol=0, atol=0)


def test_a_train_method_that_keeps_a_layer_in_evaluation_is_obeyed():
    class Fixing(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    def net():
        return with_first(lambda: Fixing(nn.Linear(4, 4), nn.BatchNorm1d(4)))

    assert_descended(train(Config(model=net(), **TWO_ROUNDS)).model, net().train())


def test_an_earlier_file_whose_weights_are_merged_is_not_merged_again():
    folder = train(Config(model=with_first(Merging), **DESCENT)).folder
    merged, facts = with_first(Merging).eval(), read_model_file(folder / "model.safetensors")[1]
    earlier = {name: fact for name, fact in facts.items() if name not in ("unmerged", "behaviour")}
    save_file(merged.state_dict(), folder / "model.safetensors", {"fedminimax": json.dumps(earlier)})
    torch.testing.assert_close(load(folder, model=with_first(Merging)).network(X), merged(X))


def test_load_refuses_a_module_with_another_setting_and_lets_rounding_pass():
    folder = train(Config(model=with_first(Merging, 1.0), **DESCENT)).folder
    with pytest.raises(InputError, match="computes something else than the run trained"):
        load(folder, model=with_first(Merging, 1.05))
    load(folder, model=with_first(Merging, 1 + 1e-6))
    load(folder, model=with_first(Merging, 1.0).double())


def test_load_takes_a_network_that_draws_in_evaluation():
    def noisy(seed):
        generator = torch.Generator().manual_seed(seed)
        return Net(lambda self, x: self.first(x) + torch.randn(x.shape, generator=generator))

    load(train(Config(model=noisy(0), **DESCENT)).folder, model=noisy(1))


ROUTERS = {
    "one layer": lambda: nn.Linear(4, 2),
    "two layers": lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)),
}


@pytest.mark.parametrize("experts_are_equal", [False, True])
@pytest.mark.parametrize("router", ROUTERS)
def test_a_router_behind_argmax_is_refused_however_firm_its_choice(router, experts_are_equal):
    def routed(self, x):
        outputs = self.first(x).view(-1, 2, 2)
        return outputs[torch.arange(len(x)), self.router(x).argmax(1)].repeat(1, 2)

    net = Net(routed)
    net.router = ROUTERS[router]()
    with torch.no_grad():
        list(net.router.parameters())[-1].copy_(torch.tensor([50, -50]))
        if experts_are_equal:
            net.first.weight[2:], net.first.bias[2:] = net.first.weight[:2], net.first.bias[:2]
    with pytest.raises(InputError, match=r"depends on router\..*argmax.* --freeze router\.$"):
        build(model=net, **DESCENT)


class Centring(nn.Linear):
    """It takes a weight from its first batch, and notes that in an attribute."""

    def __init__(self):
        super().__init__(4, 4)
        self.is_ready = False

    def initialise(self, x):
        self.bias.data.copy_(-x.mean(0))

    def forward(self, x):
        if not self.is_ready:
            self.initialise(x)
            self.is_ready = True
        return super().forward(x)


class Halving(Centring):
    def initialise(self, x):
        self.weight.data /= 2


class Tracking(nn.Linear):
    """It takes a buffer from its first batch, notes that in another, and goes on learning."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("code", torch.zeros(4))
        self.register_buffer("is_ready", torch.tensor(False))

    def forward(self, x):
        if self.training or not self.is_ready:
            self.code.lerp_(x[0], 0.1 if self.is_ready else 1.0)
            self.is_ready.fill_(True)
        return super().forward(x - self.code)


@pytest.mark.parametrize(("kind", "name"), [(Centring, "bias"), (Tracking, "code")])
def test_initialisation_from_the_first_batch_is_refused_by_name_and_the_advice_works(kind, name):
    net = with_first(kind)
    with pytest.raises(
        InputError, match=rf"first\.{name} is initialised from the first batch that its {kind.__name__}"
    ):
        build(model=net, **DESCENT)
    net(X)
    result = train(Config(model=net, **DESCENT))
    assert_descended(result.model, net)
    torch.testing.assert_close(load(result.folder, model=with_first(kind)).network(X), net.eval()(X))


def test_initialisation_that_ignores_the_rows_happens_once():
    assert_descended(train(Config(model=with_first(Halving), **DESCENT)).model, with_first(Halving))


def test_trial_passes_leave_nothing_in_buffers_or_attributes():
    class Noting(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("peak", torch.zeros(()))
            self.calls, self.sizes = 0, []

        def forward(self, x):
            self.peak.copy_(self.peak.maximum(x.abs().max()))
            self.calls += 1
            self.sizes.append(len(x))
            return super().forward(x)

    layer = build(model=with_first(Noting), **DESCENT).task.model.first
    assert (layer.peak, layer.calls, layer.sizes) == (0, 0, [])


def test_a_layer_under_the_old_weight_norm_trains():
    def net():
        return with_first(lambda: nn.utils.weight_norm(nn.Linear(4, 4)))

    result = train(Config(model=net(), **DESCENT))
    assert_descended(result.model, net())
    torch.testing.assert_close(load(result.folder, model=net()).network(X), result.model(X))


class Leaking(nn.Linear):
    """Its potential has a row for each of the batch's."""

    def __init__(self, resets=True, persistent=False):
        super().__init__(4, 4)
        self.register_buffer("potential", torch.zeros(0), persistent=persistent)
        self.resets = resets

    def forward(self, x):
        if self.resets or self.potential.shape != x.shape:
            self.potential = torch.zeros_like(x)
        for _ in range(2):
            self.potential = self.potential / 2 + super().forward(x)
        return self.potential


def test_a_buffer_in_the_batchs_shape_is_scratch():
    result = train(Config(model=with_first(Leaking), **TWO_ROUNDS))
    assert_descended(result.model, with_first(Leaking))
    torch.testing.assert_close(load(result.folder, model=with_first(Leaking)).network(X), result.model(X))


@pytest.mark.parametrize(
    ("arguments", "advice"), [((False, False), "Set it to zero"), ((True, True), "persistent=False")]
)
def test_such_a_buffer_is_refused_if_it_outlasts_its_batch(arguments, advice):
    with pytest.raises(InputError, match=rf"first\.potential .*{advice}"):
        build(model=with_first(Leaking, *arguments), **DESCENT)


REPLACED = {"Merging.train()": lambda: with_first(Merging), "through closures": Net}


@pytest.mark.parametrize("change", REPLACED)
def test_a_run_that_goes_on_under_a_replaced_rule_says_so_once(change, monkeypatch):
    def said(rounds):
        train(Config(model=REPLACED[change](), out="run", **DESCENT | {"rounds": rounds}))
        return [warning for warning in status(Path("run"))["warnings"] if "earlier release" in warning]

    stored = Components.stored_settings
    with monkeypatch.context() as earlier:
        earlier.setattr(
            Components, "stored_settings", lambda self: {k: v for k, v in stored(self).items() if k != "conventions"}
        )
        assert not said(1)
    assert [change in warning for warning in said(2)] == [True]
    assert not said(3)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_trains():
    def net():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))

    assert_descended(train(Config(model=torch.jit.script(net()), **DESCENT)).model, net())
