"""A run's manifest lists all that the run has written, at every moment and in the folders of earlier releases."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.runs.storage.ownership import check_contents, clear, manifest_in
from tests.support import CHECKOUT, metrics, status, weights, write_clients

TESTS = CHECKOUT / "tests"
# These samples never change. The first has manifests of format 1 and baselines, and the second format 2 and folds.
STORED = [
    "runs/manifest-1",
    "runs/manifest-2",
    "runs/format-1/run",
    "runs/format-1/private-run",
    "runs/format-2/run",
    "runs/format-2/private-run",
    "runs/personal-1",
    "runs/rows-2/first",
    "sites/format-1/run",
    "sites/format-1/runs/east",
    "sites/format-2/run",
    "sites/format-2/runs/east",
]
# What clearing leaves for the next run, and a site's account of its masks.
LEFT = {".fedminimax-train", ".lock", "status.json", "masks.jsonl", ".fedminimax-sites.json"}
TINY = {"model": "linear", "rounds": 1, "local_steps": 1, "clients": 2, "partition": "iid", "charts": False}


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def left_by_overwriting(folder):
    check_contents(Path(folder), overwrite=True)
    clear(manifest_in(Path(folder)), overwrite=True, seconds_to_wait=0)
    return contents(folder).keys() - LEFT


@pytest.mark.parametrize("has_hidden_files", [True, False])
@pytest.mark.parametrize("sample", STORED)
def test_a_stored_folder_is_cleared_of_all_its_files_and_none_of_the_users(sample, has_hidden_files):
    shutil.copytree(TESTS / sample, "run", ignore=None if has_hidden_files else shutil.ignore_patterns(".*"))
    folders = [Path("run"), *filter(Path.is_dir, Path("run").rglob("*"))]
    for folder in folders:
        (folder / "notes.txt").write_text("mine")
    before = contents("run")
    check_contents(Path("run"), overwrite=False)
    assert contents("run") == before
    assert left_by_overwriting("run") == {name for name in before if name.endswith("notes.txt")}


@pytest.mark.parametrize("name", ["classes.png", "partition.png", "samples-000002.png", "study.csv", "metrics.csv"])
def test_the_migration_takes_no_file_by_its_name_alone(name):
    shutil.copytree(TESTS / "runs/format-1/run", "run")
    Path("run", name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} would be replaced"):
        left_by_overwriting("run")


def test_the_migration_takes_no_model_that_the_status_does_not_name():
    shutil.copytree(TESTS / "runs/manifest-1", "run", ignore=shutil.ignore_patterns(".*"))
    shutil.copy("run/model.safetensors", "run/best.safetensors")
    assert not manifest_in(Path("run")).owns("best.safetensors")


def test_a_stored_run_goes_on_with_its_baselines():
    shutil.copytree(TESTS / "runs/manifest-1", "run")
    train(Config(out="run", rounds=2))
    assert [metrics(folder)[-1]["round"] for folder in ("run", "run/pooled", "run/alone-0")] == [2, 2, 2]
    assert not left_by_overwriting("run")


@pytest.mark.parametrize("sample", ["format-1/run", "format-2/run"])
def test_commands_that_read_a_run_do_not_migrate_it(sample):
    shutil.copytree(stored := TESTS / "runs" / sample, "run")
    shutil.copy(stored.with_name("synthetic.csv"), ".")
    for words in ("predict run synthetic.csv", "status run", "card run", "--out run --dataset synthetic.csv --dry-run"):
        assert main(words.split()) == 0
    assert contents("run") == contents(stored)


def test_a_private_run_with_a_damaged_status_goes_on():
    train(Config(**TINY, dataset=write_clients(), dp="example", epsilon=8, out="run"))
    before = weights("run")
    Path("run/status.json").write_text("")
    train(Config(out="run"))
    assert status("run")["state"] == "finished"
    assert torch.equal(weights("run"), before)


def copies_at_every_step(config, monkeypatch):
    """Train, and return a copy of the folder from before each sync, rename and removal, as a kill would leave it."""
    copies, seen = [], []

    def after_a_copy(act):
        def step(*arguments, **options):
            if (now := contents("run")) not in seen[-1:]:
                seen.append(now)
                copies.append(shutil.copytree("run", f"killed-{len(copies)}"))
            return act(*arguments, **options)

        return step

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        train(config)
    return copies


@pytest.mark.parametrize("settings", [{"folds": 2}, {"dp": "example", "epsilon": 8}], ids=["folds", "private"])
def test_a_kill_at_any_step_of_overwriting_and_training_leaves_only_listed_files(settings, monkeypatch):
    shutil.copytree(TESTS / "runs/manifest-1", "run")
    Path("run/notes.txt").write_text("mine")
    config = Config(**TINY, **settings, algorithm="SCAFFOLD", dataset=write_clients(), out="run", overwrite=True)
    copies = copies_at_every_step(config, monkeypatch)
    assert len(copies) > 50
    for copy in copies:
        check_contents(Path(copy), overwrite=False)
        assert left_by_overwriting(copy) == {"notes.txt"}, copy
