"""From a sweep file to its trials, with no training."""

import re
import shutil
from pathlib import Path

import pytest

from fedminimax import InputError
from fedminimax.cli import main
from fedminimax.experiments.sweeps import grids
from fedminimax.experiments.sweeps.plan import Plan
from tests.support import CHECKOUT


def plan(text, encoding="utf-8", **overrides):
    Path("sweep.toml").write_text(text, encoding=encoding)
    return Plan(grids.read(Path("sweep.toml"), overrides)[0], Path("out").absolute())


def test_every_combination_runs_on_every_seed():
    made = plan("""
        rounds = 7
        seeds = [3, 4]
        [compare]
        Algorithm = ["codasca", "cdma-one"]
        similarity = [0, 0.5]
        [tune]
        primal-lr = [0.1, 0.2, 0.3]
        model_args.hidden = [8, [8, 4]]
    """)
    assert len(made.trials) == len(made.settings) == 2 * 2 * 2 * 3 * 2
    assert made.settings[made.trials[-1].folder] == {
        **{"algorithm": "CDMA_ONE", "similarity": 0.5, "primal_lr": 0.3, "model_args": {"hidden": [8, 4]}},
        **{"rounds": 7, "seed": 4, "validation_share": 0.1, "charts": False},
    }


def test_an_edited_folder_or_import_makes_new_runs_and_a_comment_does_not():
    def folders():
        made = plan('dataset = "sites"\nmodel = "net.py:build"')
        Path("out", made.trials[0].folder).mkdir(parents=True, exist_ok=True)
        return len(list(Path("out").iterdir()))

    Path("sites").mkdir()
    edits = [
        ("sites/a.csv", "x,y\n1,0\n"),
        ("swept_layers.py", "build = print"),
        ("net.py", "from swept_layers import build"),
    ]
    for name, text in edits:
        Path(name).write_text(text)
    for count, (name, text) in enumerate(edits, 1):
        assert folders() == count
        Path(name).write_text(text + ("  # Mine." if name == "net.py" else "\n2,1"))
    assert folders() == 3


def test_a_line_is_not_repeated_for_settings_that_it_does_not_use():
    made = plan(f"""
        step_exp = 0.2
        compare.algorithm = ["FedAvg", "FedProx", "{CHECKOUT}/examples/algorithm.py:ServerMomentum"]
        tune.prox = [0.1, 0.2]
        tune.algorithm_args.beta = [0.1, 0.5, 0.9]
    """)
    assert [list(trial.tuned.values()) for trial in made.trials] == [[], [0.1], [0.2], [0.1], [0.5], [0.9]]
    assert made.warnings == ["step_exp is ignored: no run of the sweep uses it."]
    assert {settings["validation_share"] for settings in made.settings.values()} == {0.1}


def test_groups_override_the_file_and_flags_override_both():
    text = """
        batch_size = 5
        tune.primal_lr = [0.1, 0.2]
        [[group]]
        primal_lr = 0.7
        seeds = [1, 2]
        [[group]]
        compare.batch_size = [6]
        rounds = 50
    """
    runs = [(s["primal_lr"], s["batch_size"], s["seed"], s["rounds"]) for s in plan(text, rounds="9").settings.values()]
    assert runs == [(0.7, 5, 1, 9), (0.7, 5, 2, 9), (0.1, 6, 0, 9), (0.2, 6, 0, 9)]


