"""The public API. A name or member leaves this list only with an upgrade step in the changelog."""

import doctest
import re
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO

import numpy as np
import pytest
import torch

import fedminimax
from fedminimax import Algorithm, Config, Evaluation, Reply
from tests.support import build, play

EXPORTED = {
    "__version__": "",
    "train": "",
    "load": "",
    "sweep": "",
    "report": "",
    "Compressor": "encode decode",
    "Event": "round metrics model folder",
    "with_unequal_steps": "",
    "InputError": "",
    "DivergedError": "",
    "Config": "from_file replace",
    "Result": "config folder metrics model dual",
    "TrainedModel": "network settings classes predict export",
    "Algorithm": "local_steps client_state fields_sent start round rate_scale",
    "State": "z",
    "Reply": "keeping",
    "Server": "ask step round random log game",
    "Clients": "copies_of batches field field_change full_field step steps unless_done state "
    "ids random log replies_add_up game __len__",
    "Task": "config dataset primal dual model losses evaluate held_out_statistics "
    "metrics_from project statistics higher_is_better classifier outputs",
    "Samples": "labels targets fields shape inputs __len__",
    "Batch": "inputs labels targets fields uniform",
    "Point": "run __getitem__",
    "Losses": "primal dual logged",
    "Evaluation": "metrics",
    "Mean": "function direction bounds columns",
}
# What those members give, and the name whose docstring describes it.
REACHED = {
    "an answer": ("Server", "accepted share __getitem__"),
    "a game": ("Server", "x y join per_player"),
    "a dataset": ("Task", "classes class_sizes train"),
}
DOCUMENTED = [name for name in EXPORTED if name != "__version__"]


def test_just_the_promised_names_are_exported():
    assert sorted(fedminimax.__all__) == sorted(EXPORTED)


def test_every_promised_member_is_there():
    seen = {}

    @dataclass(frozen=True)
    class Spy(Algorithm):
        def round(self, state, server):
            seen.update({"State": state, "Server": server, "a game": server.game, "an answer": server.ask(self.look)})
            return state

        def look(self, clients):
            seen.update(Algorithm=self, Clients=clients, Batch=next(clients.batches(1)))
            return Reply()

    parts = build(algorithm=Spy, rounds=1)
    play(parts)
    dataset = parts.task.dataset
    seen |= {"Task": parts.task, "a dataset": dataset, "Samples": dataset.train, "Evaluation": Evaluation({})}
    seen["Mean"] = fedminimax.Mean(torch.sub)
    seen["Result"] = fedminimax.train(Config(rounds=0), callbacks=[lambda event: seen.update(Event=event)])
    for name, members in (EXPORTED | {name: members for name, (_, members) in REACHED.items()}).items():
        holder = seen[name] if name in seen else getattr(fedminimax, name)
        assert [member for member in members.split() if not hasattr(holder, member)] == [], name


@pytest.mark.parametrize(("name", "members"), [*((name, EXPORTED[name]) for name in DOCUMENTED), *REACHED.values()])
def test_a_docstring_names_every_promised_member(name, members):
    words = re.findall(r"\w+", getattr(fedminimax, name).__doc__)
    assert [member for member in members.split() if member not in words and not member.startswith("__")] == []


def quiet_train(config, **more):
    with redirect_stdout(StringIO()):
        return fedminimax.train(config, **more)


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstrings_example_runs(name):
    names = {each: getattr(fedminimax, each) for each in DOCUMENTED}
    names |= {"dataclass": dataclass, "np": np, "torch": torch, "train": quiet_train, "__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(getattr(fedminimax, name).__doc__, names, name, None, 0)
    outcome = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example)
    assert outcome.attempted
    assert not outcome.failed
