"""A user's code between two launches, and the defaults that it declares."""

import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedminimax import Config, InputError, train
from fedminimax.config.code_digests import digests_of
from fedminimax.runs.storage import checkpoint_files
from fedminimax.runs.storage.contents import FolderSpec
from fedminimax.training import build as assembly
from fedminimax.training.launch import Job
from tests.support import CHECKOUT, build, gap, weights, write_clients

ALGORITHM = """
from dataclasses import dataclass

from fedminimax import Algorithm, Reply, State


@dataclass(frozen=True)
class Own(Algorithm):
    alpha: float = 0.5

    def round(self, state, server):
        return State(server.step(state.z, self.alpha * server.ask(self.train, start=state.z)["update"]))

    def train(self, clients, start):
        z = clients.copies_of(start)
        return Reply(update=clients.step(z, clients.field(z, next(clients.batches(1)))) - start)
"""
MODEL = "from torch import nn\nfrom own_layers import WIDTH\n\nbuild = lambda *_: nn.Linear(3, WIDTH)\n"


@pytest.fixture
def own(own_folder_and_no_network):
    task = (CHECKOUT / "examples/task.py").read_text()
    for name, text in {"own": ALGORITHM, "task": task, "net": MODEL, "own_layers": "WIDTH = 2\n"}.items():
        Path(f"{name}.py").write_text(text)
    parts = {"algorithm": "own.py:Own", "task": "task.py:HardestClasses", "model": "net.py:build"}
    return {**parts, "dataset": write_clients(), "rounds": 2, "primal_lr": 0.1, "device": "cpu", "out": "run"}


def test_edited_code_is_refused_and_edited_comments_are_not(own):
    train(Config(**own))
    for name, part in {"own": "algorithm", "task": "task", "net": "model", "own_layers": "model"}.items():
        text = (file := Path(f"{name}.py")).read_text()
        file.write_text(f"{text}\nRATE = 2\n")
        with pytest.raises(InputError, match=f"the code of --{part} has changed"):
            train(Config(**own))
        file.write_text(f'"""Mine."""\n# A comment.\n{text}\n\nif __name__ == "__main__":\n    print(1)\n')
    assert train(Config(**own | {"rounds": 3})).metrics[-1]["round"] == 3


def test_of_a_script_only_what_the_part_uses_counts():
    def digest(script):
        exec(script, names := {"__name__": "__main__"})
        return digests_of(SimpleNamespace(model=names["Net"]), ["model"])

    script = "ROUNDS, GAIN = 5, 2\ndef scaled(x):\n  return GAIN * x\nclass Net:\n  def forward(_, x): return scaled(x)"
    assert digest(script) == digest(script.replace("5", "9").replace("(x):\n", "(x):\n  'Mine.'  # Too.\n"))
    assert digest(script) not in (digest(script.replace("2", "3")), digest(script.replace("*", "+")))


def test_each_metric_has_a_digest_of_its_own():
    for name in "ab":
        Path(f"{name}.py").write_text("def error(outputs, targets):\n    return 0\n")
    config = Config(metrics="a.py:error,b.py:error")
    before = digests_of(config, ["metrics"])
    Path("b.py").write_text("def error(outputs, targets):\n    return 1\n")
    after = digests_of(config, ["metrics"])
    assert [before[key] == after[key] for key in before] == [True, False]


def test_a_status_has_no_digest_of_rows_that_were_given_from_python():
    assert not FolderSpec.of(Config(dataset=(((0.5,), (1.5,)), (0, 1)))).code


def test_a_private_run_that_began_without_a_digest_keeps_its_noise(own, monkeypatch):
    computations, fix_secret = [], Job._fix_secret

    def noting(job, budget, *others):
        fix_secret(job, budget, *others)
        computations.append(budget.secret.key)

    monkeypatch.setattr(Job, "_fix_secret", noting)
    private = own | {"dp": "example", "epsilon": 8, "statistics_epsilon": 0, "task": "classify"}
    with monkeypatch.context() as earlier:
        earlier.setattr(assembly, "digests_of", lambda *_: {})
        train(Config(**private))
    for path in checkpoint_files.manifests(Path("run/checkpoint")):
        manifest = checkpoint_files.read_manifest(path)
        del manifest.identity["code"], manifest.identity["first_code"]
        manifest.write(path.parent)
    train(Config(**private))
    assert computations[0] == computations[1]
    # A run that starts afresh on the kept secret computes something else, and must not repeat the noise.
    for path in (*Path("run/checkpoint").glob("round-*"), Path("run/model.safetensors")):
        path.unlink()
    train(Config(**private))
    assert computations[2] != computations[0]


def test_a_fields_default_is_used_stored_and_resumed_with(own):
    assert build(**own).algorithm.alpha == 0.5
    assert build(**own, alpha=0.7).algorithm.alpha == 0.7
    train(Config(**own | {"rounds": 4, "alpha": 0.5, "out": "unbroken"}))
    train(Config(**own))
    assert tomllib.loads(Path("run/config.toml").read_text())["alpha"] == 0.5
    train(Config(**own | {"rounds": 4}))
    assert gap(weights("run"), weights("unbroken")) == 0


def test_a_run_that_stored_the_flags_default_goes_on_with_it(own):
    train(Config(**own, alpha=0.9))
    assert train(Config(**own | {"rounds": 3})).config.alpha == 0.9
