import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
from matplotlib.image import imread
from torch.distributed.run import get_args_parser

import fedminimax
from fedminimax.cli import main, train
from fedminimax.cli.program import COMMANDS
from fedminimax.cli.train import EXAMPLES
from fedminimax.config.catalog import ALGORITHMS, DATASETS, MODELS, PARTITIONS, TASKS
from tests.startup import seed_shift
from tests.support import execute, write_clients


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--algoritm CODASCA", "unknown flag --algoritm. Did you mean --algorithm?"),
        ("--round 3", "Did you mean --rounds?"),
        ("--algorithm CODASKA", "Did you mean CODASCA?"),
        ("--dataset minst", "Did you mean mnist?"),
        ("--model lenett", "Did you mean lenet?"),
        ("--partition dirichlett", "Did you mean dirichlet?"),
        ("--task classify --loss mse", "cross_entropy, squared_error"),
        ("lst", "Did you mean list?"),
        ("list algorithm", "Did you mean algorithms?"),
        ("download minst", "Did you mean mnist?"),
        ("--rounds", "expected one argument"),
        ("--rounds 3 4", "'4' belongs to no flag"),
        ("--rounds ten", "--rounds: expected a whole number"),
        ("--rounds 2.5", "--rounds: expected a whole number"),
        ("--batch-size 0", "--batch-size: expected a whole number from 1"),
        ("--primal-lr -1e-3", "--primal-lr: expected auto or a number above 0"),
        ("--dual-lr nan", "--dual-lr: expected auto or a number"),
        ("--drop-ratio 50", "at most 1"),
        ("--resample maybe", "true or false"),
        ("--clients 4 --clients-per-round 8", "more than the 4 clients"),
        ("--clients 5000", "more than the 1438 training rows"),
        ("--dataset clients.npz --clients-per-round 7", "more than the 6 clients"),
        ("--task saddle --clients 2000000", "at most 1,000,000"),
        ("--partition natural", "names its clients"),
        ("--positive 11", "Labels: 0, 1, 2"),
        ("--positive 0,1,2,3,4,5,6,7,8,9", "every training row is positive"),
        ("--dataset client.npz", "does not exist. Did you mean clients.npz?"),
        ("--dataset broken.py", "data.py:load"),
        ("--dataset missing.py:load", "does not exist"),
        ("--header 0", "counted from 1"),
        ("--delimiter semicolons", "Did you mean semicolon?"),
        ("--text-encoding ansi-ish", "unknown encoding"),
        ("--dataset mnist --data-dir empty", "mnist is not in"),
        ("--config missing.toml", "missing.toml: No such file"),
        ("--model missing.py:net", "does not exist"),
        ("--model broken.py", "model.py:build"),
        ("--model broken.py:net", "SyntaxError"),
        ("--model no.such.module:net", "ModuleNotFoundError"),
        ("--model torch.nn:Linnear", "Did you mean Linear?"),
        ("--model lenet", "at least 16×16"),
        ("--model-args width=3", "takes (input_shape, outputs, hidden)"),
        ("--model-args hidden=wide", "positive whole numbers"),
        ("--model-args 64", "NAME=VALUE"),
        ("--primal-lr 1e39", "at most 1e+30"),
        ("--dataset ~nobody-here/a.npz", "does not exist"),
        (f"--dataset {'x' * 300}", "too long"),
        ("--task saddle --partition shared", "Leave --partition out"),
        ("--out broken.py/run --dry-run", "Choose another --out"),
        ("--task gan --model mlp", "Use table-chain, dense-gan, point-gan, small-gan"),
        ("--model dcgan", "--task auc cannot use --model dcgan"),
        ("--task gan --loss cross_entropy", "Use non_saturating or relativistic or hinge or wgan_gp"),
        ("--task gan --model cdma-gan", "needs 28×28 images"),
        ("--task gan --model dcgan --image-size 50", "Try --image-size 32"),
        ("--task gan --dataset clients.npz --model dcgan", "dcgan cannot generate points"),
        ("--task gan --inception-weights broken.py", "does not hold Inception's weights"),
        ("--task gan --feature-network inception", "Put weights-inception-2015-12-05-6726825d.pth into"),
        ("download inception", "Put weights-inception-2015-12-05-6726825d.pth into"),
        ("--dataset clients.npz --augment", "--augment needs images"),
        ("--num_rounds x", "--num-rounds: expected a whole number"),
        ("--num_rounds 1 --rounds 2", "Give one of the two"),
        ("sample .", "is not a run folder"),
        ("score digits", "required: B"),
        ("score digits clients.npz", "needs images of shape"),
        ("--out broken.py/run", "Choose another --out"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_run(words, message, capsys):
    write_clients()
    Path("broken.py").write_text("def net(:")
    assert main(words.split()) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert output.err.count("\n") == 1
    assert not output.out
    assert not Path("runs").exists()


def test_unused_settings_are_named(capsys):
    words = "--task classify --algorithm FedAvg --dual_lr 1 --prox=1 --concentration 1 --dampening .5 --similarity .1"
    assert main([*words.split(), "--dry-run"]) == 0
    named = {line.split()[1] for line in capsys.readouterr().err.splitlines()}
    assert named == {"--dual-lr", "--prox", "--concentration", "--dampening"}


@pytest.mark.parametrize("command", ["partition", "--dry-run"])
def test_dealing_named_clients_anew_is_pointed_out(command, capsys):
    assert main([command, "--dataset", write_clients(), "--partition", "iid"]) == 0
    assert "the clients that the data names are ignored" in capsys.readouterr().err


def test_a_dry_run_prints_a_config_file_and_writes_nothing(capsys):
    assert main(["train", "--dry-run", "--clients", "4", "--model-args", "hidden=5,6", "--resample"]) == 0
    printed = tomllib.loads(capsys.readouterr().out)
    assert (printed["clients_per_round"], printed["model_args"], printed["resample"]) == (4, {"hidden": [5, 6]}, True)
    assert not list(Path().iterdir())


def test_list_has_a_line_for_each_part(capsys):
    assert main(["list"]) == 0
    first_words = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert first_words > {name for each in (ALGORITHMS, TASKS, DATASETS, MODELS, PARTITIONS) for name in each.names}


@pytest.mark.charts
def test_partition_shows_a_table_and_a_picture(capsys):
    assert main(["partition", "--dataset", write_clients((6, 3)), "--out", "split.png"]) == 0
    table = [line.split() for line in capsys.readouterr().out.splitlines()[1:-1]]
    assert table == [["client", "rows", "0", "1"], ["0", "6", "4", "2"], ["1", "3", "2", "1"]]
    assert imread("split.png").std() > 0.1


@pytest.mark.parametrize(
    ("word", "expected"),
    [("--help", "--primal-lr"), ("--version", fedminimax.__version__), ("list", "CODASCA"), ("--typo", "unknown")],
)
def test_quick_commands_do_not_import_torch(word, expected, monkeypatch):
    monkeypatch.delenv(seed_shift.VARIABLE, raising=False)  # Shifting the seeds imports NumPy.
    result = execute(sys.executable, "-X", "importtime", "-m", "fedminimax", word)
    assert expected in result.stdout + result.stderr
    assert not {"torch", "numpy"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def help_of(words, capsys):
    with suppress(SystemExit):
        main(words.split())
    return capsys.readouterr().out


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help_fits_the_terminal(command, columns, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    text = help_of(f"{command} --help", capsys)
    assert text.startswith("usage: fedminimax")
    assert [line for line in text.splitlines() if len(line) > columns or " X " in line] == []


def test_the_short_help_is_the_first_screen_of_the_one_with_every_flag(capsys):
    short, whole = help_of("-h", capsys), help_of("--help", capsys)
    assert len(short.splitlines()) <= 42
    assert set(COMMANDS) < {line.split()[0] for line in short.splitlines() if line}
    assert whole.split()[:150] == short.split()[:150]
    assert set(train.parser()._option_string_actions) < set(whole.replace("_", "-").split())


def test_the_helps_examples_are_valid():
    Path("visits.csv").touch()
    for example in EXAMPLES:
        assert train.read(train.parser().parse(example.partition("fedminimax ")[2].split())).given


def test_torchrun_passes_every_flag_through():
    flags = set(train.parser()._option_string_actions)
    for flag in flags | {"--" + flag[2:].replace("-", "_") for flag in flags - {"-h"}}:
        assert get_args_parser().parse_args(["-m", "fedminimax", flag, "1"]).training_script_args == [flag, "1"]
