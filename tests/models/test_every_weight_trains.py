"""A trainable weight trains as in plain PyTorch, or the run is refused by its name."""

import json
import random
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedminimax import Config, Evaluation, InputError, Losses, Task, load, train
from fedminimax.training import build as building
from tests.datasets import rows
from tests.support import build, status

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short")

X, Y = rows(24)
STEPS, RATE = 2, 0.3
# Two clients have the same rows, and every batch is all of them. FedAvg is then gradient descent.
DESCENT = {"dataset": {"train": [(X, Y), (X, Y)], "test": (X, Y)}, "task": "classify", "algorithm": "FedAvg"}
DESCENT |= {"batch_size": len(Y), "rounds": 1, "local_steps": STEPS, "primal_lr": RATE, "ema": 0}
PRIVATE = {"dp": "example", "epsilon": 8, "privacy_seed": 1, "batch_size": 4}


class Net(nn.Module):
    """`features(self, x)` is the way through its first layer."""

    def __init__(self, features=lambda self, x: self.first(x).tanh()):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head, self.features = nn.Linear(4, 4), nn.Linear(4, 2), features

    def forward(self, x):
        return self.head(self.features(self, x))


def closing_over(capture):
    net = Net()
    net.features = capture(net, net.first, net.first.weight, net.first.bias)
    return net


def assert_descended(actual, plain, loss=lambda net: nn.functional.cross_entropy(net(X), Y)):
    optimiser = torch.optim.SGD(plain.parameters(), lr=RATE)
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss(plain).backward()
        optimiser.step()
    torch.testing.assert_close(actual.state_dict(), plain.state_dict())


CAPTURES = {
    "the module": lambda net, layer, weight, bias: lambda _, x: net.first(x).tanh(),
    "a layer": lambda net, layer, weight, bias: lambda _, x: layer(x).tanh(),
    "weights": lambda net, layer, weight, bias: lambda _, x: (x @ weight.T + bias).tanh(),
    "a default": lambda net, layer, weight, bias: lambda _, x, layers=(layer,): layers[0](x).tanh(),
    "a partial": lambda net, layer, weight, bias: partial(lambda f, _, x: f(x).tanh(), lambda x: layer(x)),
}


@pytest.mark.parametrize("as_function", [False, True], ids=["module", "function"])
@pytest.mark.parametrize("capture", CAPTURES)
def test_what_a_closure_captures_trains_and_loads(capture, as_function):
    given = closing_over(CAPTURES[capture])
    model = (lambda *_: closing_over(CAPTURES[capture])) if as_function else given
    result = train(Config(model=model, **DESCENT))
    assert_descended(result.model, Net())
    torch.testing.assert_close(given.state_dict(), Net().state_dict())
    torch.testing.assert_close(load(result.folder, model=model).network(X), result.model(X))