def test_a_run_keeps_its_folder_until_what_it_computes_changes():
    def folder(text):
        Path("out", name := plan(text).trials[-1].folder).mkdir(parents=True, exist_ok=True)
        return name

    shutil.copy(CHECKOUT / "examples/algorithm.py", "mine.py")
    mine = "algorithm = 'mine.py:ServerMomentum'\n"
    first = folder(mine + "compare.primal_lr = [0.1, 0.3]")
    assert folder(mine + "primal_lr = 0.3\nrounds = 999\ndevice = 'cpu'") == first
    assert folder(mine + "primal_lr = 0.3\nbatch_size = 11") != first
    Path("mine.py").write_text(Path("mine.py").read_text().replace("= 0.5", "= 0.6"))
    assert folder(mine + "primal_lr = 0.3") != first


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_are_read(encoding):
    assert [trial.seed for trial in plan("seeds = [1, 2]\r\n", encoding).trials] == [1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("primal_lr = [0.1, 0.2]", "put the list under [compare] or [tune]"),
        ("[grid]\nprox = [1]", "Lists go under [compare] or [tune]"),
        ("[tune]\nprimal_lr = 0.1", "must be a list"),
        ("[tune]\nprimal_rl = [0.1]", "Did you mean primal_lr?"),
        ("[tune]\nprimal_lr = []", "empty list"),
        ("[tune]\nprimal_lr = [1, 1.0]", "lists a value twice"),
        ("[tune]\nprimal_lr = [0.1, -1]", "primal_lr: expected auto or a number above 0"),
        ("[tune]\nseed = [0, 1]", "Put seeds = [0, 1, 2] above"),
        ("[tune]\ndataset = ['digits', 'mnist']", "Move it to [compare]"),
        ("[tune]\npositive = ['1', '8']", "changes what is measured"),
        ("seed = [1, 2]", "Write seeds = [0, 1, 2]"),
        ("seeds = 3", "or seed = 3 for one"),
        ("[tune]\nbeta = [0.1, 0.9]", "your own algorithm is algorithm_args.beta"),
        ("algorithm = 'DRFA'\nfair_groups = 'classes'", "only --task fair with --fair-groups clients"),
        ("[tune]\nalgorithm_args.bta = [1, 2]", "no algorithm of the sweep takes algorithm_args.bta"),
        ("prox = 1\n[tune]\nprox = [1, 2]", "prox is given twice"),
        ("validation_share = 0\n[tune]\nprimal_lr = [1, 2]", "picks on validation rows"),
        (
            "clients = 4\n[compare]\nclients_per_round = [2, 8]",
            "for clients_per_round=8: --clients-per-round 8 is more",
        ),
        ("[compare]\nalgorithm = ['CODASKA']", "Did you mean CODASCA?"),
        ("[group]\nprox = 1", "double brackets"),
        ("# nothing yet", "is empty"),
        ("folds = 3", "Add its folds to [compare]"),
        ("overwrite = true", "takes no overwrite"),
        ("format = 2", "Upgrade fedminimax"),
        (f"seeds = {list(range(999))}\n[tune]\nprox = {list(range(999))}", "more than 20,000 runs"),
    ],
)
def test_a_wrong_file_is_refused_with_the_fix(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan(text)


def test_a_dry_run_lists_the_chosen_runs_and_writes_nothing(capsys):
    Path("s.toml").write_text("seeds = [0, 1]\ncompare.algorithm = ['FedAvg', 'AFL', 'SAGDA']")
    assert main(["sweep", "s.toml", "--dry-run", "--only", "algorithm=afl,sagda", "seed=1"]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == ["AFL, seed 1", "SAGDA, seed 1"]
    assert not Path("runs").exists()
    assert main(["sweep", "s.toml", "--only", "seed=2"]) == 2
    assert "seed may be: 0, 1" in capsys.readouterr().err


def test_someone_elses_sweep_json_is_left_alone(capsys):
    Path("s.toml").write_text("rounds = 1")
    Path("sweep.json").write_text("[1]")
    assert main(["sweep", "s.toml", "--out", "."]) == 2
    assert Path("sweep.json").read_text() == "[1]"


def test_a_run_is_named_with_whatever_tells_its_panel_from_the_others():
    made = plan('[[group]]\ntask = "auc"\n[[group]]\ntask = "robust"')
    assert [made.label(trial) for trial in made.trials] == ["CDMA_ONE, auc, seed 0", "CDMA_ONE, robust, seed 0"]


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("[be]*/**/*.toml")), ids=lambda path: path.name)
def test_the_projects_own_sweeps_are_sound(path, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    made = Plan(grids.read(path, {})[0], Path("unused").absolute())
    assert len(made.trials) > 1
    assert made.warnings == []
