"""Reports on synthetic run folders, whose figures can be worked out by hand."""

import csv
import json
import math
import re
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from matplotlib.lines import Line2D
from PIL import Image

from fedminimax import Config, train
from fedminimax.cli import main
from fedminimax.config import stored
from fedminimax.experiments.reports import pictures, tables
from fedminimax.experiments.reports.gathering import gather
from fedminimax.experiments.reports.look import Look
from fedminimax.experiments.sweeps.trials import Trial, write_manifest
from tests.support import CHECKOUT, execute


def write_run(folder, test, validation=None, metric="auc", state="finished", warnings=(), **settings):
    """Evaluated every 10 rounds. A round sends 30 bytes up and 70 down."""
    (folder := Path(folder)).mkdir(parents=True)
    rows = [[10 * at, at, 300 * at, 700 * at, 50 * at, 0, value] for at, value in enumerate(test)]
    header = ["round", "seconds", "bytes_up", "bytes_down", "gradients", "train_loss", metric]
    if validation:
        header, rows = [*header, f"val_{metric}"], [[*row, value] for row, value in zip(rows, validation, strict=True)]
    (folder / "metrics.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in (header, *rows)))
    defaults = {"task": "auc", "dataset": "digits", "algorithm": "CODASCA", "validation_share": 0.1 * bool(validation)}
    (folder / "config.toml").write_text(stored.as_toml(defaults | settings))
    status = {"format": 1, "state": state, "warnings": warnings, "versions": {"fedminimax": "0"}}
    (folder / "status.json").write_text(json.dumps(status))


def sweep_of(runs, metric="auc"):
    """Each run is its tuned settings, its last test and validation values, and how it ended."""
    trials, task = [], "gan" if metric == "fid" else "auc"
    for number, (tuned, test, validation, *state) in enumerate(runs):
        write_run(f"s/{number}", [0.5, test], [0.5, validation], metric, *state, task=task)
        trials.append(Trial(str(number), 0, "", task, "digits", "CODASCA", {}, tuned, number, 10, "", None))
    write_manifest(Path("s"), trials)
    return gather([Path("s")])[0]


def test_seeds_make_one_line_with_the_figures_of_their_mean():
    write_run("runs/a", [0.5, 0.95, 0.8, 0.9], [0.5, 0.6, 0.9, 0.7], seed=0)
    write_run("runs/b", [0.5, 0.6, 0.7, 0.7], [0.5, 0.9, 0.6, 0.7], seed=1, device="cpu")
    write_run("runs/c", [0.5, 0.9], [0.5, 0.9], state="diverged", seed=2)
    (panel,) = gather([Path("runs")])
    panel.target = 0.7
    (row,) = tables.standings(panel)
    assert (row.final, row.deviation, row.best) == pytest.approx((0.8, math.sqrt(0.02), 0.7))
    assert (row.label, row.seeds, row.reached, row.rounds_to_target, row.bytes_to_target) == ("CODASCA", 2, 2, 15, 1500)
    assert tables.ResultsTable.of(panel).rows == [
        ["CODASCA", "0.800 ± 0.141", "0.700", "15", "1.5 kB", "2", "1 of 3 diverged"]
    ]

    axes = pictures.curves_picture([panel], "bytes", pictures.styles_of([panel]), Look()).axes[0]
    assert axes.lines[0].get_xydata().ravel() == pytest.approx([0, 0.5, 1000, 0.775, 2000, 0.75, 3000, 0.8])
    assert {y for x, y in axes.collections[0].get_paths()[0].vertices if x == 1000} == {0.6, 0.95}


@pytest.mark.parametrize(("metric", "final"), [("auc", 0.7), ("fid", 0.99)])
def test_validation_picks_in_the_metrics_direction_whatever_the_test_set_says(metric, final):
    panel = sweep_of([({"prox": 1.0}, 0.99, 0.6), ({"prox": 2.0}, 0.7, 0.9), ({"prox": 3.0}, 0.1, 0.8)], metric)
    assert tables.standings(panel)[0].final == final


@pytest.mark.parametrize("ending", [["diverged"], ["finished", ["training has collapsed by round 10"]]])
def test_settings_that_fail_on_one_seed_lose_to_those_that_never_do(ending):
    fast, slow = {"primal_lr": 1.0}, {"primal_lr": 0.1}
    panel = sweep_of([(fast, 0.99, 0.99), (fast, 0.9, 0.9, *ending), (slow, 0.6, 0.6), (slow, 0.6, 0.6)])
    assert tables.standings(panel)[0].chosen == "primal_lr=0.1"


@pytest.mark.parametrize(
    ("key", "values", "best", "warning"),
    [
        ("primal_lr", [0.3, 0.1, 0.2], 0.3, "the best primal_lr, 0.3, is the highest"),
        ("primal_lr", [0.3, 0.1, 0.2], 0.1, "the best primal_lr, 0.1, is the lowest"),
        ("primal_lr", [0.3, 0.1, 0.2], 0.2, ""),
        ("prox", [0.0, 0.1], 0.0, ""),
        ("algorithm_args.beta", [0.0, 0.5], 0.0, ""),
        ("local_steps", [1, 2], 1, ""),
        ("optimiser", ["sgd", "adam"], "sgd", ""),
    ],
)
def test_an_edge_is_warned_of_where_the_grid_could_go_further(key, values, best, warning):
    warnings = list(tables.warnings(sweep_of([({key: value}, 0.6, 0.6 + (value == best) / 9) for value in values])))
    assert [warning in each for each in warnings] == [True] * bool(warning)


def test_a_score_near_one_gets_a_fourth_digit_and_so_does_its_deviation():
    assert [tables.figure(0.98765), tables.figure(0.99768), tables.figure(0.00021, 0.99768)] == [
        "0.988",
        "0.9977",
        "0.0002",
    ]


def test_a_heat_map_has_each_pairs_validation_figure_in_its_place():
    pairs = [{"primal_lr": primal, "dual_lr": dual} for primal in (0.2, 0.1) for dual in (0.01, 0.02, 0.03)]
    panel = sweep_of([(pair, 0, sum(pair.values()), "diverged" if pair == pairs[0] else "finished") for pair in pairs])
    texts = pictures.heat_maps_picture(panel, pictures.heat_maps(panel)).axes[0].texts
    assert {text.get_position(): text.get_text() for text in texts} == {
        **{(0, 0): "0.110", (1, 0): "0.120", (2, 0): "0.130"},
        **{(0, 1): "diverged", (1, 1): "0.220", (2, 1): "0.230"},
    }


@pytest.mark.parametrize(("start", "is_magnified"), [(0.5, True), (0.97, False)])
def test_scores_near_one_are_spread_out_when_a_far_start_would_squeeze_them(start, is_magnified):
    write_run("runs/a", [start, 0.98, 0.995])
    panels = gather([Path("runs")])
    (axes,) = pictures.curves_picture(panels, "rounds", pictures.styles_of(panels), Look()).axes
    low, middle, high = axes.transData.transform([(0, 0.97), (0, 0.98), (0, 0.99)])[:, 1]
    assert (high - middle > 1.2 * (middle - low)) == is_magnified
    assert axes.get_ylim()[0] <= start < 0.995 < axes.get_ylim()[1]


def test_lines_are_named_by_what_tells_them_apart_and_tasks_get_panels_of_their_own():
    for rate in (0.1, 0.2):
        for seed in (0, 1):
            write_run(f"runs/{rate}-{seed}", [0.5, 0.6], primal_lr=rate, seed=seed)
    write_run("runs/20260101-120000-auc-digits-FedAvg", [0.5, 0.6], algorithm="FedAvg")
    write_run("runs/mine", [500, 40], metric="fid", task="gan")
    assert {panel.title: [line.label for line in panel.lines] for panel in gather([Path("runs")])} == {
        "auc on digits": ["CODASCA, primal_lr=0.1", "CODASCA, primal_lr=0.2", "FedAvg"],
        "gan on digits": ["mine (CODASCA)"],
    }


def test_a_seed_that_stopped_early_keeps_its_last_value_to_the_end_of_the_curve():
    write_run("runs/a", [0.5, 0.6], seed=0, patience=1)
    write_run("runs/b", [0.5, 0.7, 0.8, 0.9], seed=1, patience=1)
    panels = gather([Path("runs")])
    (axes,) = pictures.curves_picture(panels, "rounds", pictures.styles_of(panels), Look()).axes
    assert axes.lines[0].get_xydata().ravel() == pytest.approx([0, 0.5, 10, 0.65, 20, 0.7, 30, 0.75])


def test_runs_of_an_edited_algorithm_are_not_seeds_of_the_earlier_one():
    code = (CHECKOUT / "examples/algorithm.py").read_text()
    for seed in range(4):
        Path("mine.py").write_text(code + "# A comment.\n" * seed + "EDITED = True\n" * (seed > 1))
        train(Config(task="saddle", algorithm="mine.py:ServerMomentum", rounds=1, seed=seed, out=f"runs/{seed}"))
    lines = gather([Path("runs")])[0].lines
    assert [[run.folder.name for run in line.runs] for line in lines] == [["0", "1"], ["2", "3"]]
    assert all(line.label.startswith("ServerMomentum, code=") for line in lines)


@pytest.mark.parametrize(("positive", "is_warned"), [(["8"], False), (["0"], True)])
def test_the_tables_warn_of_lines_that_measure_different_things(positive, is_warned):
    write_run("runs/CODASCA", [0.5, 0.6], positive=["8"])
    write_run("runs/FedAvg", [0.5, 0.9], positive=positive, algorithm="FedAvg")
    table = tables.ResultsTable.of(gather([Path("runs")])[0])
    for text in (table.markdown(), table.latex()):
        assert ("differ in positive (0 for FedAvg; 8 for CODASCA)" in text) == is_warned


@pytest.mark.parametrize(("network", "is_warned"), [("random network 1", False), ("Inception-v3 2", True)])
def test_the_tables_warn_of_runs_that_different_networks_scored(network, is_warned):
    for algorithm, name in (("CODASCA", "random network 1"), ("FedAvg", network)):
        write_run(f"runs/{algorithm}", [9, 5], metric="fid", task="gan", algorithm=algorithm)
        path = Path("runs", algorithm, "status.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"scored_with": f"{name}, 20 images"}))
    table = tables.ResultsTable.of(gather([Path("runs")])[0])
    assert ("scored by different networks" in table.markdown()) == is_warned


def test_the_table_says_when_a_rival_of_the_chosen_settings_has_not_finished():
    panel = sweep_of([({"prox": 1.0}, 0.6, 0.6), ({"prox": 2.0}, 0.9, 0.9, "interrupted")])
    assert tables.ResultsTable.of(panel).rows[0][-2:] == ["prox=1", "tuning unfinished"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_all_the_files_are_written_and_a_runs_name_stays_text_in_each():
    name = r"=1+1 <script>alert(1)<b> & $\frac$ 5% a_b #{x}~^|[y] CODASCA"
    write_run(Path("runs", name), [500, 40], metric="fid", task="gan")
    Image.new("L", (16, 16)).save(Path("runs", name, "samples-000010.png"))
    assert main(["report", "runs", "--out", "out", "--target", "50"]) == 0

    stems = [f"gan-on-digits-{what}" for what in ("rounds", "bytes", "gradients", "seconds", "samples")]
    assert all(Path("out", f"{stem}.pdf").read_bytes().startswith(b"%PDF") for stem in stems)
    assert all(Image.open(f"out/{stem}.png").width > 300 for stem in stems)
    page = Page(Path("out/report.html").read_text())
    assert name in page.texts
    assert not page.tags & {"script", "b", "link"}
    assert [address[:22] for address in page.addresses] == ["data:image/png;base64,"] * 6
    assert list(csv.reader(Path("out/tables.csv").read_text().splitlines()))[1][3] == f"'{name}"
    assert (
        r"=1+1 \textless{}script\textgreater{}alert(1)\textless{}b\textgreater{} \& \$\textbackslash{}frac\$ 5\% a\_b "
        r"\#\{x\}\textasciitilde{}\textasciicircum{}\textbar{}{[}y] CODASCA & 40.0 & 40.0 & 10 & 1 kB & 1 \\"
    ) in Path("out/tables.tex").read_text()
    row = Path("out/tables.md").read_text().splitlines()[4]
    assert len(re.findall(r"(?<!\\)\|", row)) == 7
    assert "<" not in row


def test_a_run_of_the_first_format_is_read_and_a_line_being_written_is_left_out():
    shutil.copytree(CHECKOUT / "tests/runs/format-1/run", "old")
    assert tables.standings(gather([Path("old")])[0])[0].seeds == 1
    write_run("live", [0.5, 0.6], state="running")
    with Path("live/metrics.csv").open("a") as file:
        file.write("20,2,600,1400,100,0,0.")
    assert gather([Path("live")])[0].lines[0].runs[0].columns["auc"] == [0.5, 0.6]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rnus"], "Did you mean runs?"),
        (["empty"], "holds no run"),
        (["runs", "--metric", "aux"], "Did you mean auc?"),
        (["runs", "--target", "0.9"], "Say which with --metric"),
        (["runs", "--out", "runs/a/metrics.csv"], "Choose another --out"),
        (["edited"], "is not as the run wrote it"),
    ],
)
def test_wrong_input_is_refused_with_the_fix(words, message, capsys):
    Path("empty").mkdir()
    write_run("runs/a", [0.5, 0.6])
    write_run("runs/b", [500, 40], metric="fid", task="gan")
    write_run("edited", [0.5, "0;6"])
    assert main(["report", *words]) == 2
    assert message in capsys.readouterr().err


def drawn(**look):
    write_run("runs/a", [0.5, 0.99, 0.999], algorithm="FedAvg", dual_lr=0.1, seed=0)
    write_run("runs/b", [0.5, 0.9, 0.99], dual_lr=0.01, prox=0.5, seed=1)
    panels, look = gather([Path("runs")]), Look.read(**look)
    look.arrange(panels)
    return pictures.curves_picture(panels, look.x[0], pictures.styles_of(panels), look)


def test_an_axis_that_is_not_linear_says_so_and_lines_differ_in_dash_and_marker():
    (axes,) = drawn(x_scale="log").axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("rounds (log scale)", "auc (log scale of the gap to 1)")
    assert [len({look(line) for line in axes.lines}) for look in (Line2D.get_linestyle, Line2D.get_marker)] == [2, 2]


def test_the_axes_labels_order_and_size_are_the_users():
    figure = drawn(x="bytes_up", y_scale="linear", labels=["b (CODASCA)=ours"], order="ours", size="3.5,2.5")
    (axes,) = figure.axes
    assert (axes.get_yscale(), axes.get_ylabel(), list(figure.get_size_inches())) == ("linear", "auc", [3.5, 2.5])
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["ours", "a (FedAvg)"]
    assert axes.lines[0].get_xydata().tolist() == [[0, 0.5], [300, 0.9], [600, 0.99]]


def test_a_report_lists_every_setting_in_which_its_lines_differ(capsys):
    drawn()
    assert main(["report", "runs", "--x", "uplink", "--labels", "a (FedAvg)=<b>"]) == 0
    assert re.search(r"dual_lr +0.1 +0.01", capsys.readouterr().out)
    assert (
        "| algorithm | FedAvg | CODASCA |\n| dual_lr | 0.1 | 0.01 |\n| prox | – | 0.5 |\n"
        in Path("report/tables.md").read_text()
    )
    assert "<th>&lt;b&gt;</th>" in Path("report/report.html").read_text()
    assert sorted(path.name for path in Path("report").glob("*.pdf")) == ["auc-on-digits-uplink.pdf"]
    assert main(["report", "runs", "--order", "FedAvg"]) == 2
    assert "They are: a (FedAvg); b (CODASCA)" in capsys.readouterr().err


def test_a_report_by_uplink_bytes_counts_those_in_its_table(capsys):
    drawn()
    assert main(["report", "runs", "--x", "uplink", "--target", "0.9"]) == 0
    assert re.search(r"Uplink bytes to ≥ 0.9.*\n.* 300 B", capsys.readouterr().out)


@pytest.mark.slow
def test_a_sweep_from_a_plain_script_runs_that_script_once():
    Path("script.py").write_text("from fedminimax import sweep\nprint('begun')\nsweep({'rounds': 1}, jobs=1)\n")
    result = execute(sys.executable, "script.py")
    assert (result.returncode, result.stdout.count("begun")) == (0, 1), result.stderr
