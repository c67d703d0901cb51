"""Users' own algorithms, tasks and datasets, starting from the files in examples/."""

import runpy
from pathlib import Path

import pytest
import torch

from fedminimax import Config, train
from fedminimax.cli import main
from tests.distributed.test_ranks import into, train_all
from tests.support import CHECKOUT, TO_ROUNDING, assert_same_run, gap, weights

EXAMPLES = CHECKOUT / "examples"
ALGORITHM, TASK = f"{EXAMPLES}/algorithm.py:ServerMomentum", f"{EXAMPLES}/task.py:HardestClasses"
DATASET, MODEL = f"{EXAMPLES}/dataset.py:three_sites", f"{EXAMPLES}/model.py:Residual"


def test_without_momentum_the_example_algorithm_is_local_sgda():
    config = Config(rounds=3, primal_lr=0.1, dual_lr=0.1)
    train(config.replace(algorithm="Local_SGDA", out="expected"))
    train(config.replace(algorithm=ALGORITHM, algorithm_args="beta=0", out="none"))
    train(config.replace(algorithm=ALGORITHM, out="some"))
    assert_same_run("none", "expected")
    assert gap(weights("some"), weights("expected")) > 1e-3


@pytest.mark.slow
def test_the_example_task_and_dataset_learn():
    assert train(Config(task=TASK, partition="iid", rounds=40)).metrics[-1]["worst_accuracy"] > 0.7
    result = train(Config(dataset=DATASET, model=MODEL, rounds=40))
    assert (result.config.clients, result.metrics[-1]["auc"] > 0.9) == (3, True)


@pytest.mark.slow
def test_own_parts_get_ranks_and_resume_for_free():
    runs = {"own": {"algorithm": ALGORITHM, "task": TASK, "dataset": DATASET, "model": MODEL, "rounds": 5}}
    train(Config(**runs["own"], out="unbroken"))
    train(Config(**runs["own"] | {"rounds": 2}, out="resumed/own"))
    train_all(2, into("resumed", runs), forked=True)
    assert gap(weights("resumed/own"), weights("unbroken")) < TO_ROUNDING


def test_python_takes_the_objects_themselves():
    references = {"algorithm": ALGORITHM, "task": TASK, "dataset": DATASET}
    objects = {
        name: runpy.run_path(text.rpartition(":")[0])[text.rpartition(":")[2]] for name, text in references.items()
    }
    train(Config(**references, rounds=3, out="named"))
    for rounds in (1, 3):
        train(Config(**objects, rounds=rounds, out="given"))
    assert_same_run("given", "named")


def test_a_dataset_may_be_a_pair_of_tensors_from_the_global_generator():
    def random_rows():
        return torch.randn(50, 3), torch.arange(50) % 2

    for rounds in (1, 2):  # A resume checks that the rows are the same.
        result = train(Config(dataset=random_rows, rounds=rounds, out="run"))
    assert result.metrics[-1]["round"] == 2


@pytest.mark.parametrize(
    ("file", "old", "new", "flags", "message"),
    [
        ("algorithm", "", "", "--algorithm-args gamma=1", "unexpected keyword argument 'gamma'"),
        ("algorithm", "@dataclass(frozen=True)\nclass Server", "class Server", "", "Decorate it with @dataclass"),
        ("algorithm", "def round(", "def rounds(", "", "has no method round"),
        ("algorithm", "(Algorithm[MomentumState])", "", "", "must be a subclass of fedminimax.Algorithm"),
        ("algorithm", "velocity=torch.zeros_like(z)", "velocity=[z]", "", "velocity is a list"),
        ("task", "self.dual =", "self.duel =", "", "does not set self.dual"),
        ("task", "nn.Parameter(torch", "(torch", "", "weights is a Tensor"),
        ("task", "return Losses(weights", "return Losses(errors.mean())\n        (weights", "", "have shape ()"),
        ("task", 'point["weights"]', 'point["weight"]', "", "HardestClasses.losses fails with KeyError"),
        ("task", '"accuracy":', '"a, b":', "", "each named by a single word"),
        ("dataset", '"y":', '"marks":', "", "no row has a label"),
        ("dataset", "return {", "{", "", "is a NoneType"),
    ],
)
def test_a_mistake_in_ones_own_code_is_named(file, old, new, flags, message, capsys):
    source = (EXAMPLES / f"{file}.py").read_text()
    assert old in source
    Path("mine.py").write_text(source.replace(old, new))
    name = {"algorithm": "ServerMomentum", "task": "HardestClasses", "dataset": "three_sites"}[file]
    assert main([f"--{file}", f"mine.py:{name}", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def example(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 60
    return runpy.run_path(str(EXAMPLES / name))


@pytest.mark.slow
def test_the_adversary_lifts_the_accuracy_on_unlabelled_target_rows():
    accuracy = example("domain_adversarial.py")["accuracy"]
    assert accuracy(0.3) > accuracy(0) + 0.1


@pytest.mark.slow
def test_the_text_encoder_learns_and_sends_only_its_adapters_and_head():
    last = example("text_lora.py")["main"](rounds=12, charts=False).metrics[-1]
    # Two adapters of rank 4 in each of 6 layers of 384, the head, and a, b and α.
    trained = 6 * 2 * 2 * 4 * 384 + 385 + 3
    assert last["bytes_up"] == 12 * 8 * 2 * 4 * trained
    assert last["auc"] > 0.7


@pytest.mark.slow
def test_the_search_prunes_some_runs_and_finishes_others():
    states = [trial.state.name for trial in example("optuna_search.py")["search"](trials=5).trials]
    assert {"COMPLETE", "PRUNED"} <= set(states)


def test_the_example_compressor_learns():
    assert (
        train(Config(compress=example("compressor.py")["TopSigns"], algorithm="FedAvg", rounds=40)).metrics[-1]["auc"]
        > 0.8
    )
