import itertools
from pathlib import Path

import pytest

from fedminimax import Config, InputError
from fedminimax.config import recipes, settings
from fedminimax.config.catalog import ALGORITHMS


def test_overrides_beat_the_file_which_beats_the_recipe_which_beats_the_default():
    Path("run.toml").write_text('dataset = "mnist"\nrounds = 7\nlocal-steps = 3')
    config = Config.from_file("run.toml", rounds=9)
    assert (config.rounds, config.local_steps, config.clients, config.batch_size) == (9, 3, 500, 10)


def test_names_ignore_case_and_dashes():
    config = Config(algorithm="local-sgda_PLUS", dataset="Fashion_MNIST", model="CIFAR_net", loss="Squared-Error")
    assert (config.algorithm, config.dataset) == ("Local_SGDA_Plus", "fashion-mnist")
    assert (config.model, config.loss) == ("cifar-net", "squared_error")


def test_defaults_adapt_to_what_was_given():
    assert Config(clients=4).clients_per_round == 4
    assert Config(clients_per_round=64).clients == 64
    assert Config(step_exp=0.2, alpha=5).alpha_exp == 0.4
    assert Config(step_exp=0.2, alpha=5).dual_alpha == 5
    assert Config(model="linear").model_args == {}
    assert Config(model_args="outputs=10").model_args == {"hidden": 64, "outputs": 10}
    assert Config(rounds=3).replace(algorithm="FedProx") == Config(rounds=3, algorithm="FedProx")


@pytest.mark.parametrize(
    "typed",
    [
        "hidden=64,32 last_relu=true name=a",
        "hidden=[64, 32],last-relu=yes, name='a'",
        '{"hidden": [64, 32], "last_relu": true, "name": "a"}',
        {"hidden": (64, 32), "last_relu": True, "name": "a"},
    ],
)
def test_model_arguments_in_every_spelling(typed):
    assert Config(model="linear", model_args=typed).model_args == {"hidden": [64, 32], "last_relu": True, "name": "a"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_files_as_windows_saves_them(encoding):
    Path("run.toml").write_bytes('# für\r\nAlgorithm = "codasca"\r\ndecay-at = [3, 5]\r\n'.encode(encoding))
    assert Config.from_file("run.toml") == Config(algorithm="CODASCA", decay_at="3,5")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("round = 3", "unknown setting 'round'. Did you mean rounds?"),
        ("[steps]\nrounds = 3", "top level"),
        ("rounds = true", "--rounds: expected a whole number"),
        ("algorithm = CODASCA", "line 1"),
        ("local-steps = 1\nlocal_steps = 2", "twice"),
        ("format = 3", "Upgrade"),
    ],
)
def test_a_wrong_config_file_is_named(content, message):
    Path("run.toml").write_text(content)
    with pytest.raises(InputError, match=rf"run\.toml.*{message}"):
        Config.from_file("run.toml")


@pytest.mark.parametrize("recipe", recipes.all_recipes(), ids=lambda recipe: recipe.name)
def test_recipes_name_real_parts_and_valid_settings(recipe):
    when = dict(recipe.when)
    assert set(when.pop("data", ())) <= {"named", "code", "npz", "images", "table", "libsvm", "can", "listed images"}
    flags = {
        value
        for key in ("folder", "asynchronous", "timm", "trained", "published", "auto", "personalised")
        for value in when.pop(key, ())
    }
    assert flags <= {True, False}
    when["task"] = set(when.get("task", ())) - {"own"}
    assert all(settings.SETTINGS[kind].reader(name) == name for kind, names in when.items() for name in names)
    assert Config(**recipe.settings).given == set(recipe.settings)
    for algorithm, own in recipe.by_algorithm.items():
        assert Config(algorithm=algorithm, **own).algorithm == algorithm


def test_the_cdma_papers_recipe_has_its_published_settings():
    def settings_of(*names, **chosen):
        return [getattr(Config(recipe="cdma-paper", **chosen), name) for name in names]

    names = ("clients_per_round", "primal_lr", "dual_lr", "rounds", "local_steps", "batch_size", "model")
    assert settings_of(*names, "alpha", algorithm="CDMA_ADA") == [8, 0.7, 0.3162, 400, 12, 10, "lenet", 5]
    gan = {"task": "gan", "dataset": "fashion-mnist", "algorithm": "Local_SGDA_Plus"}
    assert settings_of(*names, **gan) == [16, 0.001, 0.001, 800, 20, 30, "cdma-gan"]
    assert settings_of(*names, task="robust", algorithm="CODASCA") == [8, 0.003162, 0.003162, 400, 12, 10, "mlp"]


def test_fedgan_leaves_adams_rates_behind_with_adam():
    plain, fedavg = Config(algorithm="FedGAN", optimiser="sgd", task="gan"), Config(algorithm="FedAvg", task="gan")
    assert (plain.primal_lr, plain.dual_lr) == (fedavg.primal_lr, fedavg.dual_lr)


def test_a_dataset_may_be_a_function():
    Path("data.py").touch()
    assert Config(dataset="data.py:load").dataset == f"{Path.cwd()}/data.py:load"
    assert Config(dataset="package.module:load").dataset == "package.module:load"


def test_marks_may_be_typed_as_themselves():
    assert [Config(delimiter=mark).delimiter for mark in (";", "\t", r"\t", "TAB")] == ["semicolon", *["tab"] * 3]
    assert (Config(decimal=",").decimal, Config(header=False).header, Config(header=3).header) == ("comma", "none", "3")


@pytest.mark.parametrize("task", ["auc", "classify", "fair", "robust"])
def test_no_recipe_has_a_rate_for_a_task_that_sets_its_own(task):
    datasets, extras = ("digits", "mnist", "fashion-mnist", "cifar10"), ({}, {"max_delay": 3}, {"optimiser": "adam"})
    for algorithm, dataset, extra in itertools.product(ALGORITHMS.names, datasets, extras):
        config = Config(task=task, algorithm=algorithm, dataset=dataset, **extra)
        assert (config.primal_lr, config.dual_lr) == ("auto", "auto")
