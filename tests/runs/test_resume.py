"""Stopping and going on, in one process."""

import json
import os
import shutil
import signal
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.config.spellings import respelt
from fedminimax.runs.logging.recorder import Recorder
from fedminimax.runs.storage import folder as run_folder
from fedminimax.training.trainer import Trainer
from tests.data.tabular.support import customers, write
from tests.support import DISTINCT_ALGORITHMS, NETWORKS, assert_same_run, metrics, status, write_clients
from tests.threats import THREATS

SMALL = {"algorithm": "CODASCA", "rounds": 8, "local_steps": 2, "eval_every": 2}
GAN = {"task": "gan", "model": "small-gan", "width": 8, "score_samples": 20, "primal_lr": 2e-3, "dual_lr": 2e-3}


@pytest.fixture
def during(monkeypatch):
    """`during(round, act)` calls `act` once, just before that round is played."""
    plan, play_round = {}, Trainer.play_round

    def with_plan(trainer):
        plan.pop(trainer.server.round + 1, Recorder)()
        play_round(trainer)

    monkeypatch.setattr(Trainer, "play_round", with_plan)
    return plan.__setitem__


def send(number):
    return lambda: os.kill(os.getpid(), number)


def crash():
    raise MemoryError


def crashed_run(during, **settings):
    """Checkpoints at rounds 3 and 6, and a logged round 8 after them."""
    config = Config(**SMALL | {"rounds": 10, "checkpoint_every": 3} | settings)
    train(config.replace(out="unbroken"))
    during(9, crash)
    with pytest.raises(MemoryError):
        train(config.replace(out="run"))
    return config.replace(out="run")


