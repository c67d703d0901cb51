"""Models as people hold them: built already, and with several outputs."""

import copy
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

from fedminimax import Config, Evaluation, InputError, Losses, Task, load, train
from tests.datasets import rows
from tests.support import assert_same_run, build, forking_torchrun, gap, weights

DATA = rows()
SHORT = {"dataset": DATA, "rounds": 2, "local_steps": 2}


def network():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2))


def test_two_runs_start_from_the_modules_weights_and_leave_it_as_it_was():
    module = network().eval()
    before = copy.deepcopy(module.state_dict())
    first, second = (train(Config(model=module, out=out, freeze="0", **SHORT)) for out in ("first", "second"))
    assert_same_run("first", "second")
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not module.training
    assert all(weight.requires_grad and weight.grad is None for weight in module.parameters())
    assert not torch.equal(first.model[3].weight, module[3].weight)
    untrained = train(Config(model=module, seed=5, **SHORT | {"rounds": 0})).model
    torch.testing.assert_close(untrained.state_dict(), before, rtol=0, atol=0)
    assert first.model is not second.model


def test_its_run_resumes_and_loads_with_a_module_like_it():
    module = network()
    result = train(Config(model=module, out="whole", eval_every=1, **SHORT))
    train(Config(model=module, out="resumed", eval_every=1, **SHORT | {"rounds": 1}))
    train(Config(model=network(), out="resumed", **SHORT))
    assert_same_run("resumed", "whole")
    torch.testing.assert_close(load("whole", model=network()).network.state_dict(), result.model.state_dict())
    with pytest.raises(InputError, match=r"load\(run, model=module\)"):
        load("whole")


def test_a_run_does_not_go_on_with_other_frozen_weights():
    train(Config(model=network(), freeze="0", out="run", **SHORT))
    with pytest.raises(InputError, match="cannot resume"):
        train(Config(model=network(), out="run", **SHORT | {"rounds": 3}))


UNSEEDED = """
import os, sys, torch
from fedminimax import Config, train

torch.manual_seed(int(os.environ.get("RANK", 0)))
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
seen = []
result = train(Config(model=model, rounds=9, eval_every=1, out=sys.argv[1], charts=False), [lambda e: e.round == 3])
assert result.metrics[-1]["round"] == 3
"""


@pytest.mark.slow
def test_ranks_start_from_the_first_ones_weights_and_stop_with_its_callback(monkeypatch):
    Path("script.py").write_text(UNSEEDED)
    result = forking_torchrun(2, "script.py", "two")
    assert result.returncode == 0, result.stderr
    monkeypatch.setattr(sys, "argv", ["", "one"])
    exec(UNSEEDED, {})
    assert gap(weights("two"), weights("one")) < 1e-5


class Several(nn.Module):
    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.form = nn.Linear(4, 5), nn.Linear(5, 2), form

    def forward(self, x):
        features = self.body(x).tanh()
        return self.form(self, features, self.head(features))


@pytest.mark.parametrize(
    "form",
    [
        lambda self, features, logits: (logits, features),
        lambda self, features, logits: [features, logits],
        lambda self, features, logits: OrderedDict(other=-logits, logits=logits),
        lambda self, features, logits: {"embedding": features, "out": logits},
        lambda self, features, logits: (logits, -logits) if self.training else logits,
    ],
    ids=["first", "by its shape", "by its name", "dictionary", "in training only"],
)
def test_of_several_outputs_the_logits_are_taken(form):
    train(Config(model=Several(lambda self, features, logits: logits), out="plain", **SHORT))
    train(Config(model=Several(form), out="several", **SHORT))
    assert gap(weights("several"), weights("plain")) < 1e-5
    assert build(model=Several(form), **SHORT).engine.steps_together
    assert len(load("several", model=Several(form)).predict(DATA)) == 200


def test_outputs_without_logits_are_refused():
    with pytest.raises(InputError, match=r"embedding: \(2, 5\)"):
        train(Config(model=Several(lambda self, features, logits: {"embedding": features}), **SHORT))


class WithOwnNetwork(Task):
    def __init__(self, config, dataset, width=3):
        super().__init__(config, dataset)
        self.model = nn.Sequential(nn.Linear(dataset.train.shape[0], width), nn.Linear(width, len(dataset.classes)))
        self.primal, self.dual = {"network": self.model, "side": Several(lambda _, a, b: {"a": a, "b": (b,)})}, {}

    def losses(self, point, batch):
        side = point.run("side", batch.inputs)
        logits = point.run("network", batch.inputs) + side["b"][0] + side["a"][..., :2]
        return Losses(nn.functional.cross_entropy(logits.mT, batch.labels, reduction="none"))

    def evaluate(self, samples):
        return Evaluation({"mean": self.outputs(self.model, samples).mean().item()})


def test_a_tasks_own_network_may_give_several_outputs_and_its_model_loads_again():
    result = train(Config(task=WithOwnNetwork, task_args={"width": 7}, out="run", **SHORT))
    for given in ({"task": WithOwnNetwork}, {"model": result.model}):
        torch.testing.assert_close(load("run", **given).network.state_dict(), result.model.state_dict())
    train(Config(task=f"{__file__}:WithOwnNetwork", out="named", **SHORT))
    assert len(load("named").predict(DATA)) == 200
