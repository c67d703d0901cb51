"""What a run writes and reads grows in step with its rounds, and recovery stays exact."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from fedminimax import Config, train
from fedminimax.runs.storage.checkpoint_files import Manifest
from fedminimax.training.trainer import Trainer
from tests.support import assert_same_run, metrics, status

TINY = Config(task="saddle", algorithm="Local_SGDA", local_steps=1, eval_every=1, checkpoint_every=1, study=True)


class Killed(BaseException):
    pass


def before_rounds(monkeypatch, act):
    play_round = Trainer.play_round

    def after_act(trainer):
        act(trainer.server.round + 1)
        play_round(trainer)

    monkeypatch.setattr(Trainer, "play_round", after_act)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of a process's bytes")
@pytest.mark.parametrize("counter", ["wchar", "rchar"])
def test_late_rounds_move_no_more_bytes_than_early_ones(counter, monkeypatch):
    so_far = {}

    def note(round):
        so_far[round] = int(re.search(rf"{counter}: (\d+)", Path("/proc/self/io").read_text())[1])

    before_rounds(monkeypatch, note)
    train(TINY.replace(rounds=60, out="run"))
    assert so_far[60] - so_far[50] < 1.05 * (so_far[20] - so_far[10])


def test_no_round_lists_the_run_folder_which_may_hold_a_picture_for_each(monkeypatch):
    listed, so_far, glob = [], {}, Path.glob
    monkeypatch.setattr(Path, "glob", lambda folder, pattern: listed.append(folder.name) or glob(folder, pattern))
    before_rounds(monkeypatch, lambda round: so_far.update({round: listed.count("run")}))
    train(TINY.replace(rounds=4, out="run"))
    assert so_far[4] == so_far[2]


@pytest.mark.parametrize("round", [2, 5])
def test_a_kill_between_the_metrics_and_the_manifest_loses_nothing(round, monkeypatch):
    config, write = TINY.replace(rounds=7), Manifest.write
    train(config.replace(out="unbroken"))

    def killed(manifest, folder):
        if manifest.round == round:
            with (folder / manifest.metrics.name).open("ab") as file:
                file.write(b'{"round": 9')
            shutil.copytree("run", "killed")  # As it is before any clean-up.
            raise Killed
        write(manifest, folder)

    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(Manifest, "write", killed)
        train(config.replace(out="run"))
    for rounds in (6, 7, 7):
        train(config.replace(rounds=rounds, out="killed"))
        assert not status("killed")["warnings"]
    assert_same_run("killed", "unbroken")


@pytest.mark.parametrize("name", ["metrics-a.jsonl", "metrics-b.jsonl"])
def test_either_file_of_metrics_can_be_lost(name):
    train(TINY.replace(rounds=6, out="unbroken"))
    train(TINY.replace(rounds=4, out="run"))
    Path("run/checkpoint", name).unlink()
    train(TINY.replace(rounds=6, out="run"))
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(
    "meddle", [Path.unlink, lambda path: path.write_text("round,note\n1,mine\n")], ids=["removed", "edited"]
)
def test_meddling_with_the_metrics_during_a_run_or_after_it_changes_nothing(meddle, monkeypatch):
    train(TINY.replace(rounds=7, out="unbroken"))
    files = ["metrics.csv", "checkpoint/metrics-a.jsonl", "checkpoint/metrics-b.jsonl"]
    before_rounds(monkeypatch, lambda round: round == 4 and [meddle(Path("run", name)) for name in files])
    assert train(TINY.replace(rounds=5, out="run")).metrics == metrics("run")
    meddle(Path("run/metrics.csv"))
    train(TINY.replace(rounds=7, out="run"))
    assert not status("run")["warnings"]
    assert_same_run("run", "unbroken")