@pytest.mark.parametrize(
    ("algorithm", "is_gan"), [*((name, False) for name in DISTINCT_ALGORITHMS), ("CDMA_ADA", True), ("CODASCA", True)]
)
def test_stop_and_resume_is_bit_identical(algorithm, is_gan, during, tmp_path_factory):
    task = GAN if is_gan else {"validation_share": 0.2}
    staged = {"prox": 0.1, "stage_steps": 4, "snapshot_rounds": 2, "step_exp": 0.2, "decay_at": 4, "warmup_rounds": 5}
    settings = {"rounds": 5, "local_steps": 2, "eval_every": 4, "clients": 12, "drop_ratio": 0.5, "ema": 0.9}
    config = Config(algorithm=algorithm, cache_dir=tmp_path_factory.getbasetemp(), **settings, **staged, **task)
    train(config.replace(out="unbroken"))
    during(3, send(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(config.replace(out="run"))
    assert {"state": "interrupted", "round": 3, "checkpoint_round": 3}.items() <= status("run").items()

    assert train(config.replace(out="run")).metrics == metrics("run")
    assert_same_run("run", "unbroken")
    assert status("run")["best_round"] == status("unbroken")["best_round"]


@pytest.mark.slow
@pytest.mark.parametrize("name", THREATS)
def test_a_crash_changes_nothing_under_attack_privacy_or_delay(name, during):
    train(crashed_run(during, **{"algorithm": "CDMA_NC"} | THREATS[name]))
    assert_same_run("run", "unbroken")
    if Path("unbroken/study.csv").exists():
        logs = [np.loadtxt(f"{out}/study.csv", delimiter=",", skiprows=1)[:, :-3] for out in ("run", "unbroken")]
        np.testing.assert_array_equal(*logs)
        assert logs[0][:, 0].tolist() == list(range(1, 11))


def test_rounds_that_a_crash_undid_get_the_same_secret_noise_again(during):
    config = Config(**SMALL | {"rounds": 10}, checkpoint_every=6, dp="example", epsilon=5, out="run")
    for round in (5, 9):  # Before the first checkpoint, and after it.
        during(round, crash)
        with pytest.raises(MemoryError):
            train(config)
        if round == 5:
            seen = metrics("run/private")
    assert Path("run/private/checkpoint").stat().st_mode & 0o777 == 0o700
    seen += metrics("run/private")[len(seen) :]
    during(7, send(signal.SIGINT))  # An orderly stop, short of where the run has been.
    with pytest.raises(KeyboardInterrupt):
        train(config)
    final = train(config).metrics
    assert [row["test_loss"] for row in seen] == [row["test_loss"] for row in final[:5]]
    assert train(config.replace(overwrite=True)).metrics[-1]["test_loss"] != final[-1]["test_loss"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_sets_the_exit_status_and_says_how_to_go_on(number, during, capsys):
    during(2, send(number))
    assert main(["--rounds", "3", "--seed", "5", "--model", f"{NETWORKS}:normalised"]) == 128 + number
    stopped, _, command = capsys.readouterr().err.partition(" To go on: fedminimax ")
    assert stopped == f"Stopped by {number.name} after round 2."
    assert main(command.split()) == 0
    assert main(["--rounds", "3", "--seed", "5", "--model", f"{NETWORKS}:normalised", "--out", "unbroken"]) == 0
    assert_same_run(command.split()[1], "unbroken")


def test_a_second_ctrl_c_does_not_wait(during, monkeypatch):
    monkeypatch.setattr("fedminimax.distributed.signals.SECONDS_BETWEEN_PRESSES", 0)
    during(2, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train(Config(**SMALL, out="run"))
    assert {"state": "interrupted", "round": 1, "checkpoint_round": None}.items() <= status("run").items()


def test_more_rounds_extend_a_finished_run_and_the_same_ones_change_nothing():
    train(Config(**SMALL, seed=3, out="unbroken"))
    train(Config(**SMALL | {"rounds": 3}, seed=3, out="run"))
    train(Config(rounds=8, out="run"))
    assert_same_run("run", "unbroken")
    before = metrics("run")
    assert train(Config(out="run")).metrics == before == metrics("run")
    assert_same_run("run", "unbroken")


def test_each_round_is_logged_once(during):
    train(crashed_run(during))
    assert_same_run("run", "unbroken")
    expected = [(row["round"], pytest.approx(row["auc"])) for row in metrics("unbroken")]
    shown = EventAccumulator("run").Reload().Scalars("test/auc")
    assert [(event.step, event.value) for event in shown] == expected
    events = [
        event for path in sorted(Path("run").glob("events.*")) for event in LegacyEventFileLoader(str(path)).Load()
    ]
    assert [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "test/auc"] == expected


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("file", ["round-000006.json", "server-000006.*", "clients-0000000006-*", "metrics-b.*"])
@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 40)], ids=["bit", "cut"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(file, damage, during, capsys):
    config = crashed_run(during)
    damage(next(Path("run/checkpoint").glob(file)))
    train(config)
    assert "round-000006.json is damaged. Going back to round 3." in capsys.readouterr().err
    assert_same_run("run", "unbroken")


def test_with_no_whole_checkpoint_nothing_is_touched(during):
    config = crashed_run(during)
    for path in Path("run/checkpoint").glob("server-*"):
        path.unlink()
    before = metrics("run")
    with pytest.raises(InputError, match=r"every checkpoint .* is damaged"):
        train(config)
    assert metrics("run") == before


def test_a_checkpoint_from_a_later_release_is_refused(during):
    config, path = crashed_run(during), Path("run/checkpoint/round-000006.json")
    content = json.loads(path.read_text()) | {"format": 99}
    del content["crc32"]
    path.write_text(json.dumps(content | {"crc32": zlib.crc32(json.dumps(content).encode())}))
    with pytest.raises(InputError, match=r"has format 99.*Upgrade"):
        train(config)


def test_two_checkpoints_are_kept_and_saved_by_time_too():
    train(Config(**SMALL, checkpoint_time=1e-6, out="run"))
    names = sorted(path.name for path in Path("run/checkpoint").glob("[rs]*"))
    assert names == ["round-000007.json", "round-000008.json", "server-000007.safetensors", "server-000008.safetensors"]


@pytest.fixture
def small_disk():
    Path("disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", "disk"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield Path("disk")
    subprocess.run(["umount", "--lazy", "disk"], check=True)


@pytest.mark.parametrize("left", [0, 100_000, 440_000])
def test_a_full_disk_is_named_and_costs_no_checkpoint(left, small_disk, during):
    config, ballast = Config(**SMALL, checkpoint_every=3), small_disk / "ballast"
    train(config.replace(out="unbroken"))
    during(4, lambda: ballast.write_bytes(bytes(shutil.disk_usage(small_disk).free - left)))
    with pytest.raises(InputError, match=r"cannot write to .*run.*No space left on device. Free some space"):
        train(config.replace(out="disk/run"))
    ballast.unlink()
    train(config.replace(out="disk/run"))
    assert not status("disk/run")["warnings"]
    assert_same_run("disk/run", "unbroken")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithm": "SCAFFOLD"}, "--algorithm CODASCA, not SCAFFOLD"),
        ({"primal_lr": 0.5, "seed": 1}, "--primal-lr auto, not 0.5; --seed 0, not 1"),
        ({"model_args": "hidden=5"}, "--model-args hidden=64, not hidden=5"),
        ({"recipe": "cdma-code"}, "--recipe tuned, not cdma-code"),
    ],
)
def test_changed_settings_are_refused_by_name(change, message):
    train(Config(**SMALL | {"rounds": 1}, out="run"))
    with pytest.raises(InputError, match=message):
        train(Config(**change, out="run"))
    assert status("run")["state"] == "finished"


def test_another_spelling_is_no_change():
    grades = [("Yes", "No", "1")[row % 3] for row in range(60)]
    table = write(customers() | {"churn": grades})
    first = Config(**SMALL, dataset=table, label="churn", positive="yes,1", drop_columns="age,city", clients=3)
    train(first.replace(out="unbroken"))
    train(first.replace(rounds=2, out="run"))
    for positive in ("yes", "no,1"):
        with pytest.raises(InputError, match=f"--positive yes,1, not {positive}"):
            train(first.replace(positive=positive, out="run"))
    train(first.replace(label="Churn", positive="1.0,YES", drop_columns="City,age", out="run"))
    assert_same_run("run", "unbroken")
    assert not respelt("positive", ["a"], ("A",))


def test_an_edited_config_file_is_noticed():
    train(Config(**SMALL, out="run"))
    Path("run/config.toml").write_text(Path("run/config.toml").read_text().replace("batch_size = 10", "batch_size = 5"))
    with pytest.raises(InputError, match="--batch-size 10, not 5"):
        train(Config(out="run"))


def test_data_may_move_but_not_change():
    train(Config(**SMALL, dataset=write_clients(), out="run"))
    Path("elsewhere").mkdir()
    moved = Path("clients.npz").rename("elsewhere/clients.npz")
    assert train(Config(dataset=moved, rounds=9, client_memory=0, out="run")).metrics[-1]["round"] == 9
    arrays = dict(np.load(moved))
    arrays["x"][3, 1] += 1e-3
    np.savez(moved, **arrays)
    with pytest.raises(InputError, match="the data has changed"):
        train(Config(rounds=10, out="run"))


def test_a_changed_model_is_noticed():
    source = "from torch import nn\nnet = lambda shape, outputs: nn.Sequential(nn.Flatten(), nn.Linear(64, {}))"
    Path("net.py").write_text(source.format(2))
    train(Config(**SMALL, model="net.py:net", out="run"))
    Path("net.py").write_text(source.format(10))
    with pytest.raises(InputError, match="the model's parameters or the algorithm's state have changed"):
        train(Config(out="run"))


def test_a_second_launch_cannot_write(during, monkeypatch):
    monkeypatch.setattr(run_folder, "SECONDS_TO_WAIT_FOR_LOCK", 0.1)

    def launch_again():
        for overwrite in (False, True):
            with pytest.raises(InputError, match="another run is writing"):
                train(Config(**SMALL, overwrite=overwrite, out="run"))

    train(Config(**SMALL, out="unbroken"))
    during(5, launch_again)
    train(Config(**SMALL, out="run"))
    assert_same_run("run", "unbroken")


def test_the_time_limit_leaves_a_model_and_a_run_that_goes_on(capsys):
    assert main(["--rounds", "4", "--time-limit", "0.001s", "--out", "run"]) == 0
    assert {"state": "interrupted", "reason": "--time-limit", "round": 1}.items() <= status("run").items()
    assert Path("run/model.safetensors").exists()
    assert main(["--time-limit", "0", "--out", "run"]) == main(["--rounds", "4", "--out", "unbroken"]) == 0
    assert_same_run("run", "unbroken")


def test_without_checkpoints_a_finished_run_is_not_replaced():
    train(Config(**SMALL, checkpoints=False, client_memory=0, out="run"))
    assert not list(Path("run").glob("checkpoint/*"))
    with pytest.raises(InputError, match="no checkpoint to go on from"):
        train(Config(rounds=20, out="run"))


@pytest.mark.parametrize("flags", [{}, {"out": "run", "overwrite": True}], ids=["no out", "overwrite"])
def test_a_requeued_job_finds_each_of_its_runs(flags, during, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    config = Config(**SMALL, **flags)
    during(3, send(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(config)
    train(Config(rounds=1, seed=9))
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    folder = train(config).folder
    assert "Resuming from round 3." in capsys.readouterr().out
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert (train(config).folder == folder) == bool(flags)
    assert "Resuming" not in capsys.readouterr().out


def test_a_model_trained_without_checkpoints_is_not_replaced_by_an_earlier_one():
    train(Config(rounds=1, out="run"))
    train(Config(rounds=3, checkpoints=False, out="run"))
    with pytest.raises(InputError, match="has reached round 3"):
        train(Config(rounds=2, out="run"))


def test_a_damaged_status_strands_nothing():
    train(Config(**SMALL, out="unbroken"))
    train(Config(**SMALL | {"rounds": 3}, out="run"))
    Path("run/status.json").write_text("")
    train(Config(rounds=8, out="run"))
    assert_same_run("run", "unbroken")


def test_an_unfinished_extension_says_that_the_model_is_the_old_one(during, capsys):
    train(Config(dataset=write_clients(), rounds=1, out="run"))
    during(3, send(signal.SIGINT))
    assert main(["--rounds", "9", "--out", "run"]) == 130
    assert not Path("run/report.json").exists()
    assert main(["predict", "run", "clients.npz", "--out", "scores.csv"]) == 0
    assert "is from round 1, and the run has gone on to 3" in capsys.readouterr().err


def test_a_tables_change_of_units_is_noticed():
    def write(unit):
        Path("t.csv").write_text("\n".join(["dose,sick", *(f"{unit * (row % 7)},{row % 2}" for row in range(60))]))

    write(1)
    train(Config(dataset="t.csv", rounds=1, out="run"))
    write(2)
    with pytest.raises(InputError, match="the data has changed"):
        train(Config(rounds=2, out="run"))
