"""No command destroys a file that it did not write."""

import shutil
import signal
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.data.sources.mnist import FILES
from fedminimax.experiments.reports import pictures
from fedminimax.experiments.sweeps import running, workers
from fedminimax.inference import evaluating
from fedminimax.runs.logging import charts
from fedminimax.runs.storage import lock
from fedminimax.runs.storage.lock import FolderLock
from fedminimax.training.trainer import Trainer
from tests.inference.runs import write_customers
from tests.support import CHECKOUT, status

MINE = b"name,score\nmy own work,1\n"
QUICK = "--rounds 1 --local-steps 1 --clients 2 --device cpu"
TABLE = f"{QUICK} --dataset rows.csv"
GAN = f"{QUICK} --task gan --model small-gan --width 4 --score-samples 20"
STORED_SITES = CHECKOUT / "tests/sites/format-1"


def run(words):
    return main(words.split())


def files_in(folder):
    return sorted(path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())


def plant(folder, *names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(MINE)


def are_whole(folder, *names):
    return all(Path(folder, name).read_bytes() == MINE for name in names)


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("shelf")


@pytest.fixture(autouse=True)
def inputs(own_folder_and_no_network, shelf, monkeypatch):
    """Two runs, a sweep's file and a federation. Pictures are blank, and nothing listens or connects."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(shelf / "cache"))
    monkeypatch.setattr(pictures, "curves_picture", lambda *_: Figure((1, 1)))
    monkeypatch.setattr(evaluating, "calibration_picture", lambda _: charts.as_png(Figure((1, 1))))
    monkeypatch.setattr("fedminimax.sites.coordinator.listening.listening", lambda *_: pytest.fail("it listens"))
    monkeypatch.setattr("fedminimax.sites.site.joining.Connection", lambda *_: pytest.fail("it connects"))

    def in_this_process(runs, environments):
        return (workers.Ended(Path(run.settings["out"]), *workers._train(run)) for run in runs)

    monkeypatch.setattr(running, "train_all", in_this_process)
    if not (shelf / "inputs").exists():
        write_customers(shelf / "trained-on.csv", 200, seed=0)
        assert run(f"{QUICK} --dataset {shelf}/trained-on.csv --out {shelf}/inputs/run") == 0
        assert run(f"{GAN} --out {shelf}/inputs/gan") == run(f"invite east --federation {shelf}/inputs/federation") == 0
    shutil.copytree(shelf / "inputs", ".", dirs_exist_ok=True)
    write_customers("rows.csv", 200, seed=1)
    Path("grid.toml").write_text("task = 'saddle'\nrounds = 1\n")


COMMANDS = {
    "train": f"{TABLE} --algorithm SCAFFOLD --study true --overwrite --out OUT",
    "train a GAN": f"{GAN} --overwrite --out OUT",
    "train in parts": f"{TABLE} --clients 1 --folds 2 --baselines true --checkpoints false --overwrite --out OUT",
    "report": "report run --out OUT",
    "predict": "predict run rows.csv --out OUT/scores.csv",
    "export": "export run --out OUT/model.onnx",
    "evaluate": "evaluate run rows.csv --resamples 100 --out OUT",
    "sample a grid": "sample gan --count 2 --out OUT/samples.png",
    "sample an archive": "sample gan --count 2 --out OUT/samples.npz",
    "sample a folder": "sample gan --count 2 --out OUT",
    "partition": "partition --dataset rows.csv --clients 2 --out OUT",
    "sweep": "sweep grid.toml --out OUT",
    "invite": "invite north --federation OUT",
    "serve": "serve --overwrite --out OUT",
    "join": "join federation/east.invitation --dataset rows.csv --out OUT",
    "download": "download fashion-mnist --data-dir OUT",
}
# These need a network to write anything, so their names come from a stored study and from the published files.
NAMES = {
    "serve": [name for name in files_in(STORED_SITES / "run") if name.name != "partition.png"],
    "join": [*files_in(STORED_SITES / "runs/east"), Path("privacy.json"), Path("alone/model.safetensors")],
    "download": [Path(f"FashionMNIST/raw/{FILES[0]}.gz")],
}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_users_files_under_the_names_that_a_command_writes_are_refused_and_kept(command, capsys):
    words = COMMANDS[command].replace("OUT", "out")
    if not (names := NAMES.get(command)):
        assert run(words) == 0
        assert run(words + " --revoke north" * (command == "invite")) == 0
        names = files_in("out")
        shutil.rmtree("out")
    # All at once, and then each alone. Parts are runs, so their tables will do.
    alone = [name for name in names if command != "train in parts" or name.suffix == ".csv"]
    for planted in (names, *([name] for name in alone)):
        plant("out", *planted)
        capsys.readouterr()
        assert run(words) == 2, planted
        assert are_whole("out", *planted)
        error = capsys.readouterr().err
        assert any(name.name in error for name in planted), error
        if command not in ("sweep", "download"):  # These leave a list of runs, and a lock.
            assert files_in("out") == sorted(planted)
        shutil.rmtree("out")


def test_overwrite_and_resume_pass_over_a_users_files_with_names_like_a_runs():
    mine = [
        "samples-000010-for-paper.png",
        "events.out.tfevents.1.backup.fedminimax",
        "checkpoint/server-000001-good.safetensors",
        "checkpoint/round-000001 copy.json",
        "model.safetensors.partial",
    ]
    mine += ["checkpoint/clients-1-notes.safetensors", "events.out.tfevents.1.mine"]
    plant("run", *mine)
    assert run("--rounds 3 --checkpoint-every 1 --out run") == run(f"{TABLE} --overwrite --out run") == 0
    assert are_whole("run", *mine)
    assert not status("run")["warnings"]


@pytest.mark.parametrize("name", ["samples-000010.png", "classes.png", "study.csv", "folds.csv", "pooled/metrics.csv"])
def test_a_name_that_other_runs_use_stops_a_new_run_and_not_one_that_goes_on(name, capsys):
    plant("run", name)
    assert run("--rounds 2 --out run") == 0
    assert run(f"{TABLE} --overwrite --out run") == 2
    assert f"{name} would be replaced" in capsys.readouterr().err
    assert are_whole("run", name)
    Path("run", name).rename("moved")
    assert run(f"{TABLE} --overwrite --out run") == 0


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.toml", "metrics.csv", "partition.png", "checkpoint/round-000009.json"]
)
def test_a_file_that_a_user_has_put_in_the_place_of_a_runs_stops_it_before_anything_is_cleared(name, capsys):
    plant("run", name)
    before = files_in("run")
    assert run(f"{TABLE} --overwrite --out run") == 2
    assert f"{name} would be replaced" in capsys.readouterr().err
    assert are_whole("run", name)
    assert files_in("run") == before


def test_overwrite_clears_a_runs_parts_and_no_run_of_the_users(capsys):
    assert run(f"{TABLE} --folds 2 --out out") == 0
    plant("out", "fold-1/notes.txt", "model-of-fold-1.safetensors")
    assert run("--task saddle --rounds 1 --overwrite --out out") == 0
    assert [name for name in files_in("out") if "fold" in str(name)] == [
        Path("fold-1/notes.txt"),
        Path("model-of-fold-1.safetensors"),
    ]
    shutil.copytree("run", "out/pooled")
    assert run(f"{TABLE} --baselines true --overwrite --out out") == 2
    assert "pooled is a run of its own" in capsys.readouterr().err
    shutil.copytree("out/pooled", "run/pooled")
    assert run("--baselines true --out run") == 2
    assert "pooled is a run of its own" in capsys.readouterr().err


@pytest.mark.charts
@pytest.mark.parametrize("command", ["train a GAN", "report", "sweep"])
def test_a_folder_without_its_manifest_is_still_known(command):
    words = COMMANDS[command].replace("OUT", "out")
    assert run(words) == 0
    for manifest in list(Path("out").rglob(".fedminimax-*")):
        manifest.unlink()
    assert run(words + " --rounds 2" * (command == "sweep")) == 0


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_reused_report_folder_keeps_no_stale_picture(has_manifest):
    assert run("report run gan --out paper") == run("report run --out alone") == 0
    if not has_manifest:
        Path("paper/.fedminimax-report").unlink()
    shutil.copy("paper/overview.png", "paper/final-rounds.png")
    assert run("report run --out paper") == 0
    assert files_in("paper") == sorted([*files_in("alone"), Path("final-rounds.png")])
    with Path("paper/tables.tex").open("a") as tables:
        tables.write("% My remark.\n")
    assert run("report run --out paper") == 2


def test_predictions_are_known_by_their_columns(shelf):
    write_customers("other.csv", 20, seed=2)
    Path("other.csv").write_text("".join(f"id,{line}" for line in Path("other.csv").read_text().splitlines(True)))
    assert run(f"{TABLE} --validation-share 0 --out bare") == 0
    for words in ("bare rows.csv", "bare rows.csv", "run rows.csv", "run other.csv", "bare rows.csv"):
        assert run(f"predict {words}") == 0
    before = (shelf / "trained-on.csv").read_bytes()
    assert run(f"predict run rows.csv --out {shelf}/trained-on.csv") == 2
    assert (shelf / "trained-on.csv").read_bytes() == before


def test_fewer_samples_leave_none_of_the_earlier_ones():
    assert run("sample gan --count 3 --out images") == run("sample gan --count 1 --out images") == 0
    assert files_in("images") == [Path("000000.png")]
    assert run("sample gan --out gan/samples-000001.png") == 2


def test_revoking_removes_only_the_federations_own_invitation():
    plant("federation", "east.invitation")
    assert run("invite --revoke east") == 0
    assert are_whole("federation", "east.invitation")


@pytest.mark.parametrize(
    "words",
    [
        "--dataset sites --out sites",
        "--dataset sites --out link/runs/first",
        "--dataset . --dry-run",
        "--dataset rows.csv --test-data sites --out sites/run",
        "partition --dataset sites --out sites",
        "predict run sites --out sites/scores.csv",
        "evaluate run sites --out sites",
        "sweep grid.toml --out sites/sweep",
    ],
)
def test_an_output_inside_its_input_is_refused(words, capsys):
    Path("sites").mkdir()
    Path("link").symlink_to("sites")
    Path("grid.toml").write_text("dataset = 'sites'\nrounds = 1\n")
    names = [write_customers(Path("sites", f"{seed}.csv"), 60, seed) for seed in range(2)]
    assert run(words) == 2
    assert "the input" in capsys.readouterr().err
    assert sorted(Path("sites").iterdir()) == names


def test_a_stopped_run_without_checkpoints_keeps_its_best_model(monkeypatch):
    config, play_round = Config(dataset="rows.csv", rounds=4, eval_every=1, checkpoints=False), Trainer.play_round

    def stop_in_round_3(trainer):
        if trainer.server.round == 2:
            signal.raise_signal(signal.SIGINT)
        play_round(trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Trainer, "play_round", stop_in_round_3)
        train(config.replace(out="out"))
    best = Path("out/best.safetensors").read_bytes()
    for again in (config, Config(checkpoints=True)):
        with pytest.raises(InputError, match="no checkpoint to go on from"):
            train(again.replace(out="out"))
    assert Path("out/best.safetensors").read_bytes() == best
    assert train(config.replace(out="out", overwrite=True)).metrics[-1]["round"] == 4


def test_a_second_launch_is_refused_where_there_is_no_flock(monkeypatch):
    def unsupported(*_):
        raise OSError

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr(lock, "SECONDS_OF_SILENCE", 0.5)
    Path("out").mkdir()
    first = FolderLock(Path("out"), 0)
    with pytest.raises(InputError, match="another run is writing"):
        FolderLock(Path("out"), 0)
    marker = Path("out", lock.LEASE).read_bytes()
    first.close()
    assert [path.name for path in Path("out").iterdir()] == [lock.LOCK]
    Path("out", lock.LEASE).write_bytes(marker)  # As a holder that was killed leaves it.
    FolderLock(Path("out"), 0).close()


def test_folds_do_not_start_from_a_model_that_has_seen_their_test_rows(shelf, capsys):
    Path("sites").mkdir()
    shutil.copy(shelf / "trained-on.csv", "sites/east.csv")
    shutil.copy("rows.csv", "sites/west.csv")
    for data in (f"{shelf}/trained-on.csv --folds 2", "sites --folds clients"):
        assert run(f"--rounds 1 --init run --dataset {data}") == 2
        assert "has seen rows that --folds tests on" in capsys.readouterr().err
    assert run(f"{TABLE} --folds 2 --fold 1 --out first") == run(f"{TABLE} --folds 2 --fold 1 --init first") == 0
    assert run(f"{TABLE} --folds 2 --fold 2 --init first") == 2