@pytest.mark.slow
def test_a_closure_is_exported_with_its_trained_weights():
    import onnxruntime

    given = closing_over(CAPTURES["a layer"])
    result = train(Config(model=given, **DESCENT))
    load(result.folder, model=given).export("net.onnx")
    (scores,) = onnxruntime.InferenceSession("net.onnx").run(["score"], {"x": X.numpy()})
    torch.testing.assert_close(torch.tensor(scores).float(), result.model(X).diff()[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_layer_trains(reentrant):
    def features(self, x):
        return checkpoint(lambda x: self.first(x).tanh(), x.clone().requires_grad_(), use_reentrant=reentrant)

    assert_descended(train(Config(model=Net(features), **DESCENT)).model, Net())


def without_gradients(self, x):
    with torch.no_grad():
        return self.first(x)


CUTS = {
    "no_grad": (without_gradients, "torch.no_grad"),
    "checkpoint": (lambda self, x: checkpoint(self.first, x, use_reentrant=True), "re-entrant checkpoint"),
    "detach": (lambda self, x: self.first(x).detach(), "detach"),
    "round": (lambda self, x: (9 * self.first(x)).round(), "rounding"),
    "floor division": (lambda self, x: torch.div(9 * self.first(x), 2, rounding_mode="floor"), "rounding"),
    "a factor of zero": (lambda self, x: (h := self.first(x)).detach() + 0 * h, "detach"),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("cut", "settings"),
    [
        *((cut, {}) for cut in CUTS),
        ("detach", {"fuse": False}),
        ("detach", {"task": "auc", "algorithm": "CODASCA"}),
        ("detach", PRIVATE),
    ],
)
def test_a_weight_that_no_gradient_reaches_is_refused_by_name_and_the_advice_works(cut, settings):
    features, cause = CUTS[cut]
    net = Net(features)
    nn.init.zeros_(net.head.weight)  # At first, the loss does not even depend on the layer.
    with pytest.raises(InputError, match=rf"first\.weight, first\.bias, .*{cause}.* --freeze first\.$"):
        train(Config(model=net, out="run", **DESCENT | settings))
    assert not Path("run").exists()
    assert train(Config(model=net, freeze="first", **DESCENT | settings)).model.head.weight.any()


def with_a_twin(tied):
    net = Net(lambda self, x: self.twin(self.first(x).tanh()))
    net.twin = nn.Linear(4, 4)
    net.twin.weight = tied(net.first.weight)
    return net


@pytest.mark.parametrize("is_built", [True, False], ids=["module", "function"])
def test_weights_that_share_only_their_memory_are_refused_by_name_and_the_advice_works(is_built):
    def transposed(*_):
        return with_a_twin(lambda weight: nn.Parameter(weight.t()))

    with pytest.raises(InputError, match=r"first\.weight.* twin\.weight are separate parameters in the same memory"):
        train(Config(model=transposed() if is_built else transposed, **DESCENT))
    trained = train(Config(model=with_a_twin(lambda weight: weight), **DESCENT)).model
    assert_descended(trained, with_a_twin(lambda weight: weight))


def test_a_layer_in_a_plain_list_is_refused_by_name_and_the_advice_works():
    net = Net(lambda self, x: self.more[0](self.first(x)))
    net.more = [nn.Linear(4, 4)]
    with pytest.raises(InputError, match=r"more\.0\.bias, more\.0\.weight, .*nn\.ModuleList"):
        build(model=net, **DESCENT)
    net.more = nn.ModuleList(net.more)
    assert_descended(train(Config(model=net, **DESCENT)).model, net)


def test_a_layer_that_is_reached_through_a_global_variable_is_refused_by_name():
    script = {"net": Net().eval()}
    exec("net.features = lambda _, x: net.first(x)", script)
    with pytest.raises(InputError, match=r"the original's first\.weight, first\.bias, .*global variable"):
        build(model=script["net"], **DESCENT)


def zero_head():
    net = Net()
    nn.init.zeros_(net.head.weight)
    return net


def dead_units():
    net = Net(lambda self, x: x + self.first(x).relu())
    nn.init.constant_(net.first.bias, -100)
    return net


def with_spare(features):
    net = Net(features)
    net.spare = nn.Linear(4, 4)
    return net


HONEST = {
    "a zero head": zero_head,
    "dead units": dead_units,
    "a layer that is never run": lambda: with_spare(lambda self, x: self.first(x)),
    "a pooler": lambda: with_spare(lambda self, x: (self.first(x), self.spare(x))[0]),
    "a layer for some batches": lambda: with_spare(lambda self, x: self.first(self.spare(x) if len(x) > 9 else x)),
    "straight through": lambda: Net(lambda self, x: (h := self.first(x)) + (h.sign() - h).detach()),
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_network_trains_as_in_plain_pytorch(name):
    result = train(Config(model=HONEST[name](), fuse=False, **DESCENT))
    assert_descended(result.model, HONEST[name]())
    is_named = "depends on spare" in json.dumps(status(result.folder)["warnings"])
    assert is_named == hasattr(result.model, "spare")


class Direct(Task):
    """It goes round its point to some weights."""

    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.model = self.classifier(outputs=2)
        self.primal, self.dual = {"network": self.model}, {}

    def penalty(self, batch):
        return self.model.head.weight.square().sum()

    def losses(self, point, batch):
        logits = point.run("network", batch.inputs).mT
        return Losses(nn.functional.cross_entropy(logits, batch.labels, reduction="none") + self.penalty(batch))

    def evaluate(self, samples):
        return Evaluation({"mean": self.outputs(self.model, samples).mean().item()})


def test_a_task_that_uses_a_weight_directly_gets_its_gradient():
    def loss(net):
        return nn.functional.cross_entropy(net(X), Y) + net.head.weight.square().sum()

    assert_descended(train(Config(model=Net(), **DESCENT | {"task": Direct})).model, Net(), loss)


def test_a_tasks_forgotten_variable_is_refused_and_its_teacher_is_not():
    class Forgetful(Direct):
        def __init__(self, config, dataset):
            super().__init__(config, dataset)
            self.temperature = nn.Parameter(torch.ones(()))

        def penalty(self, batch):
            return self.temperature.square()

    class Taught(Direct):
        teacher = nn.Linear(4, 1).eval()

        def penalty(self, batch):
            return self.teacher(batch.inputs)[..., 0]

    with pytest.raises(InputError, match=r"temperature, .*primal or dual"):
        build(model=Net(), **DESCENT | {"task": Forgetful})
    assert_descended(train(Config(model=Net(), **DESCENT | {"task": Taught})).model, Net())


def test_a_layer_that_a_task_trains_only_in_later_rounds_is_not_refused():
    class Late(Direct):
        def losses(self, point, batch):
            own = point.run("network", batch.inputs).square().sum(-1)
            return Losses(own if batch.place[0] else own.detach())

    result = train(Config(model=Net(), **DESCENT | {"task": Late, "rounds": 2, "primal_lr": 0.01}))
    assert not torch.equal(result.model.first.weight, Net().first.weight)


def test_a_generator_whose_images_are_detached_is_refused():
    class Detaching(nn.Linear):
        def forward(self, images):
            return super().forward(images.detach().flatten(1))

    def pair(input_shape, outputs, latent_size):
        generator = nn.Sequential(nn.Linear(latent_size, 64), nn.Tanh(), nn.Unflatten(1, input_shape))
        return nn.ModuleDict({"generator": generator, "discriminator": Detaching(64, 1)})

    with pytest.raises(InputError, match=r"generator\.0\.weight"):
        build(task="gan", model=pair)


def unchecked(monkeypatch):
    from fedminimax.compute.untrained import Untrained

    monkeypatch.setattr(building, "untrained_weights", lambda engine: Untrained("", ""))


def test_a_run_that_has_begun_goes_on_and_names_the_weight(monkeypatch):
    settings = DESCENT | {"model": Net(without_gradients), "out": "run"}
    with monkeypatch.context() as earlier:
        unchecked(earlier)
        train(Config(**settings))
    assert train(Config(**settings | {"rounds": 2})).metrics[-1]["round"] == 2
    assert "first.weight" in json.dumps(status("run")["warnings"])
    with pytest.raises(InputError, match=r"first\.weight"):
        train(Config(**settings, overwrite=True))
    assert Path("run/model.safetensors").exists()


def test_the_check_leaves_no_trace_in_the_run_or_in_the_generators(monkeypatch):
    net = with_spare(lambda self, x: self.norm(nn.functional.dropout(self.first(x))) * random.random())
    net.norm = nn.BatchNorm1d(4)
    before = torch.get_rng_state(), random.getstate()
    checked = build(model=net, **DESCENT)
    assert (torch.equal(torch.get_rng_state(), before[0]), random.getstate()) == (True, before[1])
    unchecked(monkeypatch)
    torch.testing.assert_close(
        checked.engine.game.read(), build(model=net, **DESCENT).engine.game.read(), rtol=0, atol=0
    )


def test_under_privacy_the_check_sees_no_row():
    seen = []
    net = Net(without_gradients)
    net.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].tolist()))
    with pytest.raises(InputError, match=r"first\.weight"):
        build(model=net, **DESCENT | PRIVATE)
    assert seen
    assert not [row for row in seen if row in X.tolist()]


@pytest.mark.parametrize(
    "settings",
    [
        *({"task": task} for task in ("auc", "classify", "robust", "fair", "gan", "saddle")),
        {"task": "constrained", "constraint": "false_positive_rate", "positive": "3"},
        {"task": "regress", "dataset": (X, X[:, 0])},
        {"loss": "partial_auc"},
        {"algorithm": "DRFA"},
        {"task": "classify", "quantize": "int8"},
    ],
    ids=lambda settings: " ".join(map(str, settings.values()))[:30],
)
def test_a_gradient_reaches_every_weight_of_the_built_in_tasks(settings):
    assert build(**settings).untrained == ("", "")
